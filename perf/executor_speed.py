"""Measures the executor, `tkernels.testing.execute`, which runs compiled GPU kernels on a CPU.

Run `python -m tkernels.perf.executor_speed`. It gives the warp instructions a second of several kernels, and the time
of a matmul, each with race checks off and on. It exits 1 if one of them misses its goal.
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import tkernels as tk
from tkernels.core.context import current_backend
from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function
from tkernels.perf.measuring.checking import RivalCheck
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing
from tkernels.testing import execute
from tkernels.testing.executor.device import EXECUTABLE_TARGETS

# Both goals apply with race checks off.
GOAL_INSTRUCTIONS_A_SECOND = 5e6
MATMUL_GOAL_SECONDS = 10
MATMUL_SIZE = 512
ROUNDS = 5
_CASE_ROWS = 8192
_MATMUL_BLOCK = 64
_TOLERANCE = 1e-6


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
        a = tl.load(a_ptr + rows * size + k[None, :])
        b = tl.load(b_ptr + k[:, None] * size + columns)
        sums = tl.dot(a, b, sums)
    tl.store(c_ptr + rows * size + columns, sums.to(tl.float16))


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if current_backend() == "torch":
        return (a.float() @ b.float()).half()
    c = torch.empty_like(a)
    blocks = len(a) // _MATMUL_BLOCK
    _matmul_kernel[(blocks, blocks)](c, a, b, len(a), _MATMUL_BLOCK)
    return c


def cases(rows: int = _CASE_ROWS) -> dict[str, Callable[[], object]]:
    """Return the calls whose speed is measured. On the `torch` backend, each gives its expected result."""
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(rows, 128, generator=generator)
    ids = torch.randint(rows, (17 * rows,), generator=generator)
    picks = ids[: 16 * rows].view(rows, 16) % 128
    boundaries = table[:8].flatten().sort().values
    return {
        "index_select": lambda: tk.index_select(table, 0, ids[: 2 * rows]),
        "gather": lambda: tk.gather(table, 1, picks),
        "cat": lambda: tk.cat([table, table[:, :60]], 1),
        "bucketize": lambda: tk.bucketize(table[: rows // 4], boundaries),
        "reindex": lambda: tk.reindex(torch.arange(rows), ids[rows:], torch.full((rows,), 16)),
        "softmax (float32)": lambda: _softmax(table.view(-1, 1024)),
    }


class ExecutionTime(NamedTuple):
    """The CPU time of a whole call, with every check of bounds and outputs, and the warp instructions that it ran."""

    timing: Timing
    instructions: int

    @property
    def seconds(self) -> float:
        return self.timing.wall_us / 1e6

    @property
    def instructions_a_second(self) -> float:
        return self.instructions / self.seconds


def time_call(call: Callable[[], object], target: str = "sm_90", *, races: bool, rounds: int = ROUNDS) -> ExecutionTime:
    with tk.backend("torch"):
        check = RivalCheck(call, atol=_TOLERANCE, rtol=_TOLERANCE)

    times_us = []
    for seed in range(1 + rounds):
        with execute(target, seed, races=races) as run:
            start = time.process_time()
            result = call()
            times_us.append((time.process_time() - start) * 1e6)
        check.assert_right(result)

    timing = Timing.on_host(times_us[1:])  # The first round compiles.
    return ExecutionTime(timing, sum(launch.counts.instructions for launch in run.launches))


def time_matmul(target: str, *, races: bool, size: int = MATMUL_SIZE, rounds: int = ROUNDS) -> ExecutionTime:
    # Small whole numbers make the sums exact in any order.
    a, b = torch.randint(-2, 3, (2, size, size), generator=torch.Generator().manual_seed(0)).half()
    return time_call(lambda: _matmul(a, b), target, races=races, rounds=rounds)


def _row(name: str, shapes: str, execution: ExecutionTime, *, races: bool, goal: str, is_met: bool) -> Row:
    remarks = [f"{execution.instructions_a_second / 1e6:.1f} million warp instructions a second."]
    if not races:
        remarks.append(f"The goal of {goal} is {'met' if is_met else 'missed'}.")
    return Row(
        name=f"Executing {name}, race checks {'on' if races else 'off'}",
        op="execute",
        group="standalone",
        shapes=shapes,
        timings={AUTO: execution.timing},
        standalone=Standalone(benchmark="executor speed", clock="CPU", remarks=remarks),
    )


def _rows(goals_met: list[bool]) -> Iterator[Row]:
    """Measure every row, and append to `goals_met` whether each goal was met."""
    goal = f"{GOAL_INSTRUCTIONS_A_SECOND / 1e6:.0f} million"
    shapes = f"for sm_90, on inputs made from [{_CASE_ROWS}, 128] float32"
    for name, call in cases().items():
        for races in (False, True):
            execution = time_call(call, races=races)
            goals_met.append(races or execution.instructions_a_second >= GOAL_INSTRUCTIONS_A_SECOND)
            yield _row(name, shapes, execution, races=races, goal=goal, is_met=goals_met[-1])

    goal = f"{MATMUL_GOAL_SECONDS} s"
    shapes = f"{MATMUL_SIZE} x {MATMUL_SIZE} x {MATMUL_SIZE} float16"
    for target in EXECUTABLE_TARGETS:
        for races in (False, True):
            execution = time_matmul(target, races=races)
            goals_met.append(races or execution.seconds <= MATMUL_GOAL_SECONDS)
            yield _row(f"a matmul for {target}", shapes, execution, races=races, goal=goal, is_met=goals_met[-1])


def main(out: Path | None = None) -> int:
    torch.set_num_threads(1)
    results = Results.for_this_machine(on_cpu=True)
    results.notes.append("These are the times of a CPU that executes GPU code. They say nothing of a GPU's speed.")
    goals_met: list[bool] = []
    report_rows(results, _rows(goals_met), out)
    return 0 if all(goals_met) else 1


if __name__ == "__main__":
    sys.exit(main(standalone_parser(__doc__).parse_args().out))
