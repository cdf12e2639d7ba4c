"""Measures pooled `gather_cat` under `torch.compile` against its eager self, on one CPU thread.

Run `python -m tkernels.perf.compiled_pooling`. A step is the forward and the backward pass, with sparse gradients.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import tkernels as tk
from tkernels.core.measuring.timers import time_on_cpu
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing

TABLES = 4
ROWS = 20_000
WIDTH = 16
LARGEST_BAG = 20


def _random_offsets(bags: int) -> Tensor:
    sizes = torch.randint(LARGEST_BAG + 1, (bags,))
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def measure(bags: int, rounds: int) -> Row:
    """Time a compiled step against an eager one."""
    tables = [torch.randn(ROWS, WIDTH, requires_grad=True) for _ in range(TABLES)]
    offsets = [_random_offsets(bags) for _ in tables]
    ids = [torch.randint(ROWS, (int(each[-1]),)) for each in offsets]

    def pool(ids: list[Tensor], offsets: list[Tensor]) -> Tensor:
        return tk.gather_cat(tables, ids, offsets=offsets, reduce="mean", sparse=True)

    def step(forward: Callable[..., Tensor]) -> None:
        for table in tables:
            table.grad = None
        pooled = forward(ids, offsets)
        pooled.backward(torch.ones_like(pooled))

    compiled_step = partial(step, torch.compile(pool, dynamic=True))
    compiled_step()  # The first call compiles.
    steps = {"eager gather_cat": partial(step, pool), AUTO: compiled_step}
    return Row(
        name="A compiled step of pooled gather_cat",
        op="pooled_gather_cat",
        group="standalone",
        shapes=f"{TABLES} x [{ROWS}, {WIDTH}] float32, {bags:,} bags of 0..{LARGEST_BAG} each",
        timings={name: Timing.of(samples) for name, samples in time_on_cpu(steps, rounds).items()},
        standalone=Standalone(benchmark="compiled pooling", clock="wall"),
    )


def main(bags: int = 2048, rounds: int = 101, out: Path | None = None) -> None:
    report_rows(Results.for_this_machine(on_cpu=True), [measure(bags, rounds)], out)


if __name__ == "__main__":
    options = standalone_parser(__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    main(out=options.out)
