"""The private APIs of Triton's driver and compiler, which the stand-in and the executor use."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel
from triton.runtime import _allocation
from triton.runtime.cache import get_cache_manager

from tkernels.core.private.triton_internals import replaced

# The driver


@contextmanager
def active_driver(driver: object) -> Iterator[None]:
    """Make Triton use `driver` in place of the GPU's own."""
    with replaced(triton.runtime.driver, "_active", driver):
        yield


def gpu_target(backend: str, arch: int | str, warp_size: int) -> Any:
    """The object by which a driver tells the compiler which GPU to compile for."""
    return GPUTarget(backend, arch, warp_size)


def cuda_launcher() -> tuple[Any, Any]:
    """Triton's own driver utilities and launcher class, bound to whichever libcuda is loaded."""
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    return CudaUtils(), CudaLauncher


def split_launcher_arguments(given: tuple[Any, ...]) -> tuple[tuple[int, ...], int, tuple[Any, ...]]:
    """Pick the grid, the stream and the kernel's own arguments out of the arguments of a launcher."""
    # Positions 4 to 8 hold handles, metadata and hooks.
    return given[:3], given[3], given[9:]


# Compiled kernels


def loaded_kernel(source: Any) -> Any:
    """The compiled kernel for which Triton is asking the driver to make a launcher.

    It is found among the callers, because no cache holds a kernel that came straight from `triton.compile`.
    """
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(owner for owner in owners if isinstance(owner, CompiledKernel) and owner.src is source)


def with_last_constexprs(compiled: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Add the constexprs at the end of a kernel's parameters, which a call of the compiled kernel may omit."""
    missing = list(compiled.src.signature.values())[len(args) :]
    if not missing:
        return args

    from triton.backends.nvidia import driver

    # The launcher of Triton 3.6 counts its arguments. Later ones read only those that reach the kernel.
    if not hasattr(driver, "annotate_arguments") or any(kind != "constexpr" for kind in missing):
        raise TypeError(f"{compiled.name} takes {len(args) + len(missing)} arguments ({len(args)} given)")
    return (*args, *(compiled.src.constants.get((len(args) + at,)) for at in range(len(missing))))


def forget_handles(compiled: Any) -> None:
    """Make a compiled kernel load again at its next launch.

    When a kernel is freed, Triton gives its handle to the active driver. A made-up handle must not reach a real one.
    """
    compiled.module = None
    compiled.function = None
    compiled._run = None


def typed_arguments(compiled: Any, args: Sequence[Any]) -> list[tuple[str, Any]]:
    """The arguments that reach the compiled code, each with its type, such as `i32` or `*fp16`.

    Tuples are flattened, and constexprs are left out.
    """

    def flattened(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
        for kind, value in zip(types, values, strict=True):
            if isinstance(kind, tuple):
                yield from flattened(kind, value)
            elif kind != "constexpr":
                yield kind, value

    return list(flattened(compiled.src.signature.values(), args))


class HostTensorMap(NamedTuple):
    """What Triton's launcher has the driver encode for a descriptor. The dimensions are in torch's order."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_bytes: int
    element_type: int  # As `tensormap.replace` numbers it.
    swizzle: int
    fills_with_nan: bool


_TF32_ELEMENT_TYPE = 11


def _descriptor_layouts(compiled: Any) -> list[dict[str, Any]]:
    """The compiler's choices for each descriptor argument. There are none on a target that has no bulk copies."""
    return getattr(compiled.metadata, "tensordesc_meta", None) or []


def expanded_arguments(compiled: Any, args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """`typed_arguments`, with each descriptor split into its parameters. A `HostTensorMap` has the type `tensormap`."""
    layouts = iter(_descriptor_layouts(compiled))
    for kind, value in typed_arguments(compiled, args):
        if not kind.startswith("tensordesc"):
            yield kind, value
            continue

        shape, strides, fills_with_nan = tuple(value.shape), tuple(value.strides), value.padding == "nan"
        rounds = getattr(value, "round_f32_to_tf32", None)  # Triton 3.6 has no such option.
        if layout := next(layouts, None):
            element = layout["elem_size"], _TF32_ELEMENT_TYPE if rounds else layout["elem_type"]
            box = tuple(layout["block_size"])
            yield (
                "tensormap",
                HostTensorMap(value.base, shape, strides, box, *element, layout["swizzle"], fills_with_nan),
            )
        else:
            yield "*i8", value.base
            yield from (("i64", number) for number in (*shape, *strides))
            yield from (("i1", flag) for flag in (fills_with_nan, rounds) if flag is not None)
        yield from (("i32", size) for size in shape)
        yield from (("i64", stride) for stride in strides)


def global_scratch_bytes(compiled: Any) -> int:
    """The scratch memory that each program needs. As on a GPU, it is an error to need some with no allocator set."""
    size = compiled.metadata.global_scratch_size
    allocator = _allocation._allocator.get()
    if size and isinstance(allocator, _allocation.NullAllocator):
        allocator(size, compiled.metadata.global_scratch_align, None)  # It raises Triton's own error.
    return int(size)


def special_launch_needs(compiled: Any) -> str | None:
    """Name what a kernel needs of its launcher beyond a grid, shared memory and plain arguments, if anything."""
    if any(layout["fp4_padded"] or layout.get("is_im2col") for layout in _descriptor_layouts(compiled)):
        return "padded and im2col tensor descriptors"
    if compiled.metadata.num_ctas > 1:
        return "clusters (num_ctas > 1)"
    return None


# The compiler's settings, cache and tools


@contextmanager
def interpreting_refused() -> Iterator[None]:
    """Compile every kernel, even one that is defined after a program has set TRITON_INTERPRET=1."""
    with replaced(triton.knobs.runtime, "interpret", False):
        yield


def cached_file(key: str, name: str, make: Callable[[], bytes]) -> str:
    """The path of a file in Triton's cache. If it is absent, `make` gives its contents. `key` is hexadecimal."""
    folder = get_cache_manager(key)
    return str(folder.get_file(name) or folder.put(make(), name, binary=True))


def cuobjdump_path() -> str:
    """The path of NVIDIA's disassembler, which Triton ships."""
    return str(triton.knobs.nvidia.cuobjdump.path)
