"""The program that is measured. It takes one step at each length, on the stand-in GPU, and reports each as JSON."""

import argparse
import json
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import torch
import triton

import tkernels.triton
from tkernels.core.measuring.timers import Calls, Samples
from tkernels.core.private import compile_internals, triton_internals
from tkernels.perf.compiling import layers
from tkernels.testing.standin.device import StandIn, standin
from tkernels.triton.ahead import specialisations
from tkernels.triton.summary import ServingSummary, Source, Work
from tkernels.triton.watching import watching

TARGET = "sm_90"
# Who chooses the configs: Triton's autotuner, our live tuning, or our tables.
Chooser: TypeAlias = Literal["triton", "tune", "table"]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one step took. The seconds are of wall time."""

    length: int
    seconds: float
    compiling_seconds: float
    compiles: int
    # How many of those differ from one that `tkernels compile` has made only in their constexprs.
    for_constexprs: int
    # The calls that our tables or tuning left to Triton's autotuner.
    left_to_triton: int
    # The warnings, which with a table say what was new about each compile.
    notes: list[str]


@contextmanager
def _gpu_with_made_up_times() -> Iterator[None]:
    """A stand-in on which both tuners can time. A config's time is a hash of it, so the search has no slope to use."""

    def made_up_us(call: Callable[[], object]) -> float:
        gpu.launches.clear()
        call()
        compiled = gpu.launches[-1].compiled
        config = (compiled.name, compiled.src.constants, compiled.metadata.num_warps, compiled.metadata.num_stages)
        return 100.0 + zlib.crc32(repr(config).encode()) % 100

    def timer(calls: Calls, rounds: int, reset: Callable[[], object] = lambda: None) -> dict[str, Samples]:
        times = {name: [made_up_us(call)] * rounds for name, call in calls.items()}
        return {name: Samples(list(us), list(us)) for name, us in times.items()}

    def do_bench(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
        return [made_up_us(call) / 1e3] * len(quantiles)

    gpu: StandIn
    with (
        standin(TARGET, timer=timer) as gpu,
        triton_internals.autotuner_run(triton_internals.STAND_IN, None),  # The stand-in would skip Triton's autotuner.
        triton_internals.replaced(triton.runtime.driver.active, "get_benchmarker", lambda: do_bench),
    ):
        yield


def _totals(watched: ServingSummary, served: ServingSummary) -> tuple[int, int, int]:
    work = [kernel.work.counts for kernel in watched.kernels.values()]
    return (
        sum(counts[Work.COMPILES] for counts in work),
        sum(counts[Work.COMPILING_US] for counts in work),
        sum(kernel.calls[Source.TRITON] for kernel in served.kernels.values()),
    )


def _is_new_only_in_constexprs(source: Any, options: Any) -> bool:
    """An integer that is 1 does not count, although Triton compiles it as a constant."""
    new = specialisations.specialisation_of(source, options)
    others = new.keys() - compile_internals.constexpr_names(source.fn)
    return any(
        built != new and all(built.get(name) == new[name] for name in others)
        for built in specialisations.stored(source)
    )


def _measure(step: Callable[[int], None], length: int, totals: Callable[[], tuple[int, int, int]]) -> Step:
    before = totals()
    misses: list[tuple[Any, Any]] = []
    with (
        warnings.catch_warnings(record=True) as caught,
        compile_internals.misses_watched(lambda source, options: misses.append((source, options))),
    ):
        warnings.simplefilter("always")
        start = time.perf_counter()
        step(length)
        seconds = time.perf_counter() - start

    compiles, compiling_us, left_to_triton = (now - earlier for now, earlier in zip(totals(), before, strict=True))
    messages = [str(warning.message) for warning in caught]
    return Step(
        length=length,
        seconds=seconds,
        compiling_seconds=compiling_us / 1e6,
        compiles=compiles,
        for_constexprs=sum(_is_new_only_in_constexprs(*miss) for miss in misses),
        left_to_triton=left_to_triton,
        notes=[message.removeprefix("tkernels: ") for message in messages if message.startswith("tkernels: ")],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chooser", choices=get_args(Chooser))
    parser.add_argument("report", type=Path)
    parser.add_argument("lengths", type=int, nargs="+")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--explain", action="store_true", help="say what was new about each compile")
    options = parser.parse_args()

    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.enter_context(_gpu_with_made_up_times())
        watched = served = ServingSummary()
        stack.enter_context(watching(watched, "warn" if options.explain else "allow"))
        if options.chooser != "triton":
            served = stack.enter_context(tkernels.triton.enabled("tune" if options.chooser == "tune" else "nearest"))

        step = layers.small_kernel() if options.quick else layers.layer()
        totals = partial(_totals, watched, served)
        steps: list[Any] = [asdict(_measure(step, length, totals)) for length in options.lengths]
    options.report.write_text(json.dumps(steps))


if __name__ == "__main__":
    main()
