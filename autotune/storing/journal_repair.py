"""Keeps an Optuna journal usable after a writer has been killed. A journal has one JSON record on each line."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from tkernels.core.files.locks import locked

_CHUNK_BYTES = 4096


class MendingLock:
    """A lock for a journal. The system frees it when its holder dies, and the next holder cuts off a half-written line.

    Optuna's own lock would stall every process for 30 s, and then let one of them append to the half line.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._held = ExitStack()

    def acquire(self) -> bool:
        with ExitStack() as stack:
            stack.enter_context(locked(self._journal))
            self._cut_off_half_line()
            self._held = stack.pop_all()
        return True

    def release(self) -> None:
        self._held.close()

    def _cut_off_half_line(self) -> None:
        with self._journal.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            end = _after_last_line_break(file, size)
            if end < size:
                file.truncate(end)


def drop_garbled_last_line(path: Path) -> None:
    """Optuna overlooks a garbled line while it is the last. Once another follows, the whole journal is unreadable."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        start = _after_last_line_break(file, max(size - 1, 0))  # The line's own break does not count.
        file.seek(start)
        try:
            json.loads(file.read())
        except ValueError:
            file.truncate(start)


def chunk_before(file: BinaryIO, end: int) -> bytes:
    """Read the last few kilobytes before the offset `end`."""
    start = max(end - _CHUNK_BYTES, 0)
    file.seek(start)
    return file.read(end - start)


def _after_last_line_break(file: BinaryIO, end: int) -> int:
    """Return the offset just after the last line break before `end`, or 0 if there is none."""
    while end > 0:
        chunk = chunk_before(file, end)
        chunk_start = end - len(chunk)
        line_break = chunk.rfind(b"\n")
        if line_break >= 0:
            return chunk_start + line_break + 1
        end = chunk_start
    return 0
