"""`tkernels.autotune.record`, which collects the calls of a program's processes and saves them as a shapes file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tkernels.autotune.recording.counting import counting, read_counted
from tkernels.autotune.recording.shapes_file import Recording, merged, read_recording, write_recording
from tkernels.core.files.json_files import FileError
from tkernels.core.processes.startup import in_new_processes

_LOCK_SECONDS = 60


class _FileStamp(NamedTuple):
    """It changes whenever a file is written or replaced."""

    inode: int
    modified_ns: int


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the block's calls of ops and its Triton launches to a file, for `tkernels tune` and `tkernels compile`.

    The file holds dtypes, shapes and scalars, and no tensor's data.
    Plain torch calls count too, on any device, in any thread, and in Python processes that the block starts.
    An earlier recording is replaced, but ranks that record to one file at the same time add up.
    """
    with collecting(Path(path)) as folder, counting(folder):
        yield


@contextmanager
def collecting(path: Path, *, saved: list[Recording] | None = None) -> Iterator[Path]:
    """Make new Python processes count their calls into a folder, and yield it. Save the calls to `path` at the end.

    They are saved even if the block raises, and are then also appended to `saved`.
    """
    path = path.expanduser().resolve()  # The program may change its directory.
    _check_replaceable(path)
    stamp_at_start = _stamp_of(path)

    has_succeeded = False
    recording = Recording()
    try:
        with in_new_processes(counting) as folder:
            try:
                yield folder
                has_succeeded = True
            finally:
                recording = read_counted(folder)
    finally:
        # The folder has been deleted by now, which on a full disk makes room for the file. A program that failed
        # before its first call does not replace the last recording.
        if recording != Recording() or has_succeeded:
            _save(path, recording, stamp_at_start)
            if saved is not None:
                saved.append(recording)


def _check_replaceable(path: Path) -> None:
    """Raise now, and not after hours of training, if `path` holds something else or cannot be written."""
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if path.exists() and not is_empty_file:
        try:
            read_recording(path)
        except FileError as error:
            raise FileError(f"{error}; it will not be overwritten, so record to another file") from error

    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"{path}: its folder is not writable")


def _save(path: Path, recording: Recording, stamp_at_start: _FileStamp | None) -> None:
    """Replace the file. But if it was written while we recorded, that was another rank, whose calls are kept."""
    from filelock import SoftFileLock

    with SoftFileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
        stamp = _stamp_of(path)
        if stamp is not None and stamp != stamp_at_start:
            recording = merged([read_recording(path), recording])
        write_recording(path, recording)


def _stamp_of(path: Path) -> _FileStamp | None:
    if not path.exists():
        return None
    status = path.stat()
    return _FileStamp(status.st_ino, status.st_mtime_ns)
