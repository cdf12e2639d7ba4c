"""`tkernels.reindex` and `tkernels.reindex_padded`, which number a sampled subgraph's nodes from 0, and their op.

The op takes the seeds `x`, a list of neighbour vectors, a list of count vectors, an optional `buffer` that replaces
the hash table, and the flag `asserts`. It gives `(src, dst, nodes, num_nodes)`, where `nodes` is padded with zeros.

`asserts` chooses how bad counts or ids are reported:

- It is false for `reindex`, which waits for the device anyway. The kernels set `num_nodes` to -1, and the reference
  raises.
- It is true for `reindex_padded`, which must never wait. On a GPU, both the kernels and the reference then assert on
  the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.arguments import are_plain_on_cpu, check_one_device
from tkernels.core.context import current_context
from tkernels.core.declaration import SweepPoint
from tkernels.core.dispatch import skips_kernels
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.language.launching import temporary
from tkernels.ops.numbering import by_sorting, numbering_kernels, on_cpu
from tkernels.ops.numbering.factorize import as_op_outputs, random_ids
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.shapes import TensorMeta
from tkernels.shapes.graphs import MAX_IDS, check_buffers
from tkernels.shapes.sizes import INDEX_DTYPES

MAX_EDGE_TYPES = 63

Tensors = Sequence[Tensor]
PerEdgeType = Tensor | Tensors
Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


@bridge.traced_as_torch_op
def reindex(
    x: Tensor,
    neighbors: PerEdgeType,
    count: PerEdgeType,
    *,
    value_buffer: Tensor | None = None,
    index_buffer: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Number a sampled subgraph's nodes from 0, and return `(src, dst, nodes)`. One host sync.

    `nodes` is `x`, then the new neighbours in order of first appearance. Edge e runs from `nodes[src[e]]`, which is
    `neighbors[e]`, to `nodes[dst[e]]`, the seed that it was sampled for.

    Args:
        x: The seeds' ids, int32 or int64. Every value is a legal id, and repeated seeds merge.
        neighbors: The first seed's neighbours, then the second's, and so on. With several edge types, a list that has
            such a vector for each.
        count: How many neighbours each seed has. With several edge types, a list that has such a vector for each, or
            those vectors concatenated.
        value_buffer: With `index_buffer`, replaces the hash table. Both are int32, longer than the largest id, and
            hold -1 before the call and after it.
        index_buffer: See `value_buffer`. Two calls must not use one buffer at the same time.
    """
    if value_buffer is None and index_buffer is None and _is_plain_cpu_call(x, neighbors, count):
        numbered = on_cpu.reindex_one_type(x, neighbors, count)  # type: ignore[arg-type]
        if numbered is not None:
            return numbered

    check_buffers(value_buffer, index_buffer)
    if value_buffer is not None and isinstance(x, Tensor):
        check_one_device("reindex", [x, value_buffer])

    asserts = False
    args = (x, _listed(neighbors), _listed(count), index_buffer, asserts)
    src, dst, nodes, found = reindex_op.dispatch(args)
    num_nodes = int(found)
    if num_nodes < 0:
        # The kernels met bad input, and the reference raises with the cause. If the only fault was a buffer that did
        # not hold -1, the reference gives the right answer instead.
        src, dst, nodes, found = reindex_op.run_reference(*args)
        num_nodes = int(found)

    if num_nodes != nodes.shape[0]:
        nodes = nodes[:num_nodes]
    return src, dst, nodes


