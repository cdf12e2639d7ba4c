"""Opens the storage in which Optuna keeps the studies. It is either a journal file or a database.

Tuning inside a program opens the storage anew for every key. So what a process has read of it is kept for next time.
"""

import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from tkernels.autotune.storing.catalogue import Catalogue
from tkernels.autotune.storing.journal_repair import MendingLock, chunk_before, drop_garbled_last_line
from tkernels.core.files.json_files import FileError

_RECORD_START = b'{"op_code":'
_CONNECTION_ATTEMPTS = 5
# A connection string, or a URL that lacks its `://`. As a journal's name, either would put a password on the disk.
_LIKE_A_CONNECTION = re.compile(r"(^|[\s;?&])(host|server|dbname|user|password|pwd)\s*=|:[^\\]*@|^postgres\w*:", re.I)
_URL_FORM = "write it as postgresql://user:password@host:port/database, with an @ in the password as %40"


@dataclass
class Storage:
    """An Optuna storage, with what this process has read of it."""

    optuna: BaseStorage
    catalogue: Catalogue = field(default_factory=Catalogue)
    # A journal's size and its last bytes when it was closed. If those are still in place, it has only grown since.
    size_at_close: int = 0
    last_bytes_at_close: bytes = b""


# The storage that was closed last, by its process and location. A forked child must not reuse its parent's, because
# each writer of a journal needs an id of its own.
_last_closed: dict[tuple[int, str], Storage] = {}


@contextmanager
def opened(location: str) -> Iterator[Storage]:
    """Open a database by its URL, or a journal by its path. Messages leave the URL out, as it may hold a password."""
    is_url = "://" in location
    if not is_url:
        if _LIKE_A_CONNECTION.search(location):
            raise ValueError(f"the storage is neither a URL nor a journal's path; {_URL_FORM}")
        location = str(Path(location).expanduser().absolute())

    previous = _last_closed.pop((os.getpid(), location), None)
    opening = _database(location, previous) if is_url else _journal(Path(location), previous)
    with opening as storage:
        yield storage

    # The storage is not kept after an exception, which may have stopped Optuna half way through a record.
    _last_closed.clear()
    _last_closed[os.getpid(), location] = storage


# Journals


@contextmanager
def _journal(path: Path, previous: Storage | None) -> Iterator[Storage]:
    storage = _open_journal(path, previous)
    yield storage
    with path.open("rb") as file:
        storage.size_at_close = file.seek(0, os.SEEK_END)
        storage.last_bytes_at_close = chunk_before(file, storage.size_at_close)


def _open_journal(path: Path, previous: Storage | None) -> Storage:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        # An empty file passes, and so does one that was cut off within its first bytes.
        if not _RECORD_START.startswith(file.read(len(_RECORD_START))):
            raise FileError(f"{path}: not an Optuna journal; for a database, give its URL")
        if previous is not None and chunk_before(file, previous.size_at_close) != previous.last_bytes_at_close:
            previous = None  # The journal has been replaced, so it must be read again.

    lock = MendingLock(path)
    lock.acquire()
    try:
        drop_garbled_last_line(path)
        if previous is not None:
            return previous
        return Storage(JournalStorage(JournalFileBackend(str(path), cast(Any, lock))))
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{path}: the journal is damaged ({error}); move it away to start afresh") from error
    finally:
        lock.release()


# Databases


@contextmanager
def _database(url: str, previous: Storage | None) -> Iterator[Storage]:
    _check_url(url)
    try:
        database = _open_database(url)
        try:
            yield Storage(database, Catalogue() if previous is None else previous.catalogue)
        finally:
            database.remove_session()
            database.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        # Ctrl-C can leave a transaction half done, which then fails. The user should see the interrupt.
        interrupt = _interrupt_behind(error)
        if interrupt is not None:
            raise interrupt from None
        raise RuntimeError(f"the storage cannot be used: {_drivers_error(error)}") from error


def _check_url(text: str) -> None:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    # After a bare @ in the password, the rest of the password is taken for the host, and would show in errors.
    if url is None or (url.password and "@" in f"{url.host}{url.database}"):
        raise ValueError(f"the storage's URL cannot be read; {_URL_FORM}")


def _open_database(url: str) -> RDBStorage:
    url = url.replace("postgresql://", "postgresql+psycopg://", 1)  # The driver that the `postgres` extra installs.
    try:
        for _ in range(_CONNECTION_ATTEMPTS - 1):
            try:
                return RDBStorage(url)
            except (DBAPIError, RuntimeError, AssertionError):
                time.sleep(random.uniform(0.1, 0.5))  # Processes that start together race to create the tables.
        return RDBStorage(url)
    except ImportError as error:
        missing = error.__cause__ or error
        raise RuntimeError(f"the storage needs a driver ({missing}); PostgreSQL's is in tkernels[postgres]") from error


def _interrupt_behind(error: BaseException | None) -> KeyboardInterrupt | None:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error


def _drivers_error(error: BaseException) -> object:
    """Optuna wraps SQLAlchemy's error, which wraps the driver's. The innermost is the shortest and the plainest."""
    if not isinstance(error, SQLAlchemyError):
        error = error.__cause__ or error
    return getattr(error, "orig", error)
