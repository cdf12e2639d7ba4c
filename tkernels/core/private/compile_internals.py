"""The private Triton APIs through which launches are recorded and counted, and compiles are watched or put off.

tests/triton/ahead fails when one changes. Import this module only where Triton is installed.
"""

import copy
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, KernelInterface

from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.core.private.triton_internals import python_function, replaced

# The errors for which Triton's autotuner drops a config. A config that raises none of them is *viable*.
NOT_VIABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
# Triton cuts a kernel's name to this length in the names of its files.
_LONGEST_NAME = 150
# The keywords of `run` that are neither arguments nor options of the kernel.
_OF_THE_LAUNCH = ("grid", "warmup")


# Kernels and their decorators


def is_kernel(candidate: object) -> bool:
    """Whether an object can be launched. It touches no attribute, so it is safe on any object."""
    return issubclass(type(candidate), KernelInterface)


def layers_of(kernel: Any) -> Iterator[Any]:
    """Yield a kernel, and then what each of its decorators wraps. The last is what `triton.jit` made."""
    while is_kernel(kernel):
        yield kernel
        kernel = getattr(kernel, "fn", None)


def jit_function_of(kernel: Any) -> Any:
    """The innermost layer of a kernel, or None if a library's own decorator hides it."""
    return next((layer for layer in layers_of(kernel) if python_function(layer) is not None), None)


def _has_only_tritons_decorators(kernel: Any) -> bool:
    *decorators, innermost = layers_of(kernel)
    are_tritons = all(isinstance(decorator, (Autotuner, Heuristics)) for decorator in decorators)
    return are_tritons and python_function(innermost) is not None


def constexpr_names(kernel: Any) -> set[str]:
    annotations = jit_function_of(kernel).fn.__annotations__
    return {name for name, annotation in annotations.items() if "constexpr" in str(annotation)}


def unspecialised_names(kernel: Any) -> set[str]:
    """The parameters that are in `do_not_specialize`."""
    return {parameter.name for parameter in jit_function_of(kernel).params if parameter.do_not_specialize}


