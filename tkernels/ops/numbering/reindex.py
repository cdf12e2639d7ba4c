"""Local numbers for a sampled subgraph.

The op takes lists, and gives `(src, dst, nodes padded with zeros, num_nodes)`.
On bad counts or ids the kernels give `num_nodes = -1`, or with `asserts` a
device assert; the reference raises, or with `asserts` off the CPU asserts too, and so never waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.arguments import check_one_device
from tkernels.core.declaration import SweepPoint
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.space import Config
from tkernels.language.launching import temporary
from tkernels.ops.numbering import by_sorting, numbering_kernels
from tkernels.ops.numbering import on_cpu as cpu
from tkernels.ops.numbering.factorize import padded, random_ids
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.shapes import TensorMeta
from tkernels.shapes.graphs import check_buffers

MAX_EDGE_TYPES = 63

Tensors = Sequence[Tensor]
PerEdgeType = Tensor | Tensors
Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def _meta(
    x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool
) -> tuple[TensorMeta, ...]:
    outputs = shapes.reindex_padded(x, neighbors, counts)
    if x.shape[0] == 0 and (edges := outputs[0].shape[0]) > 0:
        raise ValueError(f"count must sum to the number of neighbors, {edges}, but x has no seeds")
    if buffer is not None and not buffer.is_contiguous():
        raise ValueError("index_buffer must be contiguous")
    return outputs


def _check_counts(count: Tensor, neighbors: Tensors, asserts: bool) -> None:
    per_type = count.tensor_split(len(neighbors)) if len(neighbors) > 1 else [count]
    for edge_type, (counts, ids) in enumerate(zip(per_type, neighbors, strict=True)):
        edges = ids.shape[0]
        if counts.shape[0] == 0:
            continue
        (least, most), total = counts.aminmax(), counts.sum()
        if asserts:
            is_valid = (least >= 0) & (most <= edges) & (total == edges)
            torch_internals.assert_on_device(is_valid, "count is negative or does not sum to the number of neighbors")
            continue
        whose = f" of edge type {edge_type}" if len(neighbors) > 1 else ""
        if int(least) < 0:
            raise ValueError(f"count{whose} must not be negative, but holds {int(least)}")
        if int(most) > edges or int(total) != edges:
            exact = sum(counts.tolist())
            raise ValueError(f"count{whose} must sum to the number of neighbors, {edges}, but sums to {exact}")


def _check_ids_fit(ids: Tensor, buffer: Tensor) -> None:
    for extreme in map(int, ids.aminmax() if ids.shape[0] else ()):
        if not 0 <= extreme < buffer.shape[0]:
            raise ValueError(
                f"id {extreme} is outside value_buffer and index_buffer, whose length is {buffer.shape[0]}"
            )


def _joined(vectors: Tensors) -> Tensor:
    return torch.cat(list(vectors)) if len(vectors) > 1 else vectors[0]


def _reference(x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Outputs:
    count = _joined(counts)
    _check_counts(count, neighbors, asserts and not x.is_cpu)
    ids = _joined(neighbors)
    if buffer is not None:
        _check_ids_fit(x, buffer)
        _check_ids_fit(ids, buffer)
    seed_codes, src, nodes, num_nodes = by_sorting.number(x, ids)
    if count.shape[0] > x.shape[0]:
        seed_codes = seed_codes.repeat(count.shape[0] // x.shape[0])
    return src, seed_codes.repeat_interleave(count, output_size=src.shape[0]), nodes, num_nodes


def _on_cpu(x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Any:
    """`reindex` gets no padding, whose pages are then never touched. For bad input the reference names the cause."""
    if (numbered := cpu.reindex(x, neighbors, _joined(counts), buffer)) is None:
        return None
    src, dst, nodes, found = numbered
    return (src, dst, *cpu.padded(nodes, found)) if asserts else (src, dst, nodes.resize_(found), found)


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
    draw, dtype = Draw(device, seed), dtype_named(key["dtype"])
    seeds, edges = size_in(key, "seeds"), size_in(key, "edges")
    ids, buffer = random_ids(draw, seeds + edges, dtype), None
    if key["layout"] == "buffer":
        buffer = torch.full((16 * len(ids) + 1,), -1, dtype=torch.int32, device=device)
        ids = ids % len(buffer)
    count = torch.bincount(draw.indices((edges,), seeds), minlength=seeds).int()
    return ids[:seeds].clone(), [ids[seeds:].clone()], [count], buffer, False


def _bytes_moved(x: Tensor, neighbors: Tensors, counts: Tensors, *_: object) -> int:
    return 2 * x.nbytes + 4 * sum([ids.nbytes for ids in neighbors]) + sum([count.nbytes for count in counts])


def _launch(
    config: Config,
    out: Outputs,
    x: Tensor,
    neighbors: Tensors,
    counts: Tensors,
    buffer: Tensor | None,
    asserts: bool,
) -> None:
    if len({count.dtype for count in counts}) > 1:
        counts = [temporary(count.long()) for count in counts]
    try:
        numbering_kernels.launch_numbering(config, out, [x, *neighbors], x.shape[0], counts, buffer, asserts)
    except BaseException:
        # Stopped between the launch that marks the buffer and the one that restores it.
        if buffer is not None:
            buffer.data.fill_(-1)
        raise


def _listed(value: PerEdgeType) -> Sequence[Tensor]:
    return value if isinstance(value, (list, tuple)) else [value]  # type: ignore[list-item]


def as_op(function: Any, x: Tensor, neighbors: Tensors, counts: Tensors, buffer: Tensor | None, asserts: bool) -> Any:
    src, dst, nodes = function(x, neighbors, counts, value_buffer=buffer, index_buffer=buffer)
    return src, dst, *padded(nodes, len(x) + len(src))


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
        neighbors: The first seed's neighbours, then the second's, and so on; or a list with one such per edge type.
        count: How many neighbours each seed has; or one such per edge type, as a list or end to end.
        value_buffer: With `index_buffer`, replaces the hash table. Both are int32, longer than the largest id, and
            hold -1 before the call and after it.
        index_buffer: See `value_buffer`. Two calls must not use one buffer at the same time.
    """
    check_buffers(value_buffer, index_buffer)
    if value_buffer is not None and isinstance(x, Tensor):
        check_one_device("reindex", [x, value_buffer])
    args = (x, _listed(neighbors), _listed(count), index_buffer, False)
    src, dst, nodes, found = reindex_op.dispatch(args)
    if (num_nodes := int(found)) < 0:
        # The reference names what is wrong. If that was only a buffer not left at -1, it has the right answer.
        src, dst, nodes, found = reindex_op.run_reference(*args)
        num_nodes = int(found)
    return src, dst, nodes if num_nodes == nodes.shape[0] else nodes[:num_nodes]


