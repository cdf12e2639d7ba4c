"""Tuning tables on disk: the best configs for each kernel, key and device."""

import json
import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Literal, TypeAlias

from tkernels.core.files import json_files
from tkernels.core.files.locks import locked
from tkernels.core.keys import Key
from tkernels.core.space import Config

FORMAT_VERSION = 3
SHIPPED_FOLDER = Path(__file__).parents[2] / "tables"
# An entry remembers this many of the calls at which it was checked. Any other is checked again in each process.
MOST_TRUSTED = 64

# What is known of a call beyond its key, such as its exact sizes and its flags.
Facts: TypeAlias = dict[str, str]


@dataclass(frozen=True)
class TimedConfig:
    config: Config
    us: float

    def __post_init__(self) -> None:
        if self.us < 0:
            raise ValueError("us must not be negative")


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What tuning found for one kernel, key and device. docs/reference/formats.md describes the fields.

    A measured entry names its GPU model in `device`. An estimated one names its architecture there, and has no times.
    """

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
    timings: list[TimedConfig] = field(default_factory=list)
    # Since version 3. The config was found right for the calls that one of these describes.
    trusted: list[Facts] = field(default_factory=list)
    # The next two are only for a `triton.autotune` kernel. Its config may be borrowed only if results can be compared.
    is_comparable: bool | None = None
    # The configs least like the winner that agreed with it. A borrowed config is checked against these.
    witnesses: list[Config] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("tuned_us", "default_us", "torch_us"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} must not be negative")
        if (self.kind, self.winner) == ("estimated", "torch"):
            raise ValueError(f"an entry of kind {self.kind!r} cannot have the winner {self.winner!r}")

    @property
    def configs(self) -> list[Config]:
        """The configs that the entry knows, best first."""
        return [self.config, *(timing.config for timing in self.timings if timing.config != self.config)]

    @property
    def is_of_a_library(self) -> bool:
        """Whether it is a `triton.autotune` kernel's, whose name has its module's in it. An op's is an identifier."""
        return self.is_comparable is not None or not self.op.isidentifier()

    @cached_property
    def slot(self) -> tuple[str, ...]:
        """What identifies the entry in its table. A new entry replaces the one with the same slot.

        An op's name is unique. Several of a library's autotuners may share a name, so their hashes tell them apart.
        """
        autotuner = () if self.is_comparable is None else (self.kernel_hash, self.space_hash or "")
        return self.device, self.op, json.dumps(self.key, sort_keys=True), minor_version(self.triton), *autotuner

    def line(self) -> bytes:
        """The entry as one line of JSON, without its empty fields."""
        stored = {name: getattr(self, name) for name in self.__dataclass_fields__}
        stored["timings"] = [vars(timing) for timing in self.timings]
        return json_files.render({name: value for name, value in stored.items() if value not in (None, [])})


def user_folder() -> Path:
    """Where tables are written, and looked for first."""
    chosen = os.environ.get("TKERNELS_TUNING_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tkernels")
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 (`Path.expanduser` raises for a user with no home.)


def table_path(folder: Path, device: str) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9_]+', '-', device.lower()).strip('-')}.table.json"


def table_paths(folder: Path) -> list[Path]:
    """In order of name. Hidden files are left out: editors and macOS put theirs beside a table."""
    return sorted(folder.glob("[!.]*.table.json"))


def _merged(earlier: Entry, entry: Entry) -> Entry:
    """What a slot holds after `entry` arrives. The calls that were trusted stay so if the config is the same."""
    if (earlier.kind, entry.kind) == ("measured", "estimated"):
        return earlier
    if (earlier.config, earlier.kernel_hash) != (entry.config, entry.kernel_hash):
        return entry
    trusted = [*earlier.trusted, *(facts for facts in entry.trusted if facts not in earlier.trusted)]
    return replace(entry, trusted=trusted[:MOST_TRUSTED])


class Table:
    """A table in memory, as it was last read or written.

    Tuning adds one entry for each key. So that this stays quick in a large table, the entries are kept sorted and
    indexed, and each one's line of JSON is kept.
    """

    def __init__(self, stored: bytes, entries: list[Entry]) -> None:
        self.stored, self.entries = stored, entries
        # Each entry is listed under its op's name, and again under its kernel's hash.
        self._index: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._note(entry)
        # None until the first `add`, which sorts the entries by slot.
        self._lines: list[bytes] | None = None

    def _note(self, entry: Entry) -> None:
        for word in {entry.op, entry.kernel_hash}:
            self._index[word].append(entry)

    def entries_of(self, name: str, *hashes: str) -> list[Entry]:
        """The entries of the kernel with this name, or with one of these hashes."""
        others = (entry for each in dict.fromkeys(hashes) for entry in self._index.get(each, ()) if entry.op != name)
        return [*self._index.get(name, ()), *others]

    def add(self, entry: Entry) -> None:
        if self._lines is None:
            self.entries.sort(key=_slot)
            self._lines = [each.line() for each in self.entries]
        start = bisect_left(self.entries, entry.slot, key=_slot)
        end = bisect_right(self.entries, entry.slot, key=_slot)
        for earlier in self.entries[start:end]:
            entry = _merged(earlier, entry)
            for word in {earlier.op, earlier.kernel_hash}:
                self._index[word] = [each for each in self._index[word] if each is not earlier]
        self.entries[start:end], self._lines[start:end] = [entry], [entry.line()]
        self._note(entry)

    def write(self, path: Path) -> None:
        lines = [entry.line() for entry in self.entries] if self._lines is None else self._lines
        self.stored = json_files.write_document(path, "table", FORMAT_VERSION, {"entries": lines})


_slot = attrgetter("slot")
_tables: dict[Path, Table] = {}


def table_at(path: Path) -> Table:
    """The table in a file, which is parsed again only if its bytes have changed. It raises `FileError`."""
    stored, table = json_files.read_bytes(path), _tables.get(path)
    if table is None or table.stored != stored:
        entries = json_files.read_list(path, "table", FORMAT_VERSION, "entries", list[Entry], stored)
        table = _tables[path] = Table(stored, entries)
    return table


def read_table(path: Path) -> list[Entry]:
    return list(table_at(path).entries)


def merge_into(path: Path, entries: Iterable[Entry]) -> None:
    """Add entries to a table. A later one replaces an earlier, but an estimate never replaces a measurement.

    Safe from many processes at once. A table that cannot be read raises `FileError` and is left as it is.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        table = table_at(path) if path.exists() else Table(b"", [])
        _tables.pop(path, None)  # If the write fails, the cache must not keep the changed table.
        for entry in entries:
            table.add(entry)
        table.write(path)
        _tables[path] = table


def remove_from(path: Path, entries: Iterable[Entry]) -> None:
    """Remove entries from a table. One that another process has replaced meanwhile stays."""
    lines = {entry.line() for entry in entries}
    with locked(path):
        Table(b"", [entry for entry in read_table(path) if entry.line() not in lines]).write(path)
