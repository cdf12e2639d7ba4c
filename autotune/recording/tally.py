"""Counting calls into a folder, with a file for each process.

A count is on disk as soon as its call is made, because DataLoader workers and killed ranks run no exit handlers.
"""

import json
import os
import sys
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tkernels.autotune.recording.shapes_file import Usage
from tkernels.bridge.op import Op
from tkernels.bridge.override import observing
from tkernels.core.context import context_with, current_context, observers
from tkernels.core.inference import listed
from tkernels.core.keys import Key, check_key

# Of a fixed width, so that they can be rewritten in place.
_COUNTS = b"[%20d,%30d,"


@dataclass
class _Line:
    # None while the disk has had no room for the line.
    offset: int | None = None
    calls: int = 0
    bytes_moved: int = 0


class _Tally:
    def __init__(self, folder: Path) -> None:
        self.file = (folder / f"{uuid.uuid4().hex}.tally").open("wb", buffering=0)
        self._lines: dict[tuple[object, ...], _Line] = {}
        self._unwritten: list[tuple[_Line, bytes]] = []
        self._end, self._has_warned = 0, False
        self._lock = threading.Lock()

    def add(self, op: str, key: Key, bytes_moved: int) -> None:
        identity = (op, *key.items())
        with self._lock:
            if identity not in self._lines:
                check_key(key)
                self._lines[identity] = _Line()
                self._unwritten.append((self._lines[identity], f"{json.dumps(op)},{json.dumps(key)}]\n".encode()))
            line = self._lines[identity]
            line.calls += 1
            line.bytes_moved += bytes_moved
            if line.offset is not None:
                self._write(line.offset, line)
            self._append_unwritten()

    def _write(self, offset: int, line: _Line, rest: bytes = b"") -> int:
        """The length written, or 0 if it was not all."""
        text = _COUNTS % (line.calls, line.bytes_moved) + rest
        with suppress(OSError):
            self.file.seek(offset)
            if self.file.write(text) == len(text):
                return len(text)
        if not self._has_warned:
            self._has_warned = True
            print(f"tkernels: no room in {self.file.name}; some calls may go unrecorded", file=sys.stderr)
        return 0

    def _append_unwritten(self) -> None:
        """Half a line has no line break, so a reader skips it, and the next attempt writes over it."""
        while self._unwritten and (length := self._write(self._end, *self._unwritten[0])):
            line, _ = self._unwritten.pop(0)
            line.offset, self._end = self._end, self._end + length


def _has_work_for_kernels(op: Op, args: Sequence[Any]) -> bool:
    if all(0 in each.shape for each in (*listed(op.meta(*args)), *op.written_by(args))):
        return False
    return op.unsupported is None or not op.unsupported(*args)


@contextmanager
def counting(folder: Path) -> Iterator[None]:
    """Count the calls of this process, and of those forked from it."""
    by_process: dict[int, _Tally] = {}

    def observe(op: Op, args: Sequence[Any]) -> None:
        # A call with bad arguments must go on to raise its own error, and a worker may outlive the folder.
        with suppress(Exception), context_with(is_nested=True):
            if not current_context().is_steered and _has_work_for_kernels(op, args):
                tally = by_process.get(os.getpid()) or by_process.setdefault(os.getpid(), _Tally(folder))
                tally.add(op.name, op.key(*args), int(op.bytes_moved(*args)))

    observers.append(observe)
    try:
        with observing():
            yield
    finally:
        observers.remove(observe)
        for tally in by_process.values():
            tally.file.close()


def read_tallies(folder: Path) -> Iterator[Usage]:
    for path in folder.glob("*.tally"):
        *whole_lines, _ = path.read_bytes().split(b"\n")
        for calls, bytes_moved, op, key in map(json.loads, whole_lines):
            yield Usage(op=op, key=key, calls=calls, bytes_moved=bytes_moved)