@bridge.traced_as_torch_op
def reindex_padded(x: Tensor, neighbors: PerEdgeType, count: PerEdgeType) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`reindex` with no host sync, for CUDA graphs: `(src, dst, nodes, num_nodes)`.

    `nodes` has `len(x) + len(neighbors)` entries, zeros after the first `num_nodes`. On a GPU, bad counts are a device
    assert.
    """
    buffer, asserts = None, True
    outputs: Outputs = reindex_op.dispatch((x, _listed(neighbors), _listed(count), buffer, asserts))
    return outputs


def _is_plain_cpu_call(x: Tensor, neighbors: PerEdgeType, count: PerEdgeType) -> bool:
    """A quick test for a valid call of one edge type that the op would give to its CPU loop.

    For a mini-batch, the op's own checks and routing would take a third of the time.
    """
    context = current_context()
    if type(neighbors) is not Tensor or type(count) is not Tensor or not are_plain_on_cpu((x, neighbors, count)):
        return False
    return (
        context.backend == "auto"
        and skips_kernels(context, (x,))
        and x.dtype is neighbors.dtype
        and x.dtype in INDEX_DTYPES
        and count.dtype in INDEX_DTYPES
        and x.ndim == neighbors.ndim == count.ndim == 1
        and 0 < x.numel() == count.numel() <= MAX_IDS - neighbors.numel()
    )


def _listed(value: PerEdgeType) -> Sequence[Tensor]:
    return value if isinstance(value, (list, tuple)) else [value]  # type: ignore[list-item]


# What the op computes


def _meta(
    x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool
) -> tuple[TensorMeta, ...]:
    outputs = shapes.reindex_padded(x, neighbors, counts)
    edges = outputs[0].shape[0]
    if x.shape[0] == 0 and edges > 0:
        raise ValueError(f"count must sum to the number of neighbors, {edges}, but x has no seeds")
    if buffer is not None and not buffer.is_contiguous():
        raise ValueError("index_buffer must be contiguous")
    return outputs


def _reference(x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Outputs:
    """It does not need the buffer, but it refuses the ids that would not fit in it, as the other routes do."""
    count = _concatenated(counts)
    _check_counts(count, neighbors, on_device=asserts and not x.is_cpu)
    ids = _concatenated(neighbors)
    if buffer is not None:
        _check_ids_fit(x, buffer)
        _check_ids_fit(ids, buffer)

    seed_codes, src, nodes, num_nodes = by_sorting.number(x, ids)
    if count.shape[0] > x.shape[0]:  # There are several edge types, and each has a count for every seed.
        seed_codes = seed_codes.repeat(count.shape[0] // x.shape[0])
    dst = seed_codes.repeat_interleave(count, output_size=src.shape[0])
    return src, dst, nodes, num_nodes


def _on_cpu(x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Any:
    numbered = on_cpu.reindex(x, neighbors, _concatenated(counts), buffer)
    if numbered is None:  # The input is bad. The reference will raise with the cause.
        return None

    src, dst, nodes, found = numbered
    if not asserts:  # `reindex` would cut the padding off, so its pages are never touched.
        return src, dst, nodes.resize_(found), found
    nodes[found:] = 0
    return src, dst, nodes, nodes.new_full((), found)


def _concatenated(vectors: Tensors) -> Tensor:
    return torch.cat(list(vectors)) if len(vectors) > 1 else vectors[0]


def _check_counts(count: Tensor, neighbors: Tensors, *, on_device: bool) -> None:
    """The counts of each edge type must not be negative, and must sum to its number of neighbours."""
    has_several_types = len(neighbors) > 1
    counts_by_type = count.tensor_split(len(neighbors)) if has_several_types else [count]
    for edge_type, (counts, ids) in enumerate(zip(counts_by_type, neighbors, strict=True)):
        if counts.shape[0] == 0:
            continue
        edges = ids.shape[0]
        least, most = counts.aminmax()  # `most` exposes huge counts whose sum overflows to the right total.
        total = counts.sum()
        if on_device:
            is_valid = (least >= 0) & (most <= edges) & (total == edges)
            torch_internals.assert_on_device(is_valid, "count is negative or does not sum to the number of neighbors")
            continue

        name = f"count of edge type {edge_type}" if has_several_types else "count"
        if int(least) < 0:
            raise ValueError(f"{name} must not be negative, but holds {int(least)}")
        if int(most) > edges or int(total) != edges:
            exact_total = sum(counts.tolist())
            raise ValueError(f"{name} must sum to the number of neighbors, {edges}, but sums to {exact_total}")


def _check_ids_fit(ids: Tensor, buffer: Tensor) -> None:
    if not ids.shape[0]:
        return
    length = buffer.shape[0]
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < length:
            raise ValueError(f"id {extreme} is outside value_buffer and index_buffer, whose length is {length}")


# The launch


def _launch(
    config: Config,
    out: Outputs,
    x: Tensor,
    neighbors: Tensors,
    counts: Tensors,
    buffer: Tensor | None,
    asserts: bool,
) -> None:
    if len({count.dtype for count in counts}) > 1:  # The kernels read all counts as one dtype.
        counts = [temporary(count.long()) for count in counts]

    src, dst, nodes, num_nodes = out
    try:
        numbering_kernels.launch_numbering(
            config,
            [x, *neighbors],
            codes=src,
            dst=dst,
            uniques=nodes,
            found=num_nodes,
            seeds=x.shape[0],
            counts=counts,
            buffer=buffer,
            asserts=asserts,
        )
    except BaseException:
        # The error may have come between the launch that writes to the buffer and the one that restores it.
        if buffer is not None:
            buffer.data.fill_(-1)
        raise


# Routing and tuning


def _unsupported(x: Tensor, neighbors: Tensors, counts: Tensors, *_: object) -> str | None:
    if max(len(neighbors), len(counts)) > MAX_EDGE_TYPES:
        return f"there are more than {MAX_EDGE_TYPES} edge types"
    return None


def _key(x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Key:
    return {
        "dtype": dtype_name(x.dtype),
        "layout": "hash" if buffer is None else "buffer",
        "seeds": bucket(x.shape[0]),
        "edges": bucket(sum([ids.shape[0] for ids in neighbors])),
    }


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[object, ...]:
    """Random arguments that have this key, for tuning and checking. They have one edge type."""
    draw = Draw(device, seed)
    seeds = size_in(key, "seeds")
    edges = size_in(key, "edges")
    ids = random_ids(draw, seeds + edges, dtype_named(key["dtype"]))

    buffer = None
    if key["layout"] == "buffer":
        buffer = torch.full((16 * len(ids) + 1,), -1, dtype=torch.int32, device=device)
        ids = ids % len(buffer)

    count = torch.bincount(draw.indices((edges,), seeds), minlength=seeds).int()
    asserts = False
    return ids[:seeds].clone(), [ids[seeds:].clone()], [count], buffer, asserts


def _bytes_moved(x: Tensor, neighbors: Tensors, counts: Tensors, *_: object) -> int:
    """Each id is read, and has an entry in `nodes`. A neighbour also has one in `src` and one in `dst`."""
    neighbor_bytes = sum([ids.nbytes for ids in neighbors])
    count_bytes = sum([count.nbytes for count in counts])
    return 2 * x.nbytes + 4 * neighbor_bytes + count_bytes


_SWEPT_NODES = 2_400_000
_SWEPT_SEEDS_AND_FANOUTS = ((1024, 10), (10_000, 15), (100_000, 10), (1_000_000, 10))

# `(draw, count, below)` to `count` random indices below `below`.
_DrawIndices = Callable[[Draw, int, int], Tensor]


def _mildly_skewed_indices(draw: Draw, count: int, below: int) -> Tensor:
    uniform = torch.rand(count, dtype=torch.float64, device=draw.device, generator=draw.generator)
    return (uniform**3 * below).long()


def _swept_arguments(draw_indices: _DrawIndices, seeds: int, fanout: int, draw: Draw) -> Tensors:
    nodes = draw.values((_SWEPT_NODES,), torch.int64)
    neighbors = nodes[draw_indices(draw, seeds * fanout, _SWEPT_NODES)]
    count = torch.full((seeds,), fanout, dtype=torch.int32, device=draw.device)
    return nodes[:seeds].clone(), neighbors, count


def _sweep(name: str, distribution: str, draw_indices: _DrawIndices) -> list[SweepPoint]:
    return [
        SweepPoint(
            name=f"{name}, {seeds:,} seeds x {fanout}",
            shapes=f"{distribution} draws from 2.4M random int64 ids",
            result_bytes=4 * seeds * fanout,
            function=reindex,
            arguments=partial(_swept_arguments, draw_indices, seeds, fanout),
        )
        for seeds, fanout in _SWEPT_SEEDS_AND_FANOUTS
    ]


# The declaration


def call_as_op(
    function: Any, x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool
) -> Any:
    """How `check` calls `reindex`, or a function like it, so that it can compare the result with the op's."""
    src, dst, nodes = function(x, neighbors, counts, value_buffer=buffer, index_buffer=buffer)
    return src, dst, *as_op_outputs(nodes, len(x) + len(src))


