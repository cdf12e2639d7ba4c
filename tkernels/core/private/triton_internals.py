"""The private Triton APIs that ops use. Each is looked up when it is needed, so no release of Triton breaks an import.

tests/core/private/test_triton_internals.py fails when one changes. Import this module only where Triton is installed.
"""

import ast
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeAlias

import triton
import triton.language as tl

from tkernels.core.private.torch_internals import break_graph, hidden_from_dynamo

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of the block."""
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
    """A function from a launch's arguments to all that Triton specialises on, for the current device."""
    binder = kernel.device_caches[triton.runtime.driver.active.get_current_device()][4]
    return lambda args: tuple(binder(*args)[1])


def launcher_of(compiled: Any) -> Callable[..., None]:
    """A function that launches a compiled kernel, as `compiled[grid](*args, stream=stream)` does.

    It is faster, because it builds the launch's metadata only while a profiler has hooks that read it.
    """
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


# A replacement for `Autotuner.run`. It takes the autotuner, and the `args` and `kwargs` of the call.
Run: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Two layers can replace `Autotuner.run`. The tables' layer is asked first, and then that of a stand-in GPU.
STAND_IN, TABLES = range(2)


class _Hook:
    """The function that tkernels puts in place of `Autotuner.run`.

    `covered` is what was there before: Triton's own method, or a library's wrapper of it. A library may also wrap the
    hook. The hook then cannot be taken out again, so it stays, and passes every call on.
    """

    def __init__(self, covered: Callable[..., Any]) -> None:
        self.covered = covered
        self.layers: list[Run | None] = [None, None]
        layers = self.layers

        @hidden_from_dynamo
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            break_graph("tkernels chooses a config")
            if (tables := layers[TABLES]) is not None and len(tuner.configs) > 1:
                return tables(tuner, args, kwargs)
            return self.run_without_tables(tuner, args, kwargs)

        self.run = run

    def run_without_tables(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stand_in = self.layers[STAND_IN]
        return stand_in(tuner, args, kwargs) if stand_in else self.covered(tuner, *args, **kwargs)


# The hook that was put in last.
_hook = _Hook(triton.runtime.Autotuner.run)


def put_autotuner_run(layer: int, run: Run | None) -> Run | None:
    """Set or clear one layer over `Autotuner.run`, and return what it held. Layers may come and go in any order."""
    global _hook
    autotuner = triton.runtime.Autotuner
    if run is not None and not any(_hook.layers):
        _hook = _Hook(autotuner.run)
        autotuner.run = _hook.run
    previous, _hook.layers[layer] = _hook.layers[layer], run
    if not any(_hook.layers) and autotuner.run is _hook.run:
        autotuner.run = _hook.covered
    return previous


@contextmanager
def autotuner_run(layer: int, run: Run | None) -> Iterator[None]:
    previous = put_autotuner_run(layer, run)
    try:
        yield
    finally:
        put_autotuner_run(layer, previous)


def run_without_tables(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _hook.run_without_tables(tuner, args, kwargs)


def covered_wrapper() -> Callable[..., Any] | None:
    """The wrapper that a library had put on `Autotuner.run` before our hook, if there is one."""
    is_tritons_own = getattr(_hook.covered, "__globals__", None) is vars(triton.runtime.autotuner)
    return None if is_tritons_own else _hook.covered


def jit_source(candidate: object) -> str | None:
    """The source that Triton compiles for a function under `triton.jit` or `triton.constexpr_function`."""
    return str(candidate.src) if isinstance(candidate, triton.runtime.jit.JITCallable) else None


def referenced_values(tree: ast.AST, scope: dict[str, Any]) -> list[Any]:
    """The values that a function's code refers to, in order, as found by the visitor behind Triton's `cache_key`.

    The key itself will not do, as it also covers comments and line numbers. `scope` holds no local variable's name.
    """
    found: list[Any] = []

    class Finder(triton.runtime.jit.DependenciesFinder):  # type: ignore[misc]
        local_names: Collection[str] = ()

        def record_reference(self, value: Any, *_: object) -> None:
            found.append(value)

        def visit_Attribute(self, node: ast.Attribute) -> Any:
            with suppress(Exception):  # Plain Python may name an attribute that is not set yet.
                return super().visit_Attribute(node)

        # These track local variables, and refuse some plain Python.
        visit_FunctionDef = visit_Assign = visit_AnnAssign = visit_For = ast.NodeVisitor.generic_visit

    Finder("", scope, {}, "").visit(tree)
    return found


def aggregate_members(candidate: object) -> list[Any] | None:
    """What Triton hashes of a class under `@aggregate`, or None for any other object."""
    is_aggregate = isinstance(candidate, type) and getattr(candidate, "__triton_aggregate__", False)
    return list(getattr(candidate, "hash_attrs", ())) if is_aggregate else None


def is_compile_error(error: BaseException) -> bool:
    """Whether a launch failed before it began, because its config cannot be compiled or loaded."""
    from triton.runtime.errors import OutOfResources, PTXASError

    is_from_a_pass = isinstance(error, RuntimeError) and "PassManager::run failed" in str(error)
    return is_from_a_pass or isinstance(error, (triton.CompilationError, OutOfResources, PTXASError))


def ir_file(compiled: object) -> str | None:
    """The path of a compiled kernel's Triton IR. An interpreted launch has none."""
    files = compiled.metadata_group.values() if isinstance(compiled, triton.compiler.CompiledKernel) else ()
    return next((str(path) for path in files if str(path).endswith(".ttir")), None)


@contextmanager
def parsed_ir(path: str) -> Iterator[tuple[Any, str, list[str]]]:
    """The module in an IR file, the name of its kernel, and the type of each of the kernel's parameters."""
    from triton._C.libtriton import ir

    context = ir.context()  # It owns the module, and must outlive it.
    ir.load_dialects(context)
    module = ir.parse_mlir_module(path, context)
    name = module.get_entry_func_name()
    yield module, name, module.get_function_signature(module.get_function(name))


def pointer_parameters(compiled: Any) -> list[str]:
    """The names of a compiled kernel's pointers and descriptors, in order. A tuple's items are named as `x[0]`."""

    def flattened(name: str, kind: Any) -> Iterator[str]:
        if isinstance(kind, tuple):
            for at, item in enumerate(kind):
                yield from flattened(f"{name}[{at}]", item)
        elif kind.startswith(("*", "tensordesc")):
            yield name

    return [each for name, kind in compiled.src.signature.items() for each in flattened(name, kind)]
