"""The file of recorded shapes: how often a program called each op with each key."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tkernels.core.files.json_files import read_list, write_document
from tkernels.core.keys import Key

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Usage:
    """`bytes_moved` is the sum over all the calls, and stands for their cost."""

    op: str
    key: Key
    calls: int
    bytes_moved: int

    def __post_init__(self) -> None:
        for name in ("calls", "bytes_moved"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")


def costliest_first(usages: Iterable[Usage]) -> list[Usage]:
    """With those of one op and key added up."""
    merged: dict[tuple[str, str], Usage] = {}
    for usage in usages:
        identity = usage.op, json.dumps(usage.key, sort_keys=True)
        seen = merged.get(identity, replace(usage, calls=0, bytes_moved=0))
        merged[identity] = replace(
            seen, calls=seen.calls + usage.calls, bytes_moved=seen.bytes_moved + usage.bytes_moved
        )
    return sorted((merged[identity] for identity in sorted(merged)), key=lambda usage: -usage.bytes_moved)


def read_shapes(path: Path) -> list[Usage]:
    return read_list(path, "shapes", FORMAT_VERSION, "shapes", list[Usage])


def write_shapes(path: Path, usages: Iterable[Usage]) -> None:
    write_document(path, "shapes", FORMAT_VERSION, {"shapes": [asdict(usage) for usage in costliest_first(usages)]})
