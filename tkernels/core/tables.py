"""Tuning tables on disk: the best configs for each kernel, key and device."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tkernels.core.files import read_list, write_document
from tkernels.core.keys import Key
from tkernels.core.space import Config

FORMAT_VERSION = 2
SHIPPED_FOLDER = Path(__file__).parent.parent / "tables"


@dataclass(frozen=True)
class Timing:
    config: Config
    us: float

    def __post_init__(self) -> None:
        if self.us < 0:
            raise ValueError("us must not be negative")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A measured entry names its GPU model in `device`; an estimated one names its architecture, and has no times."""

    op: str
    key: Key
    device: str
    kind: Literal["measured", "estimated"]
    config: Config
    winner: Literal["triton", "torch"] = "triton"
    triton: str
    kernel_hash: str
    tuned_us: float | None = None
    default_us: float | None = None
    torch_us: float | None = None
    # Since version 2: how many configs were tried, from which space, and the fastest of them in order.
    trials: int | None = None
    space_hash: str | None = None
    timings: list[Timing] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("tuned_us", "default_us", "torch_us"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} must not be negative")
        if (self.kind, self.winner) == ("estimated", "torch"):
            raise ValueError(f"an entry of kind {self.kind!r} cannot have the winner {self.winner!r}")

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.device, self.op, json.dumps(self.key, sort_keys=True)


def user_folder() -> Path:
    """Where tables are written, and looked for first."""
    chosen = os.environ.get("TKERNELS_TUNING_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tkernels")
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 (`Path.expanduser` raises for a user with no home.)


def table_path(folder: Path, device: str) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9_]+', '-', device.lower()).strip('-')}.table.json"


def table_paths(folder: Path) -> list[Path]:
    """In order of name. Hidden files are left out: editors and macOS put theirs beside a table."""
    return sorted(folder.glob("[!.]*.table.json"))


def read_table(path: Path) -> list[Entry]:
    return read_list(path, "table", FORMAT_VERSION, "entries", list[Entry])


def merge_into(path: Path, entries: Iterable[Entry]) -> None:
    """Add entries to a table. A later one replaces an earlier, but an estimate never replaces a measurement.

    Safe from many processes at once. A table that cannot be read raises `FileError` and is left as it is.
    """
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        merged: dict[tuple[str, str, str], Entry] = {}
        for entry in (*(read_table(path) if path.exists() else ()), *entries):
            earlier = merged.get(entry.identity)
            if earlier is None or earlier.kind == "estimated" or entry.kind == "measured":
                merged[entry.identity] = entry
        listed = [
            {name: value for name, value in asdict(merged[identity]).items() if value not in (None, [])}
            for identity in sorted(merged)
        ]
        write_document(path, "table", FORMAT_VERSION, {"entries": listed})
