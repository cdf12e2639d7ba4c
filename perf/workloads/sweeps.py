"""The workloads that are not in the catalogue.

A *sweep* is one op at growing sizes, and shows from what size the kernels win. An op with no sweep and no workload in
the catalogue, such as a user's, gets a workload for each of its examples.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import float32

import tkernels as tk
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core import keys
from tkernels.core.declaration import Example, SweepPoint
from tkernels.ops.random_inputs import Draw
from tkernels.perf.rivals.baselines import sparse_embeddings
from tkernels.perf.workloads.cases import Sizer, Workload
from tkernels.perf.workloads.pairings import baseline_of
from tkernels.perf.workloads.sampling_workloads import sampling_sweep
from tkernels.perf.workloads.typed_sampling import typed_sweep

# The sweep of sparse training.
_BATCHES = (512, 4096)
_TABLES = 26
_TABLE_ROWS = 100_000
_TABLE_WIDTH = 32


def sweeps(largest_result_bytes: int) -> Iterator[Workload]:
    """Yield every size of every sweep. A size is never shrunk; one whose result is too large is left out."""
    for op in registry.values():
        for point in op.sweep:
            if point.result_bytes <= largest_result_bytes:
                yield _declared_point(op, point)
    for batch in _BATCHES:
        if batch * _TABLES * _TABLE_WIDTH * float32.itemsize <= largest_result_bytes:
            yield _sparse_training(batch)
    yield from sampling_sweep(largest_result_bytes)
    yield from typed_sweep(largest_result_bytes)


def _declared_point(op: Op, point: SweepPoint) -> Workload:
    return Workload(
        name=point.name,
        op=op.name,
        shapes=point.shapes,
        function=point.function,
        baseline=baseline_of(op),
        build=lambda draw, sized: point.arguments(draw),
        group="sweep",
    )


def _sparse_training(batch: int) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        tables = [draw.values((_TABLE_ROWS, _TABLE_WIDTH), float32).requires_grad_() for _ in range(_TABLES)]
        # A rate of 0 costs as much as any other, and leaves the tables alike for every rival.
        optimizer = torch.optim.SGD(tables, lr=0.0)
        indices = [draw.indices((batch,), _TABLE_ROWS) for _ in tables]
        grad = draw.values((batch, _TABLES * _TABLE_WIDTH), float32)
        return optimizer, tables, indices, grad

    return Workload(
        name=f"sparse training step, {batch:,} rows",
        op="gather_cat",
        shapes=f"forward, backward and SGD for {_TABLES} x [{_TABLE_ROWS}, {_TABLE_WIDTH}] float32",
        function=partial(_sparse_step, partial(tk.gather_cat, sparse=True)),
        baseline=partial(_sparse_step, sparse_embeddings),
        build=build,
        group="sweep",
    )


def _sparse_step(embed: Callable[..., torch.Tensor], optimizer: Any, tables: Any, indices: Any, grad: Any) -> Any:
    features = embed(tables, indices)
    features.backward(grad)
    optimizer.step()
    optimizer.zero_grad()
    return features.detach()


def examples_of(op: Op) -> Iterator[Workload]:
    """Yield a workload for each example of an op, against its reference. Examples that share a key give only one."""
    workloads = [_example_workload(op, example) for example in op.examples]
    by_name = {workload.name: workload for workload in workloads}
    yield from by_name.values()


def _example_workload(op: Op, example: Example) -> Workload:
    key = op.example_key(example)

    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        if callable(example):  # An example that is a function makes its arguments at one size only.
            return op.example_arguments(example, draw.device, 0)
        full_size = math.prod(value for value in key.values() if type(value) is int and value > 0)
        return op.inputs(keys.shrink(key, sized(full_size)), draw.device, 0)

    shapes = keys.describe(key)
    return Workload(
        name=f"{op.name}, {shapes}",
        op=op.name,
        shapes=shapes,
        function=op.apply,
        baseline=op.reference,
        build=build,
        shrinks=not callable(example),
    )
