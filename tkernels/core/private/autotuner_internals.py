"""The private parts of Triton's `Autotuner`, the object behind `@triton.autotune`. Here it is always named `tuner`.

tests/triton fails when one changes. Import this module only where Triton is installed.
"""

import copy
from collections.abc import Callable
from typing import Any

import triton

from tkernels.core.private.triton_internals import Run, covered_wrapper, python_function


def run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Launch with `config`, as `Autotuner.run` does once it has chosen one."""
    tuner.best_config, options = config, config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **options})
    return tuner.fn.run(*args, **kwargs, **options)


def runner_of(config: Any, tuner: Any) -> Run:
    """A function that launches with `config`, through any wrapper that a library has put on `Autotuner.run`."""
    if (wrapper := covered_wrapper()) is None:
        return lambda tuner, args, kwargs: run_config(tuner, config, args, kwargs)
    twin = copy.copy(tuner)
    twin.configs = [config]  # With no choice to make, Triton only launches.

    def run(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner.best_config = config
        return wrapper(twin, *args, **kwargs)

    return run


def compile_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiled kernel that a launch would run. The `pre_hook` must have run, as it may set a descriptor."""
    return tuner.fn.run(*args, **(kwargs | {"warmup": True}), **config.all_kwargs())


def pruned_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The `triton.Config`s that an autotuned kernel's own pruning leaves for a call."""
    tuner = copy.copy(tuner)  # Pruning reads the arguments from the tuner, which other threads may be using.
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs))


def is_tritons_own(tuner: Any) -> bool:
    """Whether nothing but heuristics lies between a tuner and its `triton.jit` function."""
    inner = tuner.fn
    while isinstance(inner, triton.runtime.Heuristics):
        inner = inner.fn
    return python_function(inner) is not None


def heuristics_of(tuner: Any) -> list[tuple[str, Callable[..., Any]]]:
    """Each name and function of the `triton.heuristics` under a tuner, in the order in which they run."""
    found, inner = [], tuner.fn
    while isinstance(inner, triton.runtime.Heuristics):
        found += inner.values.items()
        inner = inner.fn
    return found


def key_of(tuner: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Triton's own key for a call. It times the configs once for each."""
    arguments = {name: value for name, value in arguments.items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in arguments.values() if hasattr(value, "dtype"))
    return (*(arguments[name] for name in tuner.keys if name in arguments), *dtypes)


def has_cached_choice(tuner: Any, arguments: dict[str, Any]) -> bool:
    """Whether Triton's own autotuner has already chosen a config for these arguments."""
    return key_of(tuner, arguments) in tuner.cache


def own_benchmarker(tuner: Any) -> Callable[..., Any] | None:
    """The `do_bench` that a kernel's author chose, if any."""
    assigned = vars(tuner).get("do_bench")  # Triton also caches its default here.
    is_default = getattr(assigned, "__module__", None) == "triton.testing"
    chosen: Callable[..., Any] | None = tuner._do_bench if assigned is None or is_default else assigned
    return chosen


def own_hooks(tuner: Any) -> tuple[Callable[..., Any] | None, Callable[..., Any] | None]:
    """The `pre_hook` and `post_hook` that a kernel's author gave to `triton.autotune`, to go around each trial."""
    before, after = tuner.user_defined_pre_hook, tuner.user_defined_post_hook
    return tuner.pre_hook if before else None, tuner.post_hook if after else None
