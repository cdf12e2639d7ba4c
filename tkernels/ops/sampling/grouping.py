"""Splits a `FlatSample` by type, and numbers the nodes of each type from 0.

The sampler leaves nodes and edges in order of hop. They are reordered by type into one vector, which holds `nodes`,
`src`, `dst`, `edges` and `tree` end to end. That vector is then cut into a tensor for each field and type.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import NOTHING, new_output, new_vector
from tkernels.ops.sampling.ragged import positions_in
from tkernels.ops.sampling.rules import FlatSample, Int64Array, on_device


class GroupedSample(NamedTuple):
    """Each field has one tensor for each node type or edge type. `tree` is empty if the sample has no trees."""

    nodes: tuple[Tensor, ...]
    src: tuple[Tensor, ...]
    dst: tuple[Tensor, ...]
    edges: tuple[Tensor, ...]
    tree: tuple[Tensor, ...]


def grouped_by_type(sample: FlatSample, first_nodes: Int64Array) -> GroupedSample:
    """Split a sample by type. `first_nodes` is that of its `Rules`."""
    node_sizes = sample.node_counts.sum(0).tolist()
    edge_sizes = sample.edge_counts.sum(0).tolist()
    tree_sizes = [] if sample.tree is None else node_sizes
    joined = _ROUTES.without_kernels((sample, first_nodes))

    # Unlike views, these parts each have a version counter, so autograd does not take a write to one as a write to all.
    parts = joined.unsafe_split_with_sizes(node_sizes + 3 * edge_sizes + tree_sizes)
    fields = []
    for sizes in (node_sizes, edge_sizes, edge_sizes, edge_sizes, tree_sizes):
        fields.append(parts[: len(sizes)])
        parts = parts[len(sizes) :]
    return GroupedSample(*fields)


def _reorder_with_torch(sample: FlatSample, first_nodes: Int64Array) -> Tensor:
    totals = sample.node_counts.sum(0)
    node_order, first_id, first_position = _order_by_type(
        sample.node_counts, sample.nodes, first_nodes[:-1], totals.cumsum() - totals
    )
    (edge_order,) = _order_by_type(sample.edge_counts, sample.edges)

    # For each position in the flat sample, the node's position among those of its type.
    position_in_type = torch.empty_like(node_order).scatter_(0, node_order, positions_in(node_order) - first_position)
    fields = [
        sample.nodes[node_order] - first_id,
        position_in_type[sample.src[edge_order]],
        position_in_type[sample.dst[edge_order]],
        sample.edges[edge_order],
    ]
    if sample.tree is not None:
        fields.append(sample.tree[node_order])
    return torch.cat(fields)


def _order_by_type(counts: Int64Array, entries: Tensor, *values_by_type: Int64Array) -> tuple[Tensor, ...]:
    """The permutation that sorts `entries` by type, followed by each of `values_by_type` at each sorted entry.

    `counts[hop, type]` is the length of a run of `entries`. Whole runs move, so nothing needs to be compared.
    """
    # Transposing lists the runs in order of type.
    lengths = counts.T.ravel()
    old_starts = (counts.cumsum() - counts.ravel()).reshape(counts.shape).T.ravel()
    new_starts = lengths.cumsum() - lengths
    values_by_run = [values.repeat(len(counts)) for values in values_by_type]

    runs = on_device(np.stack([lengths, old_starts - new_starts, *values_by_run]), entries.device)
    run_of_entry = torch.repeat_interleave(runs[0], output_size=len(entries))
    shift, *values_by_entry = runs[1:, run_of_entry]
    return shift + positions_in(shift), *values_by_entry


def _reorder_on_cpu(sample: FlatSample, first_nodes: Int64Array) -> Tensor:
    vectors = [NOTHING if tensor is None else new_vector(tensor) for tensor in sample.tensors()]
    total = sum([length for _, length, _, _, _ in vectors])
    out = new_output(sample.nodes, (total,), torch.int64)
    group = loops("sampling.cpu", "grouping").group
    group(first_nodes, sample.node_counts, sample.edge_counts, *vectors, new_vector(out))
    return out


_ROUTES = Routes(name="grouping", reference=_reorder_with_torch, cpu=_reorder_on_cpu)
