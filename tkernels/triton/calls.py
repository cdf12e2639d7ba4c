"""A call of another library's kernel, in the terms of the tables: a name, a hash, a key and configs of plain values."""

import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias

import torch

from tkernels.core import keys, lookup
from tkernels.core.kernel_hash import kernel_hash
from tkernels.core.keys import Key
from tkernels.core.optional_triton import HAS_TRITON, tl
from tkernels.core.space import Config, Space, listed_space

if HAS_TRITON:
    from tkernels.core import triton_internals

_Items: TypeAlias = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    kernel_hash: str
    listed: tuple[_Items, ...]

    @cached_property
    def space(self) -> Space:
        return listed_space(map(dict, self.listed))


def _plain(value: Any) -> Any:
    """As JSON can hold it, and the same in every process: no address."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (tuple, list)):
        return str(tuple(map(_plain, value)))
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text


def _items(config: Config) -> _Items:
    return tuple(sorted((name, _plain(value)) for name, value in config.items()))


@cache
def identity(function: Callable[..., Any]) -> tuple[str, str]:
    """The name and the hash of a kernel's Python function."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # A script has one name in itself and another in what it spawns.
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    # The kernels that one factory makes differ in what they enclose.
    enclosed = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    variant = ",".join(f"{name}={_plain(value)}" for name, value in enclosed.items() if not inspect.ismodule(value))
    return f"{module}.{function.__name__}" + (f"[{variant}]" if variant else ""), kernel_hash(function)


def _stored_name(name: str, digest: str, listed: Collection[_Items]) -> str:
    """A kernel that has only moved to another module keeps its entries."""
    alike = [entry for entry, _ in lookup.all_entries() if entry.kernel_hash == digest]
    if any(entry.op == name for entry in alike):
        return name
    return next((entry.op for entry in alike if _items(entry.config) in listed), name)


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
        yield name, _plain(value)


class Call:
    """The kernel's pruning runs when this is made."""

    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        self._live: dict[_Items, Any] = {}
        for config in triton_internals.pruned_configs(tuner, args, kwargs):
            self._live.setdefault(_items(config.all_kwargs()), config)
        name, digest = identity(tuner.base_fn)
        # Pruning may also make configs of its own.
        listed = dict.fromkeys([*(_items(config.all_kwargs()) for config in tuner.configs), *self._live])
        self.kernel = Kernel(_stored_name(name, digest, listed), digest, tuple(listed))
        self.legal: list[Config] = [dict(items) for items in listed if items in self._live]

    @cached_property
    def key(self) -> Key:
        given = {name: self.arguments[name] for name in self.tuner.arg_names if name in self.arguments}
        parts = dict(part for name in self.tuner.keys if name in given for part in _key_parts(name, given[name]))
        for name, value in given.items():
            typed = [value] if hasattr(value, "data_ptr") else [each for _, each in pointers(name, value)]
            if dtypes := dict.fromkeys(str(each.dtype).removeprefix("torch.") for each in typed):
                parts[name] = ",".join(dtypes)
        return keys.as_key(parts)

    def live(self, config: Config) -> Any:
        """The kernel's own `triton.Config` for a stored one, or None if it has none or pruned it."""
        return self._live.get(_items(config))

    def __str__(self) -> str:
        return f"{self.kernel.name} with {keys.describe(self.key)}"
