"""The speed of `tkernels.testing.execute`, in warp instructions a second of CPU time, and in seconds for a matmul.

Run `python -m tkernels.perf.executor_speed`. It exits 1 if a case misses the goal.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table

import tkernels as tk
from tkernels.core.context import current_backend
from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function
from tkernels.testing import assert_same, execute
from tkernels.testing.executor.device import EXECUTABLE_TARGETS

GOAL = 5e6  # With race checks off.
MATMUL_SIZE, MATMUL_GOAL_SECONDS = 512, 10
ROUNDS = 5


@device_function
def _softmax_kernel(out_ptr: Value, x_ptr: Value, COLUMNS: tl.constexpr) -> None:
    position = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + position)
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + position, powers / tl.sum(powers, 0))


def _softmax(x: torch.Tensor) -> torch.Tensor:
    if current_backend() == "torch":
        return x.softmax(1)
    out = torch.empty_like(x)
    _softmax_kernel[(len(x),)](out, x, x.shape[1])
    return out


@device_function
def _matmul_kernel(c_ptr: Value, a_ptr: Value, b_ptr: Value, size: Value, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, 32):
        k = start + tl.arange(0, 32)
        a, b = tl.load(a_ptr + rows * size + k[None, :]), tl.load(b_ptr + k[:, None] * size + columns)
        sums = tl.dot(a, b, sums)
    tl.store(c_ptr + rows * size + columns, sums.to(tl.float16))


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if current_backend() == "torch":
        return (a.float() @ b.float()).half()
    c = torch.empty_like(a)
    _matmul_kernel[(len(a) // 64, len(a) // 64)](c, a, b, len(a), 64)
    return c


def cases(rows: int = 8192) -> dict[str, Callable[[], object]]:
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(rows, 128, generator=generator)
    ids = torch.randint(rows, (17 * rows,), generator=generator)
    picks, boundaries = ids[: 16 * rows].view(rows, 16) % 128, table[:8].flatten().sort().values
    return {
        "index_select": lambda: tk.index_select(table, 0, ids[: 2 * rows]),
        "gather": lambda: tk.gather(table, 1, picks),
        "cat": lambda: tk.cat([table, table[:, :60]], 1),
        "bucketize": lambda: tk.bucketize(table[: rows // 4], boundaries),
        "reindex": lambda: tk.reindex(torch.arange(rows), ids[rows:], torch.full((rows,), 16)),
        "softmax (float32)": lambda: _softmax(table.view(-1, 1024)),
    }


def _timed(call: Callable[[], object], target: str, races: bool, rounds: int) -> tuple[float, int]:
    """The median seconds of a whole call, with every check of bounds and outputs, and its warp instructions."""
    with tk.backend("torch"):
        expected = call()
    seconds = []
    for seed in range(1 + rounds):
        with execute(target, seed, races=races) as run:
            start = time.process_time()
            actual = call()
            seconds.append(time.process_time() - start)
        assert_same(actual, expected, 1e-6)
    # The first round compiles.
    return statistics.median(seconds[1:]), sum(launch.counts.instructions for launch in run.launches)


def speed(call: Callable[[], object], races: bool, rounds: int = ROUNDS) -> float:
    seconds, instructions = _timed(call, "sm_90", races, rounds)
    return instructions / seconds


def matmul_seconds(target: str, races: bool, size: int = MATMUL_SIZE, rounds: int = ROUNDS) -> float:
    a, b = torch.randint(-2, 3, (2, size, size), generator=torch.Generator().manual_seed(0)).half()
    return _timed(lambda: _matmul(a, b), target, races, rounds)[0]


def main() -> int:
    torch.set_num_threads(1)
    columns, met = ("Race checks off", "On", "Goal"), []
    speeds = Table("Case", *columns, title="Millions of warp instructions a CPU second")
    for name, call in cases().items():
        unchecked, checked = speed(call, races=False), speed(call, races=True)
        met.append(unchecked >= GOAL)
        speeds.add_row(name, f"{unchecked / 1e6:.1f}", f"{checked / 1e6:.1f}", "met" if met[-1] else "missed")
    matmuls = Table("Target", *columns, title=f"CPU seconds for a float16 matmul of size {MATMUL_SIZE}")
    for target in EXECUTABLE_TARGETS:
        unchecked, checked = matmul_seconds(target, races=False), matmul_seconds(target, races=True)
        met.append(unchecked <= MATMUL_GOAL_SECONDS)
        matmuls.add_row(target, f"{unchecked:.2f}", f"{checked:.2f}", "met" if met[-1] else "missed")
    Console().print(speeds, matmuls)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
