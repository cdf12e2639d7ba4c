"""Collects counts from all the processes of a command, through a folder that they share.

Each process writes a `Ledger` into the folder that `startup.in_new_processes` gives it, and the parent then calls
`read_ledgers`. `tkernels record`, `tune`, `run` and `run --execute` all report this way.

- Killed processes: the counts live in a memory-mapped file, so they are saved as soon as they change. DataLoader
  workers and killed ranks run no exit handlers, which rules out saving at the end.
- Cost: changing a count is a write to memory, and makes no system call.
- Threads: they share their process's ledger, which has a lock.
- Forks: a forked child counts from zero in files of its own, so no two processes write to the same place.
- A full disk: what does not fit is kept in memory, with one warning, and each later change tries to save it again.
- A process that outlives the command finds the folder gone, and counts in memory from then on.
"""

import mmap
import pickle
import struct
import sys
import threading
import uuid
import weakref
from collections.abc import Hashable, Iterator, MutableSequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from tkernels.core.processes.forks import at_fork

# A file is a series of records, followed by zeros. A record is a header, its counts, and its pickled label. The header
# holds the number of counts and the length of the label, which is padded so that the next record is aligned.
_WORD = struct.Struct("q")
_HEADER = struct.Struct("qq")
# Each mapped file costs a file descriptor, so a process that fills one makes the next twice as large.
_FIRST_FILE_BYTES = 4096


class LedgerRecord(NamedTuple):
    """A tally or a note of one process. A note has no counts."""

    label: Any
    counts: tuple[int, ...]


class Tally:
    """A row of 64-bit counts under one label.

    A hot path may skip the ledger's lock and write `tally.counts[at] += 1`. It must not keep `counts` itself, which
    is replaced after a fork, and when a full disk has room again.
    """

    __slots__ = ("counts", "pickled_label")

    def __init__(self, label: object, size: int) -> None:
        self.pickled_label = pickle.dumps(label)
        self.counts: MutableSequence[int] = [0] * size


