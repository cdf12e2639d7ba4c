"""Describes a library's kernel in the terms of the tables: a name, an identity, and configs of plain values."""

import inspect
import numbers
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from tkernels.core.identity.digests import identity_of
from tkernels.core.identity.released_hash import released_hash
from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.core.space import Config, Space, listed_space

if HAS_TRITON:
    from tkernels.core.private import autotuner_internals

# A config as sorted pairs of a name and a plain value, which can be hashed.
ConfigItems: TypeAlias = tuple[tuple[str, Any], ...]


class Autotuned:
    """What stays the same between the calls of one `triton.autotune` kernel."""

    def __init__(self, tuner: Any) -> None:
        # The reference is weak because a program may make a tuner for each call, with hooks that hold tensors.
        self._tuner = weakref.ref(tuner)
        self.name = name_of(tuner.base_fn)
        annotations = tuner.base_fn.__annotations__
        self.constexprs = [name for name in tuner.arg_names if "constexpr" in str(annotations.get(name))]
        # The arguments whose values go into the exact key.
        self.exact_names = [name for name in tuner.arg_names if name in tuner.keys or name in self.constexprs]

    @property
    def tuner(self) -> Any:
        """Triton's `Autotuner` for the kernel."""
        return self._tuner()

    @cached_property
    def kernel_hash(self) -> str:
        """The kernel's identity. The list of configs is no part of it, so editing the list loses no trial."""
        tuner = self.tuner
        argument_names = (tuple(tuner.keys), tuple(tuner.reset_to_zero), tuple(tuner.restore_value))
        # A library's own wrapper between the tuner and the kernel can hide the kernel's code, so add that directly.
        function = None if autotuner_internals.is_tritons_own(tuner) else tuner.base_fn
        hooks = autotuner_internals.own_hooks(tuner)
        return identity_of(tuner.fn, function, argument_names, hooks, _functions_in(tuner.configs)).whole

    @cached_property
    def released_hash(self) -> str:
        """The hash by which tables of formats 1 and 2 knew the kernel."""
        return released_hash(self.tuner.base_fn)


@dataclass(frozen=True)
class TunableKernel:
    """A kernel with its list of configs, as a study takes it. Pruning can add configs, so each call has its own."""

    name: str
    kernel_hash: str
    listed: tuple[ConfigItems, ...] = field(repr=False)

    @cached_property
    def space(self) -> Space:
        return listed_space(map(dict, self.listed))


def plain(value: Any) -> Any:
    """Convert a value to one that JSON can hold and that is the same in every process, and so holds no address."""
    if isinstance(value, tl.constexpr):
        value = value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, (tuple, list)):
        return str(tuple(map(plain, value)))

    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text


def items_of(config: Config) -> ConfigItems:
    return tuple(sorted((name, plain(value)) for name, value in config.items()))


def name_of(function: Callable[..., Any]) -> str:
    """Return `module.function`, followed by `[name=value,...]` if the function encloses variables."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # A script has the first name itself, and the second in what it spawns.
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    name = f"{module}.{function.__name__}"

    # The kernels that one factory makes have the same name, and differ only in what they enclose.
    enclosed = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    variant = [f"{variable}={plain(value)}" for variable, value in enclosed.items() if not inspect.ismodule(value)]
    return f"{name}[{','.join(variant)}]" if variant else name


def _functions_in(configs: list[Any]) -> frozenset[str]:
    """The identities of the hooks of these `triton.Config`s, and of the functions among their values."""
    functions = {}
    for config in configs:
        for value in (config.pre_hook, *config.kwargs.values()):
            if callable(value):
                functions[id(value)] = value  # Many configs may share one function, which is then hashed only once.
    return frozenset(identity_of(function).whole for function in functions.values())
