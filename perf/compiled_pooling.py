"""Pooled `gather_cat` under `torch.compile` against eager, on one CPU thread.

Run `python -m tkernels.perf.compiled_pooling`. A step is the forward and the backward pass, with sparse gradients.
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tkernels as tk
from tkernels.core.measuring.timers import time_on_cpu
from tkernels.perf.units import duration, factor

TABLES, ROWS, WIDTH, LARGEST_BAG = 4, 20_000, 16, 20


def microseconds_a_step(bags: int, rounds: int) -> tuple[float, float]:
    """The medians, eager and compiled."""
    tables = [torch.randn(ROWS, WIDTH, requires_grad=True) for _ in range(TABLES)]
    offsets = [torch.nn.functional.pad(torch.randint(LARGEST_BAG + 1, (bags,)).cumsum(0), (1, 0)) for _ in tables]
    ids = [torch.randint(ROWS, (int(each[-1]),)) for each in offsets]

    def pool(ids: list[Tensor], offsets: list[Tensor]) -> Tensor:
        return tk.gather_cat(tables, ids, offsets=offsets, reduce="mean", sparse=True)

    def step(forward: Callable[..., Tensor]) -> None:
        for table in tables:
            table.grad = None
        pooled = forward(ids, offsets)
        pooled.backward(torch.ones_like(pooled))

    steps = {"eager": partial(step, pool), "compiled": partial(step, torch.compile(pool, dynamic=True))}
    steps["compiled"]()
    eager, compiled = (statistics.median(each.wall_us) for each in time_on_cpu(steps, rounds).values())
    return eager, compiled


def main(bags: int = 2048, rounds: int = 101) -> None:
    eager, compiled = microseconds_a_step(bags, rounds)
    print(f"{duration(eager)} a step, and {duration(compiled)} compiled: {factor(compiled / eager)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    main()
