"""From a call's key to its tuned configs. A bad table costs one warning, never a failed op."""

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
    """The user's, and then the shipped ones."""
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


def entries_of(name: str, *hashes: str) -> list[Stored]:
    """Those with this name, or with one of these hashes, on any device."""
    return [(entry, path) for table, path in _tables() for entry in table.entries_of(name, *hashes)]


def _speeds(entry: Entry, space: Space) -> dict[Point, float]:
    """Those of an entry's configs that the space has, best first, each with its speed over the winner's.

    They are points, because a JSON tool may have written 512 as 512.0, which is no block size.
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
    """The configs of other keys' entries, by their summed speeds. A key's weight halves for each doubling away."""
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
    """An op's usable entries for a GPU model or an architecture: the user's first, and of those this Triton's."""
    own = [(entry, path) for entry, path in entries_of(op.name) if entry.device == device]
    fresh = [(entry, path) for entry, path in own if _why_stale(entry, op) is None]
    for entry, path in own:
        # Tuning replaces neither a shipped entry nor that of another Triton.
        can_be_replaced = path.parent != table_files.SHIPPED_FOLDER and (is_for_this_triton(entry) or not fresh)
        if can_be_replaced and (reason := _why_stale(entry, op)):
            warn_once(path, f"{path}: {reason}; stale entries are ignored until `tkernels tune` replaces them")
    return sorted(
        fresh, key=lambda each: (each[1].parent == table_files.SHIPPED_FOLDER, not is_for_this_triton(each[0]))
    )


def choose(op: Spec, key: Key, model: str, arch: str) -> Choice:
    return _choose(op, tuple(key.items()), model, arch)


@lru_cache(maxsize=4096)
def _choose(op: Spec, items: tuple[tuple[str, int | str], ...], model: str, arch: str) -> Choice:
    key = dict(items)
    measured = [each for each in fresh_entries(op, model) if each[0].kind == "measured"]
    estimated = [each for each in fresh_entries(op, arch) if each[0].kind == "estimated"]
    # Without `fits`, nothing says that a config is right in a bucket where it was never compared.
    neighbours = measured if op.is_built_in or op.fits is not None else []
    choices = chain(
        own_choices(measured, op.space, key),
        nearest_choices(neighbours, op.space, key),
        own_choices(estimated, op.space, key),
    )
    legal = op.space_for(key)
    return next((each for each in choices if each.config in legal), None) or Choice(op.default_for(key), "default")


def forget() -> None:
    for memo in (_tables, fresh_entries, _choose):
        memo.cache_clear()
