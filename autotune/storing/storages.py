"""Optuna's storages: a journal file that outlives a killed writer, or a database."""

import json
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from filelock import FileLock
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from tkernels.autotune.storing.catalogue import Catalogue
from tkernels.core.files.json_files import FileError

_RECORD_START = b'{"op_code":'
_CHUNK_BYTES = 4096
_CONNECTION_ATTEMPTS = 5
# A connection string, or a URL that lacks its `://`. As a journal's name, either would put a password on the disk.
_LIKE_A_CONNECTION = re.compile(r"(^|[\s;?&])(host|server|dbname|user|password|pwd)\s*=|:[^\\]*@|^postgres\w*:", re.I)
_URL_FORM = "write it as postgresql://user:password@host:port/database, with an @ in the password as %40"


class _MendingLock:
    """The system frees this lock when its holder dies, and the next holder cuts off a half-written line.

    Optuna's own lock would stall every worker for 30 s, and then let one append to the half line.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock = FileLock(journal.with_name(f".{journal.name}.lock"))

    def acquire(self) -> bool:
        self._lock.acquire()
        try:
            self._trim()
        except BaseException:
            self._lock.release()
            raise
        return True

    def release(self) -> None:
        self._lock.release()

    def _trim(self) -> None:
        with self._journal.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            if (end := _end_of_last_line(file, size)) < size:
                file.truncate(end)


def _end_of_last_line(file: BinaryIO, end: int) -> int:
    """The place after the last line break before `end`."""
    while end:
        chunk = _ending(file, end)
        whole_lines = chunk.rfind(b"\n") + 1
        end += whole_lines - len(chunk)
        if whole_lines:
            break
    return end


def _ending(file: BinaryIO, end: int) -> bytes:
    start = file.seek(max(end - _CHUNK_BYTES, 0))
    return file.read(end - start)


def _drop_garbled_last_line(path: Path) -> None:
    """Optuna overlooks one until a line follows it, and from then on the whole journal is unreadable."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        start = file.seek(_end_of_last_line(file, max(size - 1, 0)))
        try:
            json.loads(file.read())
        except ValueError:
            file.truncate(start)


@dataclass
class Storage:
    """An Optuna storage, with what this process has learnt of it. Tuning inside a program opens one for every key."""

    optuna: BaseStorage
    catalogue: Catalogue = field(default_factory=Catalogue)
    # For a journal: its size and its last bytes when it was closed. They tell whether it has only grown since.
    ending: tuple[int, bytes] = (0, b"")


# The storage that was closed last, by its process and location. A forked child needs a worker's name of its own.
_closed: dict[tuple[int, str], Storage] = {}


def _open_journal(path: Path, earlier: Storage | None) -> Storage:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        if not _RECORD_START.startswith(file.read(len(_RECORD_START))):
            raise FileError(f"{path}: not an Optuna journal; for a database, give its URL")
        if earlier is not None and _ending(file, earlier.ending[0]) != earlier.ending[1]:
            earlier = None
    lock = _MendingLock(path)
    lock.acquire()
    try:
        _drop_garbled_last_line(path)
        return earlier or Storage(JournalStorage(JournalFileBackend(str(path), cast(Any, lock))))
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{path}: the journal is damaged ({error}); move it away to start afresh") from error
    finally:
        lock.release()


@contextmanager
def _journal(path: Path, earlier: Storage | None) -> Iterator[Storage]:
    storage = _open_journal(path, earlier)
    yield storage
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        storage.ending = size, _ending(file, size)


def _open_database(url: str) -> RDBStorage:
    url = url.replace("postgresql://", "postgresql+psycopg://", 1)  # The driver that the `postgres` extra installs.
    for _ in range(_CONNECTION_ATTEMPTS - 1):
        try:
            return RDBStorage(url)
        except (DBAPIError, RuntimeError, AssertionError):
            time.sleep(random.uniform(0.1, 0.5))  # Workers that start together race to create the tables.
    return RDBStorage(url)


@contextmanager
def _database(location: str, earlier: Storage | None) -> Iterator[Storage]:
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        url = None
    if url is None or (url.password and "@" in f"{url.host}{url.database}"):
        raise ValueError(f"the storage's URL cannot be read; {_URL_FORM}")
    try:
        try:
            database = _open_database(location)
        except ImportError as error:
            missing = error.__cause__ or error
            raise RuntimeError(
                f"the storage needs a driver ({missing}); PostgreSQL's is in tkernels[postgres]"
            ) from error
        try:
            yield Storage(database, earlier.catalogue) if earlier else Storage(database)
        finally:
            database.remove_session()
            database.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        cause: BaseException = error
        while cause.__context__ is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt):  # It left a transaction half done, which then failed.
            raise cause from None
        first = error if isinstance(error, SQLAlchemyError) else error.__cause__ or error
        raise RuntimeError(f"the storage cannot be used: {getattr(first, 'orig', first)}") from error


@contextmanager
def opened(location: str) -> Iterator[Storage]:
    """The storage at a database URL or a journal's path. Messages leave the URL out, as it may hold a password."""
    is_url = "://" in location
    if not is_url and _LIKE_A_CONNECTION.search(location):
        raise ValueError(f"the storage is neither a URL nor a journal's path; {_URL_FORM}")
    location = location if is_url else str(Path(location).expanduser().absolute())
    earlier = _closed.pop((os.getpid(), location), None)
    with _database(location, earlier) if is_url else _journal(Path(location), earlier) as storage:
        yield storage
    # Not after an exception, which may have stopped Optuna half way through a record.
    _closed.clear()
    _closed[os.getpid(), location] = storage
