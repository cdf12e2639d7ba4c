"""`tkernels compile`, which fills Triton's cache for a recorded program, with no GPU."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tkernels.autotune.recording.shapes_file import merged, read_recording
from tkernels.cli.common import Modules, check_has_table, console
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.standin.device import check_target

if TYPE_CHECKING:
    from tkernels.triton.ahead.building import Built


def compile(
    shapes: Annotated[list[Path], typer.Option(help="A file from `tkernels record`; may be repeated.")],
    target: Annotated[str, typer.Option(help="The architecture of the GPU that will run it, such as sm_90 or gfx942.")],
    gpu: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compile the configs of this GPU's table. Default: of all.")
    ] = None,
    module: Modules = None,
) -> None:
    """Compile a recorded program's kernels into Triton's cache, on all cores. It needs no GPU and runs no program.

    Exits 1 if a kernel cannot be found or compiled. The others are still compiled.
    """
    if not HAS_TRITON:
        raise RuntimeError("compiling a kernel needs Triton, which is not installed; it is in the extra [triton]")
    from tkernels.core.private.compile_internals import cache_folder
    from tkernels.triton.ahead.building import build_cache

    check_target(target)
    if gpu is not None:
        check_has_table(gpu)
    recording = merged(map(read_recording, shapes))
    if not recording.launches and not recording.shapes:
        raise ValueError(f"{', '.join(map(str, shapes))}: no launch was recorded; record on a GPU, or with --execute")

    start = time.monotonic()
    kernels = []
    for built in build_cache(recording, target, model=gpu, modules=module or ()):
        kernels.append(built)
        for line in _lines(built):
            console.print(f"{built.name.replace(':', '.')}: {line}", soft_wrap=True)

    compiled = sum(built.compiled for built in kernels)
    cached = sum(built.cached for built in kernels)
    seconds = time.monotonic() - start
    console.print(
        f"Compiled {compiled} for {target} in {seconds:.1f} s, and {cached} were in {cache_folder()} already.",
        soft_wrap=True,
    )
    if failed := sum(built.failure is not None for built in kernels):
        console.print(f"{failed} of {len(kernels)} kernels FAILED, and would be compiled at run time.", soft_wrap=True)
        raise typer.Exit(1)


def _lines(built: "Built") -> Iterator[str]:
    counts = {"compiled": built.compiled, "in the cache": built.cached, "that Triton rejects": built.rejected}
    if any(counts.values()):
        yield ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    yield from built.notes
    if built.failure is not None:
        yield f"FAILED: {built.failure}"
