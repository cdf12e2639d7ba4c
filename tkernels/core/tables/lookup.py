"""Finding the config for a call's key in the tuning tables. Start at `choose`.

A table that cannot be used costs one warning. It never makes an op fail.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from tkernels.core import keys
from tkernels.core.files.json_files import FileError
from tkernels.core.keys import Key
from tkernels.core.space import Config, Point, Space, config_at, point_of
from tkernels.core.spec import Spec
from tkernels.core.tables import table_files
from tkernels.core.tables.table_files import Entry

# An entry, and the table that holds it.
Stored: TypeAlias = tuple[Entry, Path]

# A config that an entry does not list is taken to reach this share of the speed of the slowest that it does.
_UNLISTED_SPEED = 0.5


class TableWarning(UserWarning):
    """A tuning table is corrupt, stale or too new, and is not used."""


@dataclass(frozen=True)
class Choice:
    """A config and its source: `measured`, `nearest` (measured for another bucket), `estimated` or `default`."""

    config: Config
    source: str
    entry: Entry | None = None
    path: Path | None = None


def choose(op: Spec, key: Key, model: str, arch: str) -> Choice:
    """The config for a key on one GPU. It is the first legal one among:

    1. the configs that were measured for this key on this GPU model;
    2. those measured for nearby keys;
    3. those estimated for this key on this architecture;
    4. the op's default.
    """
    return _choose(op, tuple(key.items()), model, arch)


@lru_cache(maxsize=4096)
def _choose(op: Spec, items: tuple[tuple[str, int | str], ...], model: str, arch: str) -> Choice:
    key = dict(items)
    measured = [(entry, path) for entry, path in fresh_entries(op, model) if entry.kind == "measured"]
    estimated = [(entry, path) for entry, path in fresh_entries(op, arch) if entry.kind == "estimated"]
    # Without `fits`, nothing says that a config is right in a bucket where it was never compared.
    neighbours = measured if op.is_built_in or op.fits is not None else []
    choices = chain(
        own_choices(measured, op.space, key),
        nearest_choices(neighbours, op.space, key),
        own_choices(estimated, op.space, key),
    )
    legal = op.space_for(key)
    return next((each for each in choices if each.config in legal), None) or Choice(op.default_for(key), "default")


def triton_version() -> str:
    import triton

    return str(triton.__version__)


def is_for_this_triton(entry: Entry) -> bool:
    return table_files.minor_version(entry.triton) == table_files.minor_version(triton_version())


_warned: set[Path] = set()


def warn_once(path: Path, message: str) -> None:
    if path not in _warned:
        _warned.add(path)
        warnings.warn(message, TableWarning, stacklevel=2)


@cache
def _tables() -> list[tuple[table_files.Table, Path]]:
    """Every table that can be read, with its path: the user's first, and then those shipped with the package."""
    found = []
    for folder in (table_files.user_folder(), table_files.SHIPPED_FOLDER):
        try:
            paths = table_files.table_paths(folder)
        except OSError as error:
            warn_once(folder, f"{folder}: {error.strerror}; the tuning tables there are ignored")
            continue
        for path in paths:
            try:
                found.append((table_files.table_at(path), path))
            except FileError as error:
                warn_once(path, f"{error}; this tuning table is ignored")
    return found


def all_entries() -> list[Stored]:
    return [(entry, path) for table, path in _tables() for entry in table.entries]


def measured_models() -> list[str]:
    """The GPU models that have a table."""
    return sorted({entry.device for entry, _ in all_entries() if entry.kind == "measured"})


def entries_of(name: str, *hashes: str) -> list[Stored]:
    """The entries of the kernel with this name, or with one of these hashes, on any device."""
    return [(entry, path) for table, path in _tables() for entry in table.entries_of(name, *hashes)]


def _speeds(entry: Entry, space: Space) -> dict[Point, float]:
    """The speed of each of an entry's configs, as a share of the winner's, best first.

    Configs that are no longer in the space are left out. The rest become points of the space, which restores their
    types: a JSON tool may have rewritten a block size of 512 as 512.0.
    """
    timings = [timing for timing in entry.timings if timing.config in space]
    speeds = {point_of(space, entry.config): 1.0} if entry.config in space else {}
    for timing in timings:
        speeds.setdefault(point_of(space, timing.config), timings[0].us / (timing.us or 1) or 1.0)
    return speeds


def own_choices(stored: Iterable[Stored], space: Space, key: Key) -> Iterator[Choice]:
    """The configs of the entries for this very key, best first."""
    for entry, path in stored:
        if entry.key == key:
            yield from (Choice(config_at(space, point), entry.kind, entry, path) for point in _speeds(entry, space))


def nearest_choices(stored: Iterable[Stored], space: Space, key: Key) -> Iterator[Choice]:
    """The configs of other keys' entries, best first.

    A config's score is the sum of its speeds in those entries. An entry's weight halves for each doubling by which
    its key differs.
    """
    near = [(keys.distance(key, entry.key), entry, path) for entry, path in stored if entry.key != key]
    scores: dict[Point, float] = defaultdict(float)
    nearest: dict[Point, Stored] = {}
    for distance, entry, path in sorted(near, key=lambda each: each[0]):
        if distance < math.inf and (speeds := _speeds(entry, space)):
            unlisted = _UNLISTED_SPEED * min(speeds.values())
            for point, speed in speeds.items():
                scores[point] += 2**-distance * (speed - unlisted)
                nearest.setdefault(point, (entry, path))
    for point in sorted(scores, key=scores.__getitem__, reverse=True):
        yield Choice(config_at(space, point), "nearest", *nearest[point])


def _why_stale(entry: Entry, op: Spec) -> str | None:
    # A built-in op is right in every config, so its entries outlive an edit.
    if not op.is_built_in and entry.kernel_hash != op.kernel_hash and entry.kernel_hash != op.released_hash:
        return f"the kernel of {op.name} has changed since it was tuned"
    if not any(config in op.space for config in entry.configs):
        return f"{entry.config} is not in the search space of {op.name}"
    return None


@cache
def fresh_entries(op: Spec, device: str) -> Sequence[Stored]:
    """An op's usable entries for a GPU model or an architecture. It warns of stale ones.

    The user's come before the shipped ones, and within each, those of the running Triton come first.
    """
    own = [(entry, path) for entry, path in entries_of(op.name) if entry.device == device]
    fresh = [(entry, path) for entry, path in own if _why_stale(entry, op) is None]
    for entry, path in own:
        # Tuning replaces neither a shipped entry nor that of another Triton.
        can_be_replaced = path.parent != table_files.SHIPPED_FOLDER and (is_for_this_triton(entry) or not fresh)
        if can_be_replaced and (reason := _why_stale(entry, op)):
            warn_once(path, f"{path}: {reason}; stale entries are ignored until `tkernels tune` replaces them")

    def precedence(stored: Stored) -> tuple[bool, bool]:
        entry, path = stored
        return path.parent == table_files.SHIPPED_FOLDER, not is_for_this_triton(entry)

    return sorted(fresh, key=precedence)


def forget() -> None:
    """Read the tables again at the next look-up."""
    for memo in (_tables, fresh_entries, _choose):
        memo.cache_clear()
