"""Recording which ops and keys a program uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tkernels.autotune.recording.shapes_file import Usage, costliest_first, read_shapes, write_shapes
from tkernels.autotune.recording.tally import counting, read_tallies
from tkernels.core.files.json_files import FileError
from tkernels.core.processes.startup import in_new_processes

_LOCK_SECONDS = 60


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the ops, keys and call counts of the block to a file for `tkernels tune --shapes`. No data is kept.

    Plain torch calls count too, on any device, in any thread, and in Python processes that the block starts.
    An earlier recording is replaced, but ranks that record to one file at the same time add up.
    """
    with collecting(Path(path), []) as folder, counting(folder):
        yield


@contextmanager
def collecting(path: Path, usages: list[Usage]) -> Iterator[Path]:
    """Yield a folder into which new Python processes count their calls. At the end, save them and fill `usages`."""
    path = path.expanduser().resolve()  # The program may change its directory.
    _check_replaceable(path)
    before, has_failed, counted = _stamp(path), True, []
    try:
        with in_new_processes(counting) as folder:
            try:
                yield folder
                has_failed = False
            finally:
                counted = costliest_first(read_tallies(folder))
    finally:  # Only now, since on a full disk the file needs the room that the tallies had.
        if counted or not has_failed:  # A program that fails to start should not cost the last recording.
            _save(path, counted, before)
            usages += counted


def _check_replaceable(path: Path) -> None:
    """Fail now, not after hours of training."""
    if path.exists() and (not path.is_file() or path.stat().st_size):
        try:
            read_shapes(path)
        except FileError as error:
            raise FileError(f"{error}; it will not be overwritten, so record to another file") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"{path}: its folder is not writable")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _save(path: Path, usages: list[Usage], before: tuple[int, int] | None) -> None:
    from filelock import SoftFileLock

    with SoftFileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
        of_other_ranks = [] if _stamp(path) in (before, None) else read_shapes(path)
        write_shapes(path, [*of_other_ranks, *usages])
