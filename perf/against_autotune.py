"""A contest between our tuner and `triton.autotune`, on one matmul at ten sizes.

Run `python -m tkernels.perf.against_autotune`, which needs a GPU. Each size gives two rows: the time that each tuner
spent tuning, and the time of the config that it chose. Both tuners start with no stored results, and with every config
compiled beforehand.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tkernels.triton
from tkernels.core.devices import real_gpu
from tkernels.core.measuring.timers import Timer
from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function
from tkernels.perf.measuring.checking import RivalCheck
from tkernels.perf.measuring.empty_tables import empty_tables
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing

RIVAL = "triton.autotune"

# The rows, columns and depth of a matmul.
Size = tuple[int, int, int]
# No two sizes share a key, so both tuners tune all ten.
SIZES = (
    (1024, 1024, 1024),
    (4096, 4096, 4096),
    (128, 4096, 4096),
    (2048, 11008, 4096),
    (512, 512, 512),
    (16384, 256, 1024),
    (2048, 2048, 2048),
    (32, 11008, 4096),
    (8192, 3072, 768),
    (256, 1024, 16384),
)
# A block's rows, columns and depth, then warps and stages.
CONFIGS = tuple(itertools.product((64, 128), (64, 128), (32, 64), (4, 8), (3, 4)))
_ROUNDS = 20
# The first words of the names of a size's two rows.
_TUNING = "Tuning"
_RUNNING = "Running the tuned"


@device_function
def _matmul_kernel(
    out_ptr: Value,
    a_ptr: Value,
    b_ptr: Value,
    m: Value,
    n: Value,
    k: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(k // DEPTH):
        depth = step * DEPTH + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + row * k + depth[None, :], mask=row < m, other=0.0)
        b = tl.load(b_ptr + depth[:, None] * n + column, mask=column < n, other=0.0)
        total = tl.dot(a, b, total)
    tl.store(out_ptr + row * n + column, total, mask=(row < m) & (column < n))


def _grid(meta: dict[str, Any]) -> tuple[int, int]:
    return math.ceil(meta["m"] / meta["ROWS"]), math.ceil(meta["n"] / meta["COLUMNS"])


def contest(
    device: torch.device,
    timer: Timer,
    budget: int = 20,
    *,
    sizes: Sequence[Size] = SIZES,
    configs: Sequence[tuple[int, ...]] = CONFIGS,
    do_bench: Any = None,
) -> Iterator[Row]:
    """Yield the two rows of each size. Both tuners' results are checked against torch's.

    Args:
        timer: It times the two winning configs.
        budget: The most configs that our tuner may try for a size. Triton's tries them all.
        do_bench: It replaces Triton's timer, so that a test can run the contest without a GPU.
    """
    import triton

    triton_configs = [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)
        for rows, columns, depth, warps, stages in configs
    ]
    ours = triton.autotune(triton_configs, ["m", "n", "k"], do_bench=do_bench)(_matmul_kernel)
    theirs = triton.autotune(triton_configs, ["m", "n", "k"], do_bench=do_bench)(_matmul_kernel)
    _compile_every_config(theirs, device)

    with empty_tables():
        for m, n, k in sizes:
            a = torch.randn(m, k, device=device).half()
            b = torch.randn(k, n, device=device).half()
            args = (torch.empty(m, n, dtype=a.dtype, device=device), a, b, m, n, k)
            check = RivalCheck(partial(torch.matmul, a, b), atol=1e-2 * k**0.5, rtol=1e-2)

            with tkernels.triton.enabled("tune", budget) as summary:
                our_tuning = _time_first_call(ours, args, check)
            if not any(study.best_config for study in summary.studies):
                raise RuntimeError(f"the matmul was not tuned: {summary}")
            tuning = {AUTO: our_tuning, RIVAL: _time_first_call(theirs, args, check)}

            winners = {
                AUTO: partial(_matmul_kernel[_grid], *args, **ours.best_config.all_kwargs()),
                RIVAL: partial(_matmul_kernel[_grid], *args, **theirs.best_config.all_kwargs()),
            }
            running = {name: Timing.of(samples) for name, samples in timer(winners, _ROUNDS).items()}
            shapes = f"float16; {len(configs)} configs, of which we try at most {budget}"
            yield from rows_of_size((m, n, k), shapes, tuning, running)


def _compile_every_config(autotuner: Any, device: torch.device) -> None:
    """Every size is a multiple of 16, so one compiled kernel for each config serves them all."""
    import triton

    placeholder = torch.empty(16, dtype=torch.float16, device=device)
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        autotuner.warmup(placeholder, placeholder, placeholder, 16, 16, 16, grid=(1,))


def _time_first_call(autotuner: Any, args: tuple[Any, ...], check: RivalCheck) -> Timing:
    """Time the first call at a size, which is the one that tunes."""
    launch = autotuner[_grid]
    out = args[0].fill_(torch.nan)
    out[0, 0].item()  # Reading an element waits for the GPU.
    start = time.perf_counter()
    launch(*args)
    out[0, 0].item()
    elapsed_us = (time.perf_counter() - start) * 1e6

    check.assert_right(out)
    return Timing.on_host([elapsed_us])


def rows_of_size(size: Size, shapes: str, tuning: dict[str, Timing], running: dict[str, Timing]) -> list[Row]:
    matmul = "matmul " + "x".join(map(str, size))
    row = partial(Row, op="matmul", group="standalone", shapes=shapes)
    standalone = partial(Standalone, benchmark="autotune contest")
    return [
        row(name=f"{_TUNING} {matmul}", timings=tuning, standalone=standalone(clock="wall", remarks=["Timed once."])),
        row(name=f"{_RUNNING} {matmul}", timings=running, standalone=standalone(clock="device")),
    ]


def sizes_done(rows: Sequence[Row]) -> int:
    return sum(row.name.startswith(_RUNNING) for row in rows)


def verdict(rows: Sequence[Row]) -> str:
    """Sum up the contest in a sentence, over the sizes that have both their rows."""
    done = sizes_done(rows)
    if done == 0:
        return "No size was done."
    tuning = [row.timings for row in rows if row.name.startswith(_TUNING)][:done]
    running = [row.timings for row in rows if row.name.startswith(_RUNNING)]

    our_seconds = sum(timings[AUTO].wall_us for timings in tuning) / 1e6
    their_seconds = sum(timings[RIVAL].wall_us for timings in tuning) / 1e6
    speeds = [timings[RIVAL].device_us / timings[AUTO].device_us for timings in running]
    return (
        f"On {done} sizes of a matmul, tuning took {our_seconds:.1f} s against {their_seconds:.1f} s for {RIVAL}, "
        f"and reached {statistics.geometric_mean(speeds):.3f} of its speed ({min(speeds):.3f} at worst)."
    )


def main(out: Path | None = None, budget: int = 20) -> None:
    # Only a real GPU's times may reach a results file.
    if not torch.cuda.is_available():
        raise SystemExit("this comparison needs a GPU")
    timer = real_gpu(torch.cuda.current_device()).timer()
    results = Results.for_this_machine()
    report_rows(results, contest(torch.device("cuda"), timer, budget), out)

    results.notes.append(verdict(results.rows))
    print(results.notes[-1])
    if out is not None:
        results.save(out)


if __name__ == "__main__":
    main(standalone_parser(__doc__).parse_args().out)