@bridge.traced_as_torch_op
def reindex_padded(x: Tensor, neighbors: PerEdgeType, count: PerEdgeType) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`reindex` with no host sync, for CUDA graphs: `(src, dst, nodes, num_nodes)`.

    `nodes` has `len(x) + len(neighbors)` entries, zeros after the first `num_nodes`. On a GPU, bad counts are a device
    assert.
    """
    outputs: Outputs = reindex_op.dispatch((x, _listed(neighbors), _listed(count), None, True))
    return outputs


_SWEPT_NODES = 2_400_000


def _mildly_skewed(draw: Draw, count: int, below: int) -> Tensor:
    return (torch.rand(count, dtype=torch.float64, device=draw.device, generator=draw.generator) ** 3 * below).long()


def _swept(skewed: Callable[[Draw, int, int], Tensor], seeds: int, fanout: int, draw: Draw) -> Tensors:
    nodes = draw.values((_SWEPT_NODES,), torch.int64)
    count = torch.full((seeds,), fanout, dtype=torch.int32, device=draw.device)
    return nodes[:seeds].clone(), nodes[skewed(draw, seeds * fanout, _SWEPT_NODES)], count


reindex_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="reindex",
        fusable=True,
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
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
        # What numbering costs depends on how many of the ids are distinct, so it is swept at two skews.
        sweep=[
            SweepPoint(
                f"{series}, {seeds:,} seeds x {fanout}",
                f"{law} draws from 2.4M random int64 ids",
                4 * seeds * fanout,
                reindex,
                partial(_swept, skewed, seeds, fanout),
            )
            for series, law, skewed in (
                ("reindex", "Zipf", Draw.skewed_indices),
                ("reindex at a mild skew", "Cubed uniform", _mildly_skewed),
            )
            for seeds, fanout in ((1024, 10), (10_000, 15), (100_000, 10), (1_000_000, 10))
        ],
    ),
)
# The buffers end as they began, so the entry is declared as one that mutates nothing.
reindex_op.serves(
    reindex,
    torch_op=bridge.TorchOp(
        "reindex(Tensor x, Tensor[] neighbors, Tensor[] count, *, Tensor? value_buffer=None,"
        " Tensor? index_buffer=None) -> (Tensor, Tensor, Tensor)",
        rule=shapes.reindex,
        waits=True,
    ),
    checked_as=as_op,
)
reindex_op.serves(
    reindex_padded,
    torch_op=bridge.TorchOp(
        "reindex_padded(Tensor x, Tensor[] neighbors, Tensor[] count) -> (Tensor, Tensor, Tensor, Tensor)",
        rule=shapes.reindex_padded,
    ),
    checked_as=lambda function, *args: function(*args[:3]),
)
