"""Our tuner beside `triton.autotune`, on one matmul over ten sizes: the seconds spent tuning, and the speed reached.

`python -m tkernels.perf.against_autotune` needs a GPU. Both start from nothing, with every config compiled beforehand.
"""

from __future__ import annotations

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tkernels.triton
from tkernels.bridge.registry import reload_tables
from tkernels.core.devices import real_gpu
from tkernels.core.measuring.timers import Timer
from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function

# Rows, columns and depth. No two share a key, so both tuners tune all ten.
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


@dataclass(frozen=True)
class Outcome:
    """For one size: the wall time of the first call, and the device time of the config that it chose."""

    size: tuple[int, int, int]
    our_seconds: float
    triton_seconds: float
    our_us: float
    triton_us: float

    def __str__(self) -> str:
        return (
            f"matmul {'x'.join(map(str, self.size))}: tuned in {self.our_seconds:.2f} s to {self.our_us:.1f} us; "
            f"triton.autotune in {self.triton_seconds:.2f} s to {self.triton_us:.1f} us"
        )


def verdict(outcomes: Sequence[Outcome]) -> str:
    ours, theirs = sum(each.our_seconds for each in outcomes), sum(each.triton_seconds for each in outcomes)
    speeds = [each.triton_us / each.our_us for each in outcomes]
    return (
        f"On {len(outcomes)} sizes of a matmul, tuning took {ours:.1f} s against {theirs:.1f} s for triton.autotune, "
        f"and reached {statistics.geometric_mean(speeds):.3f} of its speed ({min(speeds):.3f} at worst)."
    )


@contextmanager
def empty_tables() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TKERNELS_TUNING_DIR=folder):
        yield
    reload_tables()


def _grid(meta: dict[str, Any]) -> tuple[int, int]:
    return math.ceil(meta["m"] / meta["ROWS"]), math.ceil(meta["n"] / meta["COLUMNS"])


def _compile(kernel: Any, device: torch.device) -> None:
    """Every size is a multiple of 16, so one compiled kernel for each config serves them all."""
    import triton

    some = torch.empty(16, dtype=torch.float16, device=device)
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        kernel.warmup(some, some, some, 16, 16, 16, grid=(1,))


def contest(
    device: torch.device,
    timer: Timer,
    budget: int = 20,
    *,
    sizes: Sequence[tuple[int, int, int]] = SIZES,
    configs: Sequence[tuple[int, ...]] = CONFIGS,
    do_bench: Any = None,
) -> Iterator[Outcome]:
    """Both results are checked against torch. `do_bench` is for a rehearsal on a stand-in."""
    import triton

    listed = [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)
        for rows, columns, depth, warps, stages in configs
    ]
    ours, theirs = (triton.autotune(listed, ["m", "n", "k"], do_bench=do_bench)(_matmul_kernel) for _ in range(2))
    _compile(theirs, device)
    with empty_tables():
        for m, n, k in sizes:
            a, b = (torch.randn(shape, device=device).half() for shape in ((m, k), (k, n)))
            args, expected = (torch.empty(m, n, dtype=a.dtype, device=device), a, b, m, n, k), a @ b

            with tkernels.triton.enabled("tune", budget) as summary:
                our_seconds = _seconds_of_first_call(ours[_grid], args, expected)
            if not any(study.best_config for study in summary.studies):
                raise RuntimeError(f"the matmul was not tuned: {summary}")
            triton_seconds = _seconds_of_first_call(theirs[_grid], args, expected)
            winners = {
                name: partial(_matmul_kernel[_grid], *args, **kernel.best_config.all_kwargs())
                for name, kernel in (("ours", ours), ("theirs", theirs))
            }
            samples = timer(winners, _ROUNDS)
            yield Outcome((m, n, k), our_seconds, triton_seconds, *(each.device_median for each in samples.values()))


def _seconds_of_first_call(launch: Any, args: tuple[Any, ...], expected: torch.Tensor) -> float:
    out, depth = args[0].fill_(torch.nan), args[-1]
    out[0, 0].item()  # Waits for the GPU.
    start = time.perf_counter()
    launch(*args)
    out[0, 0].item()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(out, expected, rtol=1e-2, atol=1e-2 * depth**0.5)
    return seconds


def main(path: Path | None = None, budget: int = 20) -> None:
    """`path` is rewritten after each size, so a run that is stopped keeps what it had."""
    if not torch.cuda.is_available():
        raise SystemExit("this comparison needs a GPU")
    outcomes = []
    for outcome in contest(torch.device("cuda"), real_gpu(torch.cuda.current_device()).timer(), budget):
        outcomes.append(outcome)
        print(outcome, flush=True)
        if path is not None:
            path.write_text("".join(f"{line}\n" for line in (*outcomes, verdict(outcomes))), encoding="utf-8")
    print(verdict(outcomes))


if __name__ == "__main__":
    main()
