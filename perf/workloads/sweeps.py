"""The sweeps that ops declare, as workloads; and rows for ops that have only their examples."""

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
from tkernels.perf.workloads.catalogue import RIVALS
from tkernels.perf.workloads.sampling_workloads import sampling_sweep
from tkernels.perf.workloads.typed_sampling import typed_sweep


def _at(op: Op, point: SweepPoint) -> Workload:
    rival = next((rival for name, rival in RIVALS.values() if name == op.name), op.reference)
    return Workload(
        point.name, op.name, point.shapes, point.function, rival, lambda draw, _: point.arguments(draw), group="sweep"
    )


def _sparse_step(embed: Callable[..., torch.Tensor], optimizer: Any, tables: Any, indices: Any, grad: Any) -> Any:
    features = embed(tables, indices)
    features.backward(grad)
    optimizer.step()
    optimizer.zero_grad()
    return features.detach()


def _sparse_training(batch: int) -> Workload:
    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        tables = [draw.values((100_000, 32), float32).requires_grad_() for _ in range(26)]
        # A rate of 0 costs as much as any other, and leaves the tables alike for every rival.
        optimizer = torch.optim.SGD(tables, lr=0.0)
        indices = [draw.indices((batch,), 100_000) for _ in tables]
        return optimizer, tables, indices, draw.values((batch, 26 * 32), float32)

    ours, torchs = (partial(_sparse_step, each) for each in (partial(tk.gather_cat, sparse=True), sparse_embeddings))
    shapes = "forward, backward and SGD for 26 x [100000, 32] float32"
    return Workload(f"sparse training step, {batch:,} rows", "gather_cat", shapes, ours, torchs, build, group="sweep")


def sweeps(largest_result_bytes: int) -> Iterator[Workload]:
    """They are never shrunk; sizes that are too large are left out."""
    for op in registry.values():
        yield from (_at(op, point) for point in op.sweep if point.result_bytes <= largest_result_bytes)
    yield from (_sparse_training(batch) for batch in (512, 4096) if batch * 26 * 128 <= largest_result_bytes)
    yield from sampling_sweep(largest_result_bytes)
    yield from typed_sweep(largest_result_bytes)


def _example_workload(op: Op, example: Example) -> Workload:
    key = op.example_key(example)

    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        if callable(example):  # It has but one size.
            return op.example_arguments(example, draw.device, 0)
        full = torch.Size(value for value in key.values() if type(value) is int and value > 0).numel()
        return op.inputs(keys.shrink(key, sized(full)), draw.device, 0)

    shapes = keys.describe(key)
    return Workload(
        f"{op.name}, {shapes}", op.name, shapes, op.apply, op.reference, build, shrinks=not callable(example)
    )


def examples_of(op: Op) -> Iterator[Workload]:
    """A workload for each example of an op, against its reference. Examples that share a key give one."""
    workloads = [_example_workload(op, example) for example in op.examples]
    yield from {each.name: each for each in workloads}.values()
