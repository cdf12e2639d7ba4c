"""One op at growing sizes, to show where Triton overtakes torch; and the rows of users' own ops."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import float32, int32, int64

import tkernels as tk
from tkernels.core import keys
from tkernels.core.declaration import Example
from tkernels.core.op import Op
from tkernels.ops.pooling.gather_backward import gather_backward
from tkernels.ops.pooling.random_bags import whole_numbers
from tkernels.ops.random_inputs import Draw
from tkernels.perf.baselines import sparse_embeddings
from tkernels.perf.cases import Sizer, Workload
from tkernels.perf.sampling_workloads import sampling_sweep
from tkernels.perf.workloads import bags, multi_hot, pooled_gather_cat, workload

_RESULT_BYTES = tuple(2**power for power in range(16, 29, 2))
_NODES = 2_400_000
_SEEDS_AND_FANOUTS = ((1024, 10), (10_000, 15), (100_000, 10), (1_000_000, 10))


def _skewed_ids(draw: Draw, count: int, nodes: torch.Tensor) -> torch.Tensor:
    return nodes[draw.skewed_indices(count, len(nodes))]


def _embedding_bags(draw: Draw, count: int) -> Sequence[Any]:
    index, offsets = bags(draw, count, 10, count)
    return index, whole_numbers(draw, (count, 32), float32), offsets[:-1]


# For each function: what is swept, the bytes of result for one unit, and the arguments for `n` units.
# fmt: off
_SWEPT: dict[Callable[..., Any], tuple[str, int, Callable[[Draw, int], Sequence[Any]]]] = {
    tk.index_select: ("rows of 16 float32", 64,
        lambda draw, n: (draw.values((n, 16), float32), 0, draw.indices((n,), n))),
    tk.gather: ("rows of 64 picks from 256 float32", 256,
        lambda draw, n: (draw.values((n, 256), float32), 1, draw.indices((n, 64), 256))),
    tk.gather_nd: ("pairs picking 32 float32", 128,
        lambda draw, n: (draw.values((256, 256, 32), float32), draw.indices((n, 2), 256))),
    tk.gather_cat: ("rows from 8 tables of 16 float32", 512,
        lambda draw, n: ([draw.values((n, 16), float32) for _ in range(8)], [draw.indices((n,), n) for _ in range(8)])),
    tk.gather_reduce: ("bags of 1..10 rows of 32 float32", 128,
        lambda draw, n: (whole_numbers(draw, (n, 32), float32), *bags(draw, n, 10, n))),
    tk.embedding_bag: ("means of 1..10 rows of 32 float32", 128, _embedding_bags),
    pooled_gather_cat: ("bags of 1..10 rows from 8 tables of 16 float32", 512,
        lambda draw, n: multi_hot(draw, 8, (n, 16), n, 10)),
    gather_backward: ("rows of 32 float32, summed from as many Zipf picks", 128,
        lambda draw, n: (whole_numbers(draw, (n, 32), float32), draw.skewed_indices(n, n), n)),
    tk.cat: ("rows of 1 + 15 + 48 float32", 256,
        lambda draw, n: ([draw.values((n, width), float32) for width in (1, 15, 48)], 1)),
    tk.bucketize: ("float32 values, 255 boundaries", 8,
        lambda draw, n: (draw.values((n,), float32), draw.ascending((255,), float32))),
    tk.searchsorted: ("rows of 128 queries among 64 float32", 1024,
        lambda draw, n: (draw.ascending((n, 64), float32), draw.values((n, 128), float32))),
    tk.bucketize_columns: ("rows of 16 float32, 31 boundaries each", 128,
        lambda draw, n: (draw.values((n, 16), float32), [draw.ascending((31,), float32) for _ in range(16)])),
    tk.factorize: ("skewed int64 ids", 16,
        lambda draw, n: (_skewed_ids(draw, n, draw.values((n,), int64)),)),
}
# fmt: on


def _at_size(function: Callable[..., Any], result_bytes: int) -> Workload:
    unit, unit_bytes, arguments = _SWEPT[function]
    units = result_bytes // unit_bytes
    name = f"{function.__name__}, {result_bytes // 1024:,} KiB result"
    return workload(name, f"{units:,} {unit}", function, lambda draw, _: arguments(draw, units), group="sweep")


def _few_ids(count: int) -> Workload:
    """So few that the call's fixed cost is most of its time."""
    unit, _, arguments = _SWEPT[tk.factorize]
    name, shapes = f"factorize of {count} ids", f"{count} {unit}"
    return workload(name, shapes, tk.factorize, lambda draw, _: arguments(draw, count), group="sweep")


def _mildly_skewed_ids(draw: Draw, count: int, nodes: torch.Tensor) -> torch.Tensor:
    uniform = torch.rand(count, dtype=torch.float64, device=draw.device, generator=draw.generator)
    return nodes[(uniform**3 * len(nodes)).long()]


# What numbering costs depends on how many of the ids are distinct, so it is swept at two skews.
_SKEWS = {"reindex": ("Zipf", _skewed_ids), "reindex at a mild skew": ("Cubed uniform", _mildly_skewed_ids)}


def _sampled_batch(series: str, seeds: int, fanout: int) -> Workload:
    law, draw_ids = _SKEWS[series]

    def build(draw: Draw, sized: Sizer) -> Sequence[Any]:
        nodes = draw.values((_NODES,), int64)
        count = torch.full((seeds,), fanout, dtype=int32, device=draw.device)
        return nodes[:seeds].clone(), draw_ids(draw, seeds * fanout, nodes), count

    shapes = f"{law} draws from 2.4M random int64 ids"
    return workload(f"{series}, {seeds:,} seeds x {fanout}", shapes, tk.reindex, build, group="sweep")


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
    for function in _SWEPT:
        yield from (_at_size(function, size) for size in _RESULT_BYTES if size <= largest_result_bytes)
    yield _few_ids(200)
    yield from (_sparse_training(batch) for batch in (512, 4096) if batch * 26 * 128 <= largest_result_bytes)
    for series, (seeds, fanout) in itertools.product(_SKEWS, _SEEDS_AND_FANOUTS):
        if 4 * seeds * fanout <= largest_result_bytes:
            yield _sampled_batch(series, seeds, fanout)
    yield from sampling_sweep(largest_result_bytes)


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
    """A workload for each example of a user's op, against its reference. Examples that share a key give one."""
    workloads = [_example_workload(op, example) for example in op.examples]
    yield from {each.name: each for each in workloads}.values()