class Ledger:
    """What one process reports. Labels must be picklable. With no folder, the counts are only kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._tallies: dict[Hashable, Tally] = {}
        self._start_own_files()
        _ledgers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is an empty ledger with no folder. This lets an object that holds a ledger be pickled."""
        return Ledger, (None,)

    def _start_own_files(self) -> None:
        self._lock = threading.RLock()
        self._name = uuid.uuid4().hex
        self._file_count = 0
        self._next_file_bytes = _FIRST_FILE_BYTES
        # The part of the newest file that no record has taken yet.
        self._free = memoryview(b"")
        # The tallies and notes that wait for a place in a file, oldest first.
        self._unsaved: list[Tally] = []
        self._has_warned = False

    def tally(self, label: Hashable, size: int) -> Tally:
        """Return the tally with this label. A new one starts with `size` counts of zero."""
        with self._lock:
            if label not in self._tallies:
                tally = Tally(label, size)
                tally.counts = _UnsavedCounts(self, tally)
                self._tallies[label] = tally
                self._save(tally)
            return self._tallies[label]

    def add(self, label: Hashable, *amounts: int) -> None:
        """Add each amount to the matching count of the tally with this label."""
        with self._lock:
            tally = self.tally(label, len(amounts))
            for at, amount in enumerate(amounts):
                tally.counts[at] += amount
            if self._unsaved:
                self._save_waiting()

    def note(self, label: object) -> None:
        """Report a value that is not counted, such as a message."""
        if self._folder is not None:
            self._save(Tally(label, size=0))

    def close(self) -> None:
        """Unmap the files, so that deleting the folder frees their space."""
        with self._lock:
            self._save_waiting()
            self._folder = None
            self._free = memoryview(b"")
            for tally in self._tallies.values():
                tally.counts = list(tally.counts)

    def _save(self, tally: Tally) -> None:
        with self._lock:
            if isinstance(tally.counts, memoryview):  # Another thread has just saved it.
                return
            if tally not in self._unsaved:
                self._unsaved.append(tally)
            self._save_waiting()

    def _save_waiting(self) -> None:
        while self._unsaved:
            tally = self._unsaved[0]
            try:
                tally.counts = self._append_record(tally)
            except FileNotFoundError:  # The command is over, and nobody will read the counts.
                self._folder = None
                continue
            except OSError as error:
                self._warn_once(error)
                return
            self._unsaved.pop(0)

    def _append_record(self, tally: Tally) -> MutableSequence[int]:
        """Write a tally into a file, and return a view of its counts there."""
        if self._folder is None:
            return list(tally.counts)

        label = tally.pickled_label + bytes(-len(tally.pickled_label) % _WORD.size)
        label_start = _HEADER.size + len(tally.counts) * _WORD.size
        end = label_start + len(label)
        if end > len(self._free):
            self._free = self._map_new_file(self._folder, least_bytes=end)
        record = self._free[:end]
        self._free = self._free[end:]

        counts = record[_HEADER.size : label_start].cast("q")
        for at, count in enumerate(tally.counts):
            counts[at] = count
        record[label_start:] = label
        # A reader stops at a label of length 0. So the length is written last, and half a record is never read.
        header = record[: _HEADER.size].cast("q")
        header[0] = len(counts)
        header[1] = len(label)
        return cast(MutableSequence[int], counts)

    def _map_new_file(self, folder: Path, least_bytes: int) -> memoryview:
        size = max(self._next_file_bytes, least_bytes)
        path = folder / f"{self._name}-{self._file_count:06}.ledger"
        try:
            with path.open("w+b") as file:
                # Real zeros make a full disk fail here. In a sparse file, it would fail later with a SIGBUS.
                file.write(bytes(size))
                file.flush()
                memory = mmap.mmap(file.fileno(), size)
        except OSError:
            self._next_file_bytes = _FIRST_FILE_BYTES
            with suppress(OSError):
                path.unlink()
            raise
        self._file_count += 1
        self._next_file_bytes *= 2
        return memoryview(memory)

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"tkernels: no room in {self._folder} ({error.strerror}); some calls may go uncounted"
            with suppress(OSError):  # stderr may be a file on the same disk.
                print(message, file=sys.stderr)

    def _restart_in_child(self) -> None:
        """Leave the parent's files to the parent. A child that counts nothing makes no file."""
        self._start_own_files()
        if self._folder is None:
            return
        for tally in self._tallies.values():
            tally.counts = _UnsavedCounts(self, tally)


class _UnsavedCounts(list[int]):
    """The counts of a tally that has no place in a file yet. They start at zero, and each change tries to save them."""

    def __init__(self, ledger: Ledger, tally: Tally) -> None:
        super().__init__([0] * len(tally.counts))
        self._ledger = ledger
        self._tally = tally

    def __setitem__(self, at: Any, count: Any) -> None:
        super().__setitem__(at, count)
        self._ledger._save(self._tally)


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _restart_ledgers_in_child() -> None:
    for ledger in _ledgers:
        ledger._restart_in_child()


at_fork(after_in_child=_restart_ledgers_in_child)


def read_ledgers(folder: Path) -> Iterator[LedgerRecord]:
    """Yield the records of every process. Several processes may use one label, so the caller adds those up."""
    for path in sorted(folder.glob("*.ledger")):
        with suppress(FileNotFoundError):  # A process that still runs deletes a file for which the disk had no room.
            yield from _records_in(path.read_bytes())


def _records_in(data: bytes) -> Iterator[LedgerRecord]:
    start = 0
    while start + _HEADER.size <= len(data):
        size, label_bytes = _HEADER.unpack_from(data, start)
        if label_bytes == 0:
            return
        counts = struct.unpack_from(f"{size}q", data, start + _HEADER.size)
        label_start = start + _HEADER.size + size * _WORD.size
        start = label_start + label_bytes
        yield LedgerRecord(pickle.loads(data[label_start:start]), counts)