def _padded_as_op(function: Any, x: Tensor, neighbors: Tensors, counts: Tensors, *_: object) -> Any:
    """How `check` calls `reindex_padded`, whose result already has the op's form."""
    return function(x, neighbors, counts)


reindex_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="reindex",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        fusable=True,
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        unsupported=_unsupported,
        examples=[
            {"dtype": "int64", "layout": "hash", "seeds": 2**16, "edges": 2**20},
            {"dtype": "int32", "layout": "buffer", "seeds": 2**14, "edges": 2**18},
        ],
        # The cost of numbering depends on how many of the ids are distinct, so it is swept at two skews.
        sweep=[
            *_sweep("reindex", distribution="Zipf", draw_indices=Draw.skewed_indices),
            *_sweep("reindex at a mild skew", distribution="Cubed uniform", draw_indices=_mildly_skewed_indices),
        ],
    ),
)
reindex_op.serves(
    reindex,
    checked_as=call_as_op,
    torch_op=bridge.TorchOp(
        # The buffers end as they began, so the schema does not mark them as mutated.
        "reindex(Tensor x, Tensor[] neighbors, Tensor[] count, *, Tensor? value_buffer=None,"
        " Tensor? index_buffer=None) -> (Tensor, Tensor, Tensor)",
        rule=shapes.reindex,
        waits=True,
    ),
)
reindex_op.serves(
    reindex_padded,
    checked_as=_padded_as_op,
    torch_op=bridge.TorchOp(
        "reindex_padded(Tensor x, Tensor[] neighbors, Tensor[] count) -> (Tensor, Tensor, Tensor, Tensor)",
        rule=shapes.reindex_padded,
    ),
)