def derived_constexprs(kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The constexprs that a kernel's heuristics give for these arguments, apart from those that need a config."""
    named = dict(arguments)
    derived = {}
    for layer in layers_of(kernel):
        for name, heuristic in layer.values.items() if isinstance(layer, Heuristics) else ():
            with suppress(Exception):
                derived[name] = named[name] = heuristic(dict(named))
    return {name: derived[name] for name in sorted(derived.keys() & constexpr_names(kernel))}


@contextmanager
def heuristics_fixed(kernel: Any, constexprs: dict[str, Any]) -> Iterator[None]:
    """Make the heuristics for these names give these values."""
    with ExitStack() as stack:
        for layer in layers_of(kernel):
            if isinstance(layer, Heuristics):
                fixed = {name: partial(_fixed, constexprs[name]) for name in layer.values if name in constexprs}
                stack.enter_context(replaced(layer, "values", {**layer.values, **fixed}))
        yield


def _fixed(value: Any, arguments: object) -> Any:
    return value


# Observing launches


class _Launching(threading.local):
    # Whether the launch that this thread is making has been taken note of, at one of its decorators.
    is_noted = False


class SeenLaunch(NamedTuple):
    """A launch as it reaches one layer of a kernel."""

    kernel: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def is_autotuned(self) -> bool:
        return any(isinstance(layer, Autotuner) and len(layer.configs) > 1 for layer in layers_of(self.kernel))


@contextmanager
def launches_noted(note: Callable[[Sequence[SeenLaunch]], bool]) -> Iterator[None]:
    """Call `note` before each launch, with that launch as it reaches each known layer of the kernel, outermost first.

    For `kernel[grid](...)` it is first given only the outermost. If it returns False, it is called again with them all.
    """
    real_getitem, real_run = KernelInterface.__getitem__, JITFunction.run
    launching = _Launching()

    def getitem(kernel: Any, grid: Any) -> Any:
        launch = real_getitem(kernel, grid)

        @hidden_from_dynamo
        def noted_launch(*args: Any, **kwargs: Any) -> Any:
            was_noted = launching.is_noted
            launching.is_noted = was_noted or note([SeenLaunch(kernel, args, kwargs)])
            try:
                return launch(*args, **kwargs)
            finally:
                launching.is_noted = was_noted

        return noted_launch if _has_only_tritons_decorators(kernel) else launch

    @hidden_from_dynamo
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not launching.is_noted:
            note([*reversed(list(_launches_around(kernel))), SeenLaunch(kernel, args, kwargs)])
        return real_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with replaced(KernelInterface, "__getitem__", getitem), replaced(JITFunction, "run", run):
        yield


def _launches_around(jit_function: Any) -> Iterator[SeenLaunch]:
    """Yield the calls of `run` on a kernel's decorators that this thread is inside, innermost first.

    A library's own wrapper calls `run` directly. That method cannot be hooked, since subclasses replace it.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name != "run":
            continue
        call = inspect.getargvalues(frame)
        if len(call.args) != 1 or not call.varargs or not call.keywords:
            continue
        layer = call.locals.get(call.args[0])
        if isinstance(layer, (Autotuner, Heuristics)) and jit_function_of(layer) is jit_function:
            kwargs = {name: value for name, value in call.locals[call.keywords].items() if name not in _OF_THE_LAUNCH}
            if _has_only_tritons_decorators(layer):
                yield SeenLaunch(layer, call.locals[call.varargs], kwargs)


class _CountingLauncher:
    """Takes the place of a compiled kernel's launcher."""

    def __init__(self, launcher: Callable[..., Any], count: Callable[[], None]) -> None:
        self._launcher = launcher
        self._count = count

    def __call__(self, *args: Any) -> Any:
        self._count()
        return self._launcher(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_launcher"), name)


@contextmanager
def launches_counted(counter_for: Callable[[Any], Callable[[], None]]) -> Iterator[None]:
    """Whenever a compiled kernel is loaded, ask `counter_for(jit_function)` what to call at each of its launches."""
    real_load = CompiledKernel._init_handles

    def load(compiled: Any) -> None:
        if compiled.module is None:
            real_load(compiled)
            if isinstance(compiled.src, ASTSource):
                compiled._run = _CountingLauncher(compiled._run, counter_for(compiled.src.fn))

    with replaced(CompiledKernel, "_init_handles", load):
        yield


@contextmanager
def tritons_trials_inside(block_for: Callable[[Any], AbstractContextManager[object]]) -> Iterator[None]:
    """Make Triton's own autotuner time each config inside `block_for(tuner)`."""
    real_bench = Autotuner._bench

    def bench(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with block_for(tuner):
            return real_bench(tuner, *args, **kwargs)

    with replaced(Autotuner, "_bench", bench):
        yield


# Watching the compiler


class Compile(NamedTuple):
    """One call of Triton's compiler that has ended, with or without an error."""

    source: Any  # Triton's `ASTSource`: the function under `triton.jit`, and what it is specialised on.
    compiled: Any  # None after an error, and for a fork's compile.
    was_cached: bool  # Also True if it ended before its slow part: the source was rejected, or the compile refused.
    seconds: float


class CompileRefused(RuntimeError):
    """The program has asked for an error in place of a compile. That says nothing about the config."""


class _Compiling(threading.local):
    has_missed_the_cache = False


_compiling = _Compiling()
# What `misses_watched` and `compiles_watched` have been given, for as long as their blocks last.
miss_watchers: list[Callable[[Any, Any], None]] = []
compile_watchers: list[Callable[[Compile], None]] = []


@contextmanager
def _among(watchers: list[Any], watcher: object) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


@contextmanager
def misses_watched(on_miss: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `on_miss(source, options)` for a kernel that the cache lacks, before the slow part of its compile.

    It may raise to prevent that. Source code that Triton rejects does not get this far.
    """
    from triton.experimental.gluon._runtime import GluonASTSource

    def watched(real_make_ir: Callable[..., Any]) -> Callable[..., Any]:
        def make_ir(source: Any, target: Any, options: Any, *args: Any) -> Any:
            module = real_make_ir(source, target, options, *args)
            if on_miss in miss_watchers:
                on_miss(source, options)
            _compiling.has_missed_the_cache = True
            return module

        return make_ir

    with (
        _among(miss_watchers, on_miss),
        replaced(ASTSource, "make_ir", watched(ASTSource.make_ir)),
        replaced(GluonASTSource, "make_ir", watched(GluonASTSource.make_ir)),
    ):
        yield


@contextmanager
def compiles_watched(after: Callable[[Compile], None], on_miss: Callable[[Any, Any], None]) -> Iterator[None]:
    """Like `misses_watched`, but also call `after` when a compile ends. Enter it before any kernel is launched."""
    real_compile = triton.compiler.compile

    def compile(src: Any, *args: Any, **kwargs: Any) -> Any:
        _compiling.has_missed_the_cache = False
        start = time.perf_counter()
        compiled = None
        try:
            compiled = real_compile(src, *args, **kwargs)
            return compiled
        finally:
            if isinstance(src, ASTSource):
                after(Compile(src, compiled, not _compiling.has_missed_the_cache, time.perf_counter() - start))

    with (
        misses_watched(on_miss),
        _among(compile_watchers, after),
        replaced(triton, "compile", compile),
        replaced(triton.compiler, "compile", compile),
    ):
        yield


class Parameter(NamedTuple):
    """What one scalar or pointer of a kernel is specialised on."""

    name: str  # An item of a tuple is named as `sizes[0]`.
    kind: str  # Such as `i32`, `*fp16` or `constexpr`. An integer that is 1 becomes a constexpr.
    value: object  # That of a constexpr.
    attributes: list[str]  # Such as `tt.divisibility`.


def parameters_of(source: Any) -> Iterator[Parameter]:
    def flattened(name: str, path: tuple[int, ...], kind: Any) -> Iterator[Parameter]:
        if isinstance(kind, tuple):
            for at, item in enumerate(kind):
                yield from flattened(f"{name}[{at}]", (*path, at), item)
        else:
            attributes = [attribute for attribute, _ in source.attrs.get(path, ())]
            yield Parameter(name, kind, source.constants.get(path), attributes)

    for position, name in enumerate(source.fn.arg_names):
        yield from flattened(name, (position,), source.signature.get(name, "constexpr"))


# Putting compiles off


@contextmanager
def compiles_put_off(note: Callable[[Any, str, Callable[[], Any]], None]) -> Iterator[None]:
    """In the block, a launch that needs a compile does nothing but call `note(jit_function, variant, compile)`.

    `variant` is the same for launches that share their compiled code. `compile()` returns that code.
    """
    real_compile = JITFunction._do_compile

    def put_off(kernel: Any, variant: str, *specialisation: Any) -> None:
        note(kernel, variant, partial(real_compile, kernel, variant, *specialisation))

    with replaced(JITFunction, "_do_compile", put_off):
        yield


def _with_subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


@contextmanager
def configs_tried_in_turn(configs_for: Callable[[Any, tuple[Any, ...], dict[str, Any]], list[Any]]) -> Iterator[None]:
    """Make each autotuner launch all of `configs_for(tuner, args, kwargs)`, and time none.

    Each launch goes through the autotuner's own `run`, which a library may have replaced, as if it had just that
    config. So a library that stores its timings has none to store.
    """

    def in_turn(real_run: Callable[..., Any]) -> Callable[..., Any]:
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if len(tuner.configs) < 2:
                return real_run(tuner, *args, **kwargs)
            for config in configs_for(tuner, args, kwargs):
                twin = copy.copy(tuner)
                twin.configs = [config]
                real_run(twin, *args, **kwargs)
            return None

        return run

    with ExitStack() as stack:
        for kind in set(_with_subclasses(Autotuner)):
            if "run" in vars(kind):
                stack.enter_context(replaced(kind, "run", in_turn(vars(kind)["run"])))
        yield


# Triton's cache


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir)


def store_beside(compiled: Any, suffix: str, text: str) -> None:
    """Put a file of ours among those of a compiled kernel in the cache, unless it is there. Triton ignores it."""
    folder = get_cache_manager(compiled.hash)
    name = compiled.src.name[:_LONGEST_NAME] + suffix
    if not folder.get_file(name):
        folder.put(text, name, binary=False)


def stored_beside(source: Any, suffix: str) -> list[Path]:
    """The files that `store_beside` has written for all the kernels that have this one's name."""
    return sorted(cache_folder().glob(f"*/{source.name[:_LONGEST_NAME]}{suffix}"))


def store_under(key: str, name: str, text: str) -> None:
    """Put a file of ours into a folder of its own in the cache. `key` is hexadecimal."""
    get_cache_manager(key).put(text, name, binary=False)


def stored_under(key: str, name: str) -> str | None:
    path = get_cache_manager(key).get_file(name)
    return Path(path).read_text(encoding="utf-8") if path else None
