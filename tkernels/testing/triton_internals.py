"""The private Triton APIs that only the test tools use.

tests/core/private/test_triton_internals.py fails when one changes. Import this module only where Triton is installed.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import triton
import triton.compiler.code_generator  # If first imported while the language is patched, it drops `tl.static_assert`.
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.compiler import CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from tkernels.core.private.autotuner_internals import pruned_configs, run_config
from tkernels.core.private.triton_internals import STAND_IN, autotuner_run, interpreter_asserts, replaced

_KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)

# The object through which the interpreter performs every operation, and the values that it works on.
builder = interpreter.interpreter_builder
Handle = interpreter.TensorHandle


class _NotCompiled:
    """What `kernel.warmup` gives where launches are interpreted."""

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"cannot be checked here: the simulator compiles nothing, so a kernel has no {name}")

    def __getitem__(self, grid: object) -> Any:
        return self.launcher


@contextmanager
def launches_sent_to(launch: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Turn every `kernel[grid](*args, **kwargs)` into `launch(kernel, grid, args, kwargs)`."""

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return _NotCompiled() if warmup else launch(kernel, grid, args, kwargs)

    with replaced(JITFunction, "run", run), replaced(interpreter.InterpretedFunction, "run", run):
        yield


_real_run = JITFunction.run


@contextmanager
def launches_restored() -> Iterator[None]:
    """Undo an enclosing `launches_sent_to`."""
    with replaced(JITFunction, "run", _real_run):
        yield


# The errors for which Triton's autotuner drops a config.
NOT_VIABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


def first_viable(kernel: str, configs: Sequence[Any], run: Callable[[Any], Any]) -> Any:
    for config in configs[:-1]:
        with suppress(*NOT_VIABLE):
            return run(config)
    return run(configs[-1])


