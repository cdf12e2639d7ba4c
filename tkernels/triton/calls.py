"""Describes one call of a library's kernel: its key, its legal configs, their tilings, and whether one is trusted.

The terms are defined in `__init__.py`.
"""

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
from tkernels.triton.kernels import Autotuned, ConfigItems, TunableKernel, items_of, plain
from tkernels.triton.trials.snapshot import overlap

if HAS_TRITON:
    from tkernels.core.private import autotuner_internals


# The name of the fact that covers all of a call except its tensors' contents. No argument can have this name.
_CALL_FACT = "the call"
# An integer tensor with up to this many elements may hold lengths or offsets, so its contents are a fact too.
_MOST_LENGTHS = 4096


class KernelCall:
    """One call of a `triton.autotune` kernel. Making it runs the kernel's own pruning of configs.

    Attributes:
        tuner: Triton's `Autotuner` for the kernel.
        arguments: The positional and the keyword arguments, by name.
        kernel: The kernel as the tables and the studies see it.
        legal: The configs that pruning has left for this call, in the order in which the kernel lists them.
    """

    def __init__(self, autotuned: Autotuned, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.autotuned = autotuned
        self.tuner = autotuned.tuner
        self.args = args
        self.kwargs = kwargs
        self.arguments = dict(zip(self.tuner.arg_names, args, strict=False)) | kwargs

        self._triton_configs: dict[ConfigItems, Any] = {}
        for config in autotuner_internals.pruned_configs(self.tuner, args, kwargs):
            self._triton_configs.setdefault(items_of(config.all_kwargs()), config)

        # Pruning may return configs of its own making, which the kernel does not declare.
        declared = [items_of(config.all_kwargs()) for config in self.tuner.configs]
        listed = tuple(dict.fromkeys([*declared, *self._triton_configs]))
        self.kernel = TunableKernel(autotuned.name, autotuned.kernel_hash, listed)
        self.legal: list[Config] = [dict(items) for items in listed if items in self._triton_configs]
        self._tilings: dict[ConfigItems, ConfigItems] = {}

    def __str__(self) -> str:
        return f"{self.kernel.name} with {keys.describe(self.key)}"

    # The arguments

    @cached_property
    def _kernel_arguments(self) -> dict[str, Any]:
        """The arguments that the kernel's code takes, in its order. This leaves out options such as `grid`."""
        return {name: self.arguments[name] for name in self.tuner.arg_names if name in self.arguments}

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors among the arguments by name, those inside tuples and descriptors included."""
        tensors = {}
        for argument, value in self._kernel_arguments.items():
            for name, pointer in pointers(argument, value):
                if has_own_memory(pointer):
                    tensors[name] = pointer
        return tensors

    def zero_floats(self) -> list[str]:
        """The names of the float arguments that are zero."""
        return [name for name, value in self._kernel_arguments.items() if isinstance(value, float) and value == 0]

    # The key

    @cached_property
    def key(self) -> Key:
        """The call's key in the tables. Constexprs are not rounded."""
        constexprs = [name for name in self._key_values if name.partition("[")[0] in self.autotuned.constexprs]
        return keys.as_key(self._key_values, exact=constexprs)

    @cached_property
    def released_key(self) -> Key:
        """The call's key in tables of formats 1 and 2, which rounded every integer."""
        key: Key = {}
        for name, value in self._key_values.items():
            if type(value) is int:
                key[name] = keys.bucket(value)
            elif type(value) is bool:
                key[name] = value
            else:
                key[name] = str(value)
        return key

    def exact_sizes(self) -> Key:
        """The integers of the key before they are rounded, for messages."""
        return {name: value for name, value in self._key_values.items() if type(value) is int}

    @cached_property
    def _key_values(self) -> dict[str, Any]:
        """The arguments that the kernel names in `key=`, and the dtypes of its tensors."""
        given = self._kernel_arguments
        values: dict[str, Any] = {}
        for name in self.tuner.keys:
            if name in given:
                values.update(_scalars(name, given[name]))
        for name, value in given.items():
            dtypes = _dtype_names(value)
            if dtypes:
                values[name] = ",".join(dtypes)
        return values

    # The configs

    @cached_property
    def space_hash(self) -> str:
        """A hash of the kernel's list of configs."""
        return space_hash(self.kernel.space)

    def triton_config(self, config: Config) -> Any:
        """The kernel's own `triton.Config` with these values, or None if it has none or has pruned it."""
        return self._triton_configs.get(items_of(config))

    def is_legal(self, config: Config) -> bool:
        return self.triton_config(config) is not None

    def agreed_in(self, entry: table_files.Entry | None) -> list[Config]:
        """The legal configs that agreed with one another when an entry was tuned. Witnesses come from these first.

        They count only if the kernel's list of configs is unchanged, since a new config may be the only right one.
        """
        if entry is None or not entry.witnesses or entry.space_hash != self.space_hash:
            return []
        return [config for config in (*entry.witnesses, *entry.configs) if self.is_legal(config)]

    def tiling(self, config: Config) -> ConfigItems:
        """What a legal config passes to the kernel's code: its constants, and what heuristics derive from them.

        Options such as `num_warps` only steer the compiler, so they are no part of it unless the kernel takes them.
        """
        items = items_of(config)
        if items not in self._tilings:
            self._tilings[items] = self._compute_tiling(config)
        return self._tilings[items]

    def _compute_tiling(self, config: Config) -> ConfigItems:
        constants = {name: value for name, value in items_of(config) if name in self.tuner.arg_names}
        named = self.arguments | self.triton_config(config).all_kwargs()
        for name, heuristic in autotuner_internals.heuristics_of(self.tuner):
            # A heuristic may fail only because the config's `pre_hook` has not run. A real error recurs at launch.
            with suppress(Exception):
                named[name] = heuristic(dict(named))
                if name in self.tuner.arg_names:
                    constants[name] = plain(_without_data(named[name], keeps_floats=True))
        return tuple(sorted(constants.items()))

    @cached_property
    def has_one_tiling(self) -> bool:
        """Whether the legal configs differ only in compiler options. There is then nothing to check."""
        first = self.tiling(self.legal[0])
        return all(self.tiling(config) == first for config in self.legal)

    # Trust

    def is_trusted(self, config: Config, entry: table_files.Entry, *, may_read_tensors: bool) -> bool:
        """Whether the entry says that the config was found right at a call with the same facts as this one.

        Reading a tensor waits for the GPU. Where that is not allowed, the tensors' contents are not compared.
        """
        call_fact = self.facts(config)[_CALL_FACT]
        for trusted in entry.trusted:
            if trusted.get(_CALL_FACT) != call_fact:
                continue
            if not may_read_tensors or trusted == self.facts(config, inputs=trusted.keys()):
                return True
        return False

    def facts(self, config: Config, inputs: Collection[str] = ()) -> table_files.Facts:
        """Hash all that must be the same for a config that is right at this call to be right at another.

        That includes the arguments outside `key=`, because Triton times the configs on whichever values a process
        meets first. It also includes the contents of the small integer tensors that `inputs` names.
        """
        exact_names = self.autotuned.exact_names
        arguments = {
            name: _without_data(value, keeps_floats=name in exact_names)
            for name, value in self._kernel_arguments.items()
        }
        grid = self.kwargs.get("grid")
        fixed_grid = None if callable(grid) else plain(grid)
        code = (self.kernel.kernel_hash, self.space_hash, table_files.minor_version(lookup.triton_version()))
        call_fact = digest(code, arguments, self._overlaps(), fixed_grid, items_of(config), self.tiling(config))

        facts = {_CALL_FACT: call_fact}
        for name, tensor in self.tensors.items():
            if name in inputs and tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= _MOST_LENGTHS:
                facts[name] = digest(tensor.tolist())
        return facts

    def _overlaps(self) -> list[tuple[str, str, int]]:
        """The names of each two tensors that share memory, and the distance in bytes between their starts."""
        overlaps = []
        for (first_name, first), (second_name, second) in itertools.combinations(self.tensors.items(), 2):
            if overlap(first, second):
                overlaps.append((first_name, second_name, first.data_ptr() - second.data_ptr()))
        return overlaps


def pointers(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each part of an argument that has an address: itself, a tuple's items, or a descriptor's base."""
    if isinstance(value, (tuple, list)):
        for at, item in enumerate(value):
            yield from pointers(f"{name}[{at}]", item)
    elif isinstance(getattr(value, "base", None), torch.Tensor):
        yield name, value.base
    elif hasattr(value, "data_ptr"):
        yield name, value


def has_own_memory(value: object) -> bool:
    """Whether a value is a tensor with storage of its own, and not a subclass that only wraps other tensors."""
    return isinstance(value, torch.Tensor) and not is_traceable_wrapper_subclass(value)


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the parts of an argument that have no address, each with a name."""
    if isinstance(value, tuple):
        for at, item in enumerate(value):
            yield from _scalars(f"{name}[{at}]", item)
    elif not any(pointers(name, value)):
        yield name, plain(value)


def _dtype_names(value: Any) -> list[str]:
    """The distinct dtypes in an argument."""
    typed = [value] if hasattr(value, "data_ptr") else [pointer for _, pointer in pointers("", value)]
    names = [str(each.dtype).removeprefix("torch.") for each in typed]
    return list(dict.fromkeys(names))


def _without_data(value: Any, *, keeps_floats: bool) -> Any:
    """Describe an argument without a tensor's contents. Unless `keeps_floats` is set, a float counts as data too."""
    if isinstance(value, tl.constexpr):
        value = value.value
    if isinstance(value, (tuple, list)):
        return [_without_data(item, keeps_floats=keeps_floats) for item in value]

    pointer = next((pointer for _, pointer in pointers("", value)), None)
    if pointer is not None:
        layout = (tuple(pointer.shape), pointer.stride()) if isinstance(pointer, torch.Tensor) else None
        return str(pointer.dtype), layout

    if isinstance(value, float) and not keeps_floats:
        # Zero is told apart, because it can switch off a term and so hide a fault in that term.
        return "a float" if value else "zero"
    return identity_of(value).whole if callable(value) else plain(value)
