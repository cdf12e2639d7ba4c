"""A lock on a file, which the system frees when its holder dies, and which leaves nothing behind to be committed."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path


def locked(path: Path) -> AbstractContextManager[object]:
    lock_path = path.with_name(f".{path.name}.lock")
    if sys.platform == "win32":  # Only there does `filelock` delete its file.
        from filelock import FileLock

        return FileLock(lock_path)
    return _flock(lock_path)


@contextmanager
def _flock(lock_path: Path) -> Iterator[None]:
    import fcntl

    while True:
        with lock_path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_still_at(lock_path, file.fileno()):  # The last holder has deleted the file that we waited for.
                continue
            try:
                yield
            finally:
                with suppress(OSError):  # In a shared folder, it may be another user's.
                    lock_path.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, if a forked child has the file open too.
            return


def _is_still_at(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
