"""Another library's kernel in the terms of the tables: a name, an identity and configs of plain values."""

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

# A config in a form that can be hashed.
Items: TypeAlias = tuple[tuple[str, Any], ...]


def plain(value: Any) -> Any:
    """As JSON can hold it, and the same in every process: no address."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (tuple, list)):
        return str(tuple(map(plain, value)))
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text


def items_of(config: Config) -> Items:
    return tuple(sorted((name, plain(value)) for name, value in config.items()))


def _name_of(function: Callable[..., Any]) -> str:
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # A script has one name in itself and another in what it spawns.
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    # The kernels that one factory makes differ in what they enclose.
    enclosed = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    variant = ",".join(f"{name}={plain(value)}" for name, value in enclosed.items() if not inspect.ismodule(value))
    return f"{module}.{function.__name__}" + (f"[{variant}]" if variant else "")


class Autotuned:
    """What stays the same between the calls of one `triton.autotune` kernel. `tuner` is Triton's object for it."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = weakref.ref(tuner)  # A program may make a tuner for each call, whose hooks hold tensors.
        self.name = _name_of(tuner.base_fn)
        annotations = tuner.base_fn.__annotations__
        self.constexprs = [name for name in tuner.arg_names if "constexpr" in str(annotations.get(name))]
        # The arguments for each value of which a config is chosen anew.
        self.exact_names = [name for name in tuner.arg_names if name in tuner.keys or name in self.constexprs]

    @property
    def tuner(self) -> Any:
        return self._tuner()

    @cached_property
    def kernel_hash(self) -> str:
        """The list of configs is no part of it, so that editing the list loses no trial."""
        tuner = self.tuner
        of_configs = (value for config in tuner.configs for value in (config.pre_hook, *config.kwargs.values()))
        functions = {id(value): value for value in of_configs if callable(value)}
        config_functions = frozenset(identity_of(each).whole for each in functions.values())
        names = tuple(tuner.keys), tuple(tuner.reset_to_zero), tuple(tuner.restore_value)
        # The Python function is there for a wrapper between the tuner and the kernel that Triton does not know.
        function = None if autotuner_internals.is_tritons_own(tuner) else tuner.base_fn
        return identity_of(tuner.fn, function, names, autotuner_internals.own_hooks(tuner), config_functions).whole

    @cached_property
    def released_hash(self) -> str:
        return released_hash(self.tuner.base_fn)


@dataclass(frozen=True)
class Kernel:
    """A `Tunable`. Its configs may differ between calls, as pruning can make some of its own."""

    name: str
    kernel_hash: str
    listed: tuple[Items, ...] = field(repr=False)

    @cached_property
    def space(self) -> Space:
        return listed_space(map(dict, self.listed))
