"""Reads and writes a file of recorded shapes, which says how often a program called each op with each key."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tkernels.core.files.json_files import read_list, write_document
from tkernels.core.keys import Key

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The calls of one op with one key."""

    op: str
    key: Key
    calls: int
    bytes_moved: int  # The sum over all the calls. It stands for their cost.

    def __post_init__(self) -> None:
        for name in ("calls", "bytes_moved"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")


def costliest_first(usages: Iterable[Usage]) -> list[Usage]:
    """Add up the usages that have the same op and key, and sort the sums by the bytes that they move."""
    totals: dict[tuple[str, str], Usage] = {}
    for usage in usages:
        op_and_key = (usage.op, json.dumps(usage.key, sort_keys=True))
        total = totals.get(op_and_key)
        if total is None:
            totals[op_and_key] = usage
        else:
            calls = total.calls + usage.calls
            bytes_moved = total.bytes_moved + usage.bytes_moved
            totals[op_and_key] = replace(total, calls=calls, bytes_moved=bytes_moved)

    # Ties are in the order of ops and keys, so that the same calls always give the same file.
    by_name = [totals[op_and_key] for op_and_key in sorted(totals)]
    return sorted(by_name, key=lambda usage: -usage.bytes_moved)


def read_shapes(path: Path) -> list[Usage]:
    return read_list(path, "shapes", FORMAT_VERSION, "shapes", list[Usage])


def write_shapes(path: Path, usages: Iterable[Usage]) -> None:
    shapes = [asdict(usage) for usage in costliest_first(usages)]
    write_document(path, "shapes", FORMAT_VERSION, {"shapes": shapes})