@contextmanager
def autotuning_skipped(choose: Callable[..., Any] = first_viable) -> Iterator[None]:
    """Let `choose` run each `@triton.autotune` kernel with one of its configs. Nothing is timed, and nothing kept."""

    def run(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        configs = pruned_configs(tuner, args, kwargs) if len(tuner.configs) > 1 else list(tuner.configs)
        return choose(tuner.base_fn.__name__, configs, lambda config: run_config(tuner, config, args, kwargs))

    with autotuner_run(STAND_IN, run):
        yield


@contextmanager
def launches_reported(report: Callable[[str], None]) -> Iterator[None]:
    """Report the name of each compiled kernel as it is launched, but not through a launch hook, which has its own path.

    A launcher that was made before the block does not report, and one that was made inside it goes on reporting.
    """
    launcher_property = CompiledKernel.run

    def reporting_launcher(compiled: Any) -> Callable[..., Any]:
        run, name = launcher_property.fget(compiled), compiled.name

        def launch(*args: Any) -> Any:
            report(name)
            return run(*args)

        return launch

    with replaced(CompiledKernel, "run", property(reporting_launcher)):
        yield


def loaded_kernel(source: Any, device: object) -> Any:
    """The compiled kernel for which a driver is being asked to make a launcher."""
    compiled_kernels = source.fn.device_caches[device][0].values()
    return next(compiled for compiled in compiled_kernels if compiled.src is source)


def forget_handles(compiled: Any) -> None:
    """Make a compiled kernel load again at its next launch. Triton gives its handle to any driver when it is freed."""
    compiled.module = compiled.function = compiled._run = None


def split_launcher_arguments(given: tuple[Any, ...]) -> tuple[tuple[int, ...], int, tuple[Any, ...]]:
    """The grid, the stream and the kernel's own arguments. Between them lie handles, metadata and hooks."""
    return given[:3], given[3], given[9:]


def typed_arguments(compiled: Any, args: Sequence[Any]) -> list[tuple[str, Any]]:
    """The arguments that reach the compiled code, with tuples flattened, each with a type such as `i32` or `*fp16`."""

    def flattened(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
        for kind, value in zip(types, values, strict=True):
            if isinstance(kind, tuple):
                yield from flattened(kind, value)
            elif kind != "constexpr":
                yield kind, value

    return list(flattened(compiled.src.signature.values(), args))


def special_launch_needs(compiled: Any) -> str | None:
    """What a compiled kernel needs of its launcher beyond a grid, shared memory and plain arguments, if anything."""
    if "tensordesc" in str(compiled.src.signature.values()) or compiled.metadata.global_scratch_size:
        return "tensor descriptors"
    return "clusters (num_ctas > 1)" if compiled.metadata.num_ctas > 1 else None


def cached_file(key: str, name: str, make: Callable[[], bytes]) -> str:
    """The path of a file in Triton's cache, which is made if it is absent. `key` is hexadecimal."""
    folder = get_cache_manager(key)
    return str(folder.get_file(name) or folder.put(make(), name, binary=True))


def _sees_both_language_modules() -> None:
    """The interpreter patches the modules that it finds among a function's globals."""


_core = tl.core


numpy_dtype = interpreter._get_np_dtype
# Accesses that nothing checks, on arrays of addresses.
raw_load, raw_store = interpreter._interpreter.load, interpreter._interpreter.store
# Triton 3.6 makes a tensor of every number that a function returns; later ones, only if the number may vary.
RETURNS_CONSTANTS = hasattr(CodeGenerator, "decide_return_type")


class StaticAssertError(CompileTimeAssertionFailure, AssertionError):  # type: ignore[misc]
    """The compiler's error for a `tl.static_assert`, from the simulator."""


def combiner_name(function: Any) -> str:
    """The name of the function with which one of Triton's own reductions or scans combines values, or else ""."""
    return str(function.fn.__name__) if function.fn.__module__ == tl.standard.__name__ else ""


def as_tensor(value: Any) -> Any:
    """A number, or each in a tuple, as the tensor that assigning it gives. Anything else is returned as it is."""
    if isinstance(value, tl.tensor):
        return value
    if isinstance(value, (tuple, list, tl.tuple)):
        items = [as_tensor(item) for item in value]
        return type(value)(*items) if hasattr(type(value), "_fields") else tuple(items)
    return interpreter.interpreter_semantic.to_tensor(value, False)


def scalar(number: float, dtype: Any) -> Any:
    return interpreter.interpreter_semantic.scalar_constant(number, dtype)


def _as_value(argument: Any, annotation: object = None) -> Any:
    """A launch's argument, typed as the compiler types it."""
    if isinstance(argument, tuple):
        items = map(_as_value, argument)
        return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
    if not isinstance(argument, (int, float)):
        return interpreter._implicit_cvt(argument)
    if isinstance(annotation, tl.dtype):
        return scalar(argument, annotation)
    is_wide = isinstance(argument, int) and 2**31 <= argument < 2**32
    return scalar(
        argument, tl.float32 if isinstance(argument, float) else tl.int64 if is_wide else as_tensor(argument).dtype
    )


def interpreted_form(value: Any) -> Any:
    """What a kernel must call in place of a function of the language that it imported by name."""
    module = sys.modules.get(value.__module__) if inspect.isfunction(value) else None
    if module is None or not module.__name__.startswith("triton.language"):
        return value
    return getattr(module, value.__name__, value)


@contextmanager
def interpreted(
    kernel: Any, arguments: dict[str, Any], as_python: Callable[[Any], Callable[..., Any]]
) -> Iterator[Callable[[], None]]:
    """Yield a function that runs one program of `kernel`, with or without TRITON_INTERPRET.

    The stock interpreter leaves the language patched after a nested call, which breaks the compiler. Here it is
    patched once and restored, so one process can do both. `as_python` rewrites each function that is called.
    """
    rewritten = cache(as_python)

    def call(device_function: Any, *args: Any, **kwargs: Any) -> Any:
        return rewritten(device_function.fn)(*args, **kwargs)

    def as_method(device_function: Any, owner: Any, owner_type: type | None = None) -> Any:
        return partial(device_function, owner) if isinstance(owner, tl.core.base_value) else device_function

    constexprs = interpreter.GridExecutor(kernel.fn, kernel.arg_names, None).constexprs
    annotations = inspect.get_annotations(kernel.fn)
    with ExitStack() as stack:
        patches = interpreter._patch_lang(_sees_both_language_modules)
        stack.callback(patches.restore)
        # Triton 3.6 converts an array of one element with `int`, which numpy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        for name, function in vars(cuda_libdevice).copy().items():
            if tl.core.is_builtin(function):
                for module in (libdevice, cuda_libdevice):
                    patches.set_attr(module, name, partial(function, _semantic=interpreter.interpreter_semantic))
        for name, function in vars(tl.math).items():  # `x.exp()` and its like are not marked as built in.
            if inspect.isfunction(function) and inspect.isfunction(getattr(tl.tensor, name, None)):
                patches.set_attr(tl.tensor, name, function)
        stack.enter_context(interpreter_asserts())
        for kernel_type in _KERNEL_TYPES:
            stack.enter_context(replaced(kernel_type, "__call__", call))
            stack.enter_context(replaced(kernel_type, "__get__", as_method))
        values = {
            name: value if name in constexprs else _as_value(value, annotations.get(name))
            for name, value in arguments.items()
        }
        yield lambda: rewritten(kernel.fn)(**values)


def target(backend: str, arch: int | str, warp_size: int) -> Any:
    return GPUTarget(backend, arch, warp_size)


@contextmanager
def active_driver(driver: object) -> Iterator[None]:
    with replaced(triton.runtime.driver, "_active", driver):
        yield


@contextmanager
def interpreting_refused() -> Iterator[None]:
    """Compile even the kernels that are defined after a program sets TRITON_INTERPRET=1."""
    with replaced(triton.knobs.runtime, "interpret", False):
        yield


def cuda_launcher() -> tuple[Any, Any]:
    """Triton's own driver utilities and launcher class, bound to whichever libcuda is loaded."""
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    return CudaUtils(), CudaLauncher


def cuobjdump_path() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)
