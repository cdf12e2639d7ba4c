"""One call of another library's kernel: its key, its legal configs, and the facts on which trust in a config rests."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from tkernels.core import keys
from tkernels.core.identity.digests import digest, identity_of
from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.core.private.torch_internals import is_traceable_wrapper_subclass
from tkernels.core.space import Config, space_hash
from tkernels.core.tables import lookup, table_files
from tkernels.triton.kernels import Autotuned, Items, Kernel, items_of, plain
from tkernels.triton.trials.snapshot import overlap

if HAS_TRITON:
    from tkernels.core.private import autotuner_internals


# The fact that stands for all of a call but its tensors' contents. No argument can have this name.
_CALL = "the call"
_MOST_LENGTHS = 4096


def has_own_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_traceable_wrapper_subclass(value)


def pointers(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors, and what else has an address, in an argument: itself, a tuple's items or a descriptor's base."""
    if isinstance(value, (tuple, list)):
        for at, item in enumerate(value):
            yield from pointers(f"{name}[{at}]", item)
    elif isinstance(getattr(value, "base", None), torch.Tensor):
        yield name, value.base
    elif hasattr(value, "data_ptr"):
        yield name, value


def _key_parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for at, item in enumerate(value):
            yield from _key_parts(f"{name}[{at}]", item)
    elif not any(pointers(name, value)):
        yield name, plain(value)


def _without_data(value: Any, keeps_floats: bool) -> Any:
    """All of an argument but a tensor's contents. A float that is neither in the key nor a constexpr is data too."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, (tuple, list)):
        return [_without_data(item, keeps_floats) for item in value]
    for _, tensor in pointers("", value):
        layout = (tuple(tensor.shape), tensor.stride()) if isinstance(tensor, torch.Tensor) else None
        return str(tensor.dtype), layout
    if isinstance(value, float) and not keeps_floats:
        return "a float" if value else "zero"  # Which can switch a term off, and hide a fault in it.
    return identity_of(value).whole if callable(value) else plain(value)


class Call:
    """The kernel's pruning runs when this is made."""

    def __init__(self, autotuned: Autotuned, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tuner = autotuned.tuner
        self.autotuned, self.tuner, self.args, self.kwargs = autotuned, tuner, args, kwargs
        self.arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        self._live: dict[Items, Any] = {}
        for config in autotuner_internals.pruned_configs(tuner, args, kwargs):
            self._live.setdefault(items_of(config.all_kwargs()), config)
        listed = dict.fromkeys([*(items_of(config.all_kwargs()) for config in tuner.configs), *self._live])
        self.kernel = Kernel(autotuned.name, autotuned.kernel_hash, tuple(listed))
        self.legal: list[Config] = [dict(items) for items in listed if items in self._live]
        self._tilings: dict[Items, Items] = {}

    @cached_property
    def _given(self) -> dict[str, Any]:
        return {name: self.arguments[name] for name in self.tuner.arg_names if name in self.arguments}

    @cached_property
    def _key_values(self) -> dict[str, Any]:
        """The arguments that the kernel names in `key=`, and the dtypes of its tensors."""
        given = self._given
        values = dict(part for name in self.tuner.keys if name in given for part in _key_parts(name, given[name]))
        for name, value in given.items():
            typed = [value] if hasattr(value, "data_ptr") else [each for _, each in pointers(name, value)]
            if dtypes := dict.fromkeys(str(each.dtype).removeprefix("torch.") for each in typed):
                values[name] = ",".join(dtypes)
        return values

    @cached_property
    def key(self) -> Key:
        constexprs = [name for name in self._key_values if name.partition("[")[0] in self.autotuned.constexprs]
        return keys.as_key(self._key_values, exact=constexprs)

    @cached_property
    def released_key(self) -> Key:
        """The key of table formats 1 and 2, which took every integer for a size."""
        return {
            name: keys.bucket(value) if type(value) is int else value if type(value) is bool else str(value)
            for name, value in self._key_values.items()
        }

    def zero_floats(self) -> list[str]:
        return [name for name, value in self._given.items() if isinstance(value, float) and not value]

    def exact_sizes(self) -> Key:
        return {name: value for name, value in self._key_values.items() if type(value) is int}

    @cached_property
    def space_hash(self) -> str:
        return space_hash(self.kernel.space)

    def live(self, config: Config) -> Any:
        """The kernel's own `triton.Config` for a stored one, or None if it has none or pruned it."""
        return self._live.get(items_of(config))

    def tiling(self, config: Config) -> Items:
        """What a legal config passes to the kernel's code: its constants, and what heuristics derive from them.

        Options such as `num_warps` only steer the compiler, so they are no part of it unless the kernel takes them.
        """
        items = items_of(config)
        if items not in self._tilings:
            constants = {name: value for name, value in items if name in self.tuner.arg_names}
            named = self.arguments | self.live(config).all_kwargs()
            for name, heuristic in autotuner_internals.heuristics_of(self.tuner):
                with suppress(Exception):  # The launch will raise it, unless the config's `pre_hook` must run first.
                    named[name] = heuristic(dict(named))
                    if name in self.tuner.arg_names:
                        constants[name] = plain(_without_data(named[name], keeps_floats=True))
            self._tilings[items] = tuple(sorted(constants.items()))
        return self._tilings[items]

    @cached_property
    def has_one_tiling(self) -> bool:
        first = self.tiling(self.legal[0])
        return all(self.tiling(config) == first for config in self.legal)

    def _overlaps(self) -> list[tuple[str, str, int]]:
        pairs = itertools.combinations(self.tensors.items(), 2)
        return [(a, b, x.data_ptr() - y.data_ptr()) for (a, x), (b, y) in pairs if overlap(x, y)]

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        found = (each for name, value in self._given.items() for each in pointers(name, value))
        return {name: value for name, value in found if has_own_memory(value)}

    def facts(self, config: Config, inputs: Collection[str] = ()) -> table_files.Facts:
        """What must be the same for a finding on this call and config to hold for another.

        It covers the arguments outside `key=` too, as Triton times the configs on whichever values a process meets
        first. Of the tensors in `inputs` it covers the small ones of integers, which may hold lengths.
        """
        exact_names = self.autotuned.exact_names
        arguments = {name: _without_data(value, name in exact_names) for name, value in self._given.items()}
        grid = None if callable(self.kwargs.get("grid")) else plain(self.kwargs.get("grid"))
        code = self.kernel.kernel_hash, self.space_hash, table_files.minor_version(lookup.triton_version())
        facts = {_CALL: digest(code, arguments, self._overlaps(), grid, items_of(config), self.tiling(config))}
        for name, tensor in self.tensors.items():
            if name in inputs and tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= _MOST_LENGTHS:
                facts[name] = digest(tensor.tolist())
        return facts

    def is_trusted(self, config: Config, entry: table_files.Entry, may_wait: bool) -> bool:
        """Unless it `may_wait` for the GPU, it goes by all but the tensors' contents."""
        call = self.facts(config)[_CALL]
        alike = [facts for facts in entry.trusted if facts.get(_CALL) == call]
        return any(not may_wait or facts == self.facts(config, inputs=facts) for facts in alike)

    def __str__(self) -> str:
        return f"{self.kernel.name} with {keys.describe(self.key)}"
