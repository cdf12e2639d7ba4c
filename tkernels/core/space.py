"""A *config* is one choice of a kernel's block sizes and options. A *space* is the set of configs to tune over."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

Config: TypeAlias = dict[str, Any]
# A config as the position of each of its values among that parameter's choices.
Point: TypeAlias = tuple[int, ...]
# In a listed space, a parameter that only some of the configs have gets this as one more choice.
ABSENT = ...


class Space:
    """Every combination of the named choices that `where(config)` accepts.

    List each parameter's choices in their natural order: the search takes neighbours in the list to be alike.
    """

    def __init__(self, where: Callable[[Config], bool] | None = None, **choices: Iterable[Any]) -> None:
        self.where = where
        # The configs of a space that was given as a list, in their order.
        self.listed: list[Config] | None = None
        self.choices: dict[str, tuple[Any, ...]] = {}
        for name, values in choices.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"{name} must list its choices, as in {name}=({values!r},)")
            self.choices[name] = tuple(dict.fromkeys(values))
            if not self.choices[name]:
                raise ValueError(f"{name} has no choices")

    def __iter__(self) -> Iterator[Config]:
        combinations = (zip(self.choices, row, strict=True) for row in itertools.product(*self.choices.values()))
        for config in map(dict, self.listed or combinations):
            if self.where is None or self.where(config):
                yield config

    def __contains__(self, config: object) -> bool:
        return (
            isinstance(config, Mapping)
            and config.keys() <= self.choices.keys()
            and all(config.get(name, ABSENT) in values for name, values in self.choices.items())
            and (self.where is None or bool(self.where(dict(config))))
        )

    def restricted(self, also: Callable[[Config], bool]) -> "Space":
        """The configs of this space that `also` accepts."""
        where, space = self.where, copy.copy(self)
        space.where = lambda config: (where is None or where(config)) and also(config)
        return space

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{name}={values}' for name, values in self.choices.items())})"


class Tunable(Protocol):
    """What tables and studies are kept for: one of our ops, or another library's kernel."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def kernel_hash(self) -> str: ...

    @property
    def space(self) -> Space: ...


def point_of(space: Space, config: Config) -> Point:
    return tuple([values.index(config.get(name, ABSENT)) for name, values in space.choices.items()])


def config_at(space: Space, point: Point) -> Config:
    chosen = zip(space.choices.items(), point, strict=True)
    return {name: values[at] for (name, values), at in chosen if values[at] is not ABSENT}


def space_hash(space: Space) -> str:
    """A digest that changes when the choices or the listed configs do, but not when their order does."""
    parts = [config.items() for config in space.listed] if space.listed else [space.choices.items()]
    return hashlib.sha256(repr(sorted(repr(sorted(part)) for part in parts)).encode()).hexdigest()[:8]


def listed_space(configs: Iterable[Config]) -> Space:
    """The space of just these configs, which need not all have the same parameters."""
    distinct = {frozenset(config.items()): dict(config) for config in configs}
    space = Space(lambda config: frozenset(config.items()) in distinct)
    space.listed = list(distinct.values())
    for name in dict.fromkeys(itertools.chain(*space.listed)):
        values = [config[name] for config in space.listed if name in config]
        if all(isinstance(value, (int, float)) for value in values):
            values.sort()
        if len(values) < len(distinct):
            values.append(ABSENT)
        space.choices[name] = tuple(dict.fromkeys(values))
    return space


def _as_config(item: Any) -> Config:
    if isinstance(item, Mapping):
        return dict(item)
    if not hasattr(item, "all_kwargs"):
        raise TypeError(f"space must list dicts or triton.Configs, not {type(item).__name__}")
    if item.pre_hook is not None:
        raise ValueError("a triton.Config with a pre_hook cannot be stored in a table; do its work in the launcher")
    return {**item.all_kwargs(), "maxnreg": item.maxnreg}


def space_of(given: Space | Iterable[Any]) -> Space:
    """A `Space`, or one that holds just the listed dicts or `triton.Config`s."""
    if isinstance(given, Space):
        return given
    if not isinstance(given, (list, tuple)) or not given:
        raise TypeError(f"space must be a tkernels.Space or a list of configs, not {given!r}")
    configs = list(map(_as_config, given))
    for option, unset in (("num_ctas", 1), ("maxnreg", None)):  # Triton's own defaults, which ROCm does not take.
        if all(config.get(option, unset) == unset for config in configs):
            configs = [{name: value for name, value in config.items() if name != option} for config in configs]
    names = list(configs[0])
    for config in configs:
        if differing := config.keys() ^ names:
            raise ValueError(f"every config of a space must have the same names, but only some have {min(differing)}")
    return listed_space(configs)
