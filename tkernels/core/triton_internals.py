"""The private Triton APIs that ops use. Each is looked up when it is needed, so no release of Triton breaks an import.

tests/core/test_triton_internals.py fails when one changes. Import this module only where Triton is installed.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
import triton.language as tl

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def interprets() -> bool:
    """Whether Triton was imported under TRITON_INTERPRET=1."""
    return not isinstance(tl.zeros, triton.JITFunction)


def python_function(candidate: object) -> Callable[..., Any] | None:
    """The function under `@triton.jit`, or None for any other object."""
    function = getattr(candidate, "fn", None) if isinstance(candidate, triton.KernelInterface) else None
    return function if inspect.isfunction(function) else None


@contextmanager
def interpreter_asserts() -> Iterator[None]:
    """Make the interpreter evaluate `tl.device_assert`, which it skips by default."""
    from triton.runtime.interpreter import interpreter_builder as builder

    with replaced(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)):
        yield


@contextmanager
def interpreter_masks() -> Iterator[None]:
    """Make the interpreter broadcast a comparison of scalars to bools. Triton 3.9 takes no integers for a mask."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def splat(block_type: Any, scalar: Any) -> Any:
        is_bool = scalar.data.dtype == bool
        return stock_splat(block_type, dataclasses.replace(scalar, dtype=tl.int1) if is_bool else scalar)

    stock_splat = builder.create_splat
    with replaced(builder, "create_splat", splat):
        yield


def specialiser(kernel: Any) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a launch's arguments to all that Triton specialises on, on the current device."""
    binder = kernel.device_caches[triton.runtime.driver.active.get_current_device()][4]
    return lambda args: tuple(binder(*args)[1])


def launcher_of(compiled: Any) -> Callable[..., None]:
    """`compiled[(programs, 1, 1)](*args, stream=stream)`, less the metadata that only a profiler's hooks read."""
    run, function, metadata, runtime = compiled.run, compiled.function, compiled.packed_metadata, triton.knobs.runtime

    def launch(programs: int, stream: int, args: Sequence[Any], rows: int = 1, layers: int = 1) -> None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[(programs, rows, layers)](*args, stream=stream)
        else:
            run(programs, rows, layers, stream, function, metadata, None, None, None, *args)

    return launch


def bound_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch's arguments by parameter name, without options such as `num_warps`."""
    bound = _signature(kernel.fn).bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
    bound.apply_defaults()
    return dict(bound.arguments)


_signature = cache(inspect.signature)


# What may be `Autotuner.run`, of which the last that is set is: Triton's own, a stand-in's, and the tables'.
_OWN, STAND_IN, TABLES = range(3)
_autotuner_runs: list[Any] = [None] * 3


def put_autotuner_run(layer: int, run: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Set or clear one layer over `Autotuner.run`, and return what it held. Layers may come and go in any order."""
    runs, autotuner = _autotuner_runs, triton.runtime.Autotuner
    if not any(runs[STAND_IN:]):
        runs[_OWN] = autotuner.run
    previous: Callable[..., Any] | None = runs[layer]
    runs[layer] = run
    autotuner.run = runs[TABLES] or runs[STAND_IN] or runs[_OWN]
    return previous


@contextmanager
def autotuner_run(layer: int, run: Callable[..., Any] | None) -> Iterator[None]:
    previous = put_autotuner_run(layer, run)
    try:
        yield
    finally:
        put_autotuner_run(layer, previous)


def run_without_tables(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (_autotuner_runs[STAND_IN] or _autotuner_runs[_OWN])(tuner, *args, **kwargs)


def pruned_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The `triton.Config`s that an autotuned kernel's own pruning leaves for a call."""
    tuner = copy.copy(tuner)  # Pruning reads the arguments from the tuner, which other threads may be using.
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs))


def run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `Autotuner.run` does once it has chosen."""
    tuner.best_config, options = config, config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **options})
    return tuner.fn.run(*args, **kwargs, **options)


def has_cached_choice(tuner: Any, arguments: dict[str, Any]) -> bool:
    """Whether Triton's own autotuner would launch at once."""
    arguments = {name: value for name, value in arguments.items() if name in tuner.arg_names}
    dtypes = (str(value.dtype) for value in arguments.values() if hasattr(value, "dtype"))
    return (*(arguments[name] for name in tuner.keys if name in arguments), *dtypes) in tuner.cache


def own_benchmarker(tuner: Any) -> Callable[..., Any] | None:
    """The `do_bench` that a kernel's author chose, if any."""
    assigned = vars(tuner).get("do_bench")  # Triton also caches its default here.
    is_default = getattr(assigned, "__module__", None) == "triton.testing"
    chosen: Callable[..., Any] | None = tuner._do_bench if assigned is None or is_default else assigned
    return chosen


def own_hooks(tuner: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `pre_hook` and `post_hook` that a kernel's author gave to `triton.autotune`, to go around each trial."""

    def nothing(arguments: object, **_: object) -> None:
        pass

    before, after = tuner.user_defined_pre_hook, tuner.user_defined_post_hook
    return tuner.pre_hook if before else nothing, tuner.post_hook if after else nothing


def is_compile_error(error: BaseException) -> bool:
    """Whether a launch failed before it began, because its config cannot be compiled or loaded."""
    from triton.runtime.errors import OutOfResources, PTXASError

    is_from_a_pass = isinstance(error, RuntimeError) and "PassManager::run failed" in str(error)
    return is_from_a_pass or isinstance(error, (triton.CompilationError, OutOfResources, PTXASError))


def typed_ir(launched: object) -> str:
    """The Triton IR of what a launch returned. An interpreted launch has none."""
    return str(launched.asm.get("ttir", "")) if isinstance(launched, triton.compiler.CompiledKernel) else ""
