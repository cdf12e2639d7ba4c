"""From a call's key to its tuned configs. A bad table costs one warning, never a failed op."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from tkernels.core import keys, tables
from tkernels.core.declaration import Declaration
from tkernels.core.files import FileError
from tkernels.core.keys import Key
from tkernels.core.space import Config, Point, Tunable, config_at, point_of, space_hash
from tkernels.core.tables import Entry, Timing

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


_warned: set[Path] = set()


def warn_once(path: Path, message: str) -> None:
    if path not in _warned:
        _warned.add(path)
        warnings.warn(message, TableWarning, stacklevel=2)


@cache
def all_entries() -> list[tuple[Entry, Path]]:
    found = []
    for folder in (tables.user_folder(), tables.SHIPPED_FOLDER):
        try:
            paths = tables.table_paths(folder)
        except OSError as error:
            warn_once(folder, f"{folder}: {error.strerror}; the tuning tables there are ignored")
            continue
        for path in paths:
            try:
                found += [(entry, path) for entry in tables.read_table(path)]
            except FileError as error:
                warn_once(path, f"{error}; this tuning table is ignored")
    return found


def why_stale(entry: Entry, kernel: Tunable) -> str | None:
    if entry.kernel_hash != kernel.kernel_hash:
        return f"the kernel of {kernel.name} has changed since it was tuned"
    if entry.triton.split(".")[:2] != triton_version().split(".")[:2]:
        return f"it was tuned with Triton {entry.triton}, and this is {triton_version()}"
    if not any(config in kernel.space for config in _best_first(entry)):
        return f"{entry.config} is not in the search space of {kernel.name}"
    return None


def _best_first(entry: Entry) -> list[Config]:
    return [entry.config, *(timing.config for timing in entry.timings if timing.config != entry.config)]


def _within_space(entry: Entry, kernel: Tunable) -> Entry:
    """Less the configs that are no longer listed. A JSON tool may have written 512 as 512.0, which is no block size."""
    space = kernel.space
    best = next(config for config in _best_first(entry) if config in space)
    timings = [Timing(config_at(space, point_of(space, t.config)), t.us) for t in entry.timings if t.config in space]
    return replace(entry, config=config_at(space, point_of(space, best)), timings=timings)


@cache
def fresh_entries(kernel: Tunable, device: str) -> list[tuple[Entry, Path]]:
    """The usable entries for a GPU model or an architecture, the user's before the shipped ones."""
    fresh = []
    for entry, path in all_entries():
        if entry.op != kernel.name or entry.device != device:
            continue
        reason = why_stale(entry, kernel)
        if reason is None:
            fresh.append((_within_space(entry, kernel), path))
        elif path.parent != tables.SHIPPED_FOLDER:  # A user cannot mend a shipped table.
            warn_once(path, f"{path}: {reason}; stale entries are ignored until `tkernels tune` replaces them")
    return fresh


def is_tuned(kernel: Tunable, key: Key, model: str, trials: int) -> bool:
    """Whether the key has an entry that was chosen from today's space, in at least this many trials."""
    return any(
        entry.key == key and (entry.trials or 0) >= trials and entry.space_hash == space_hash(kernel.space)
        for entry, _ in fresh_entries(kernel, model)
    )


def candidates(kernel: Tunable, key: Key, model: str) -> Sequence[Choice]:
    """The configs measured on this GPU model, best first: the key's own, then its neighbours'. Some may be illegal."""
    return _candidates(kernel, tuple(key.items()), model)


@lru_cache(maxsize=4096)
def _candidates(kernel: Tunable, items: tuple[tuple[str, int | str], ...], model: str) -> Sequence[Choice]:
    """Neighbours' configs go by their summed speeds at the nearest keys, each key's halved for each doubling away."""
    key = dict(items)
    own: dict[Point, Choice] = {}
    near = []
    for entry, path, speeds in _speeds(kernel, model):
        if entry.key == key:
            for point in speeds:
                own.setdefault(point, Choice(config_at(kernel.space, point), "measured", entry, path))
        elif (distance := keys.distance(key, entry.key)) < math.inf:
            near.append((distance, entry, path, speeds))
    scores: dict[Point, float] = defaultdict(float)
    nearest: dict[Point, tuple[Entry, Path]] = {}
    for distance, entry, path, speeds in sorted(near, key=lambda each: each[0]):
        unlisted = _UNLISTED_SPEED * min(speeds.values())
        for point, speed in speeds.items():
            scores[point] += 2**-distance * (speed - unlisted)
            nearest.setdefault(point, (entry, path))
    ranked = sorted((point for point in scores if point not in own), key=scores.__getitem__, reverse=True)
    return (*own.values(), *(Choice(config_at(kernel.space, point), "nearest", *nearest[point]) for point in ranked))


@cache
def _speeds(kernel: Tunable, model: str) -> list[tuple[Entry, Path, dict[Point, float]]]:
    """The measured entries, each with its configs, best first, and their speeds over its winner's."""
    found = []
    for entry, path in fresh_entries(kernel, model):
        if entry.kind == "measured":
            speeds = {point_of(kernel.space, entry.config): 1.0}
            for timing in entry.timings:
                speeds.setdefault(point_of(kernel.space, timing.config), entry.timings[0].us / (timing.us or 1))
            found.append((entry, path, speeds))
    return found


def choose(op: Declaration, key: Key, model: str, arch: str) -> Choice:
    return _choose(op, tuple(key.items()), model, arch)


@lru_cache(maxsize=4096)
def _choose(op: Declaration, items: tuple[tuple[str, int | str], ...], model: str, arch: str) -> Choice:
    key = dict(items)
    legal = op.space_for(key)
    for choice in candidates(op, key, model):
        if choice.config in legal:
            return choice
    for entry, path in fresh_entries(op, arch):
        if entry.kind == "estimated" and entry.key == key and entry.config in legal:
            return Choice(entry.config, "estimated", entry, path)
    return Choice(op.default_for(key), "default")


def forget() -> None:
    for memo in (all_entries, fresh_entries, _speeds, _candidates, _choose):
        memo.cache_clear()
