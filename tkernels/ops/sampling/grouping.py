"""From a sample in order of hop to one in order of type, in which each node type is numbered apart."""

import numpy as np
import torch
from torch import Tensor

from tkernels.core.dispatch import Routes
from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import NOTHING, new_output, new_vector
from tkernels.ops.sampling.ragged import positions_in
from tkernels.ops.sampling.rules import Found, Table, on_device


def _by_type(counts: Table, like: Tensor, *of_types: Table) -> tuple[Tensor, ...]:
    """For each entry, in order of type: where it is in order of hop, and its type's value in each of `of_types`."""
    sizes, begins = counts.T.ravel(), (counts.cumsum() - counts.ravel()).reshape(counts.shape).T.ravel()
    of_runs = [sizes, begins - sizes.cumsum() + sizes, *[values.repeat(len(counts)) for values in of_types]]
    table = on_device(np.stack(of_runs), like.device)
    shift, *values = table[1:, torch.repeat_interleave(table[0], output_size=len(like))]
    return shift + positions_in(shift), *values


def _with_torch(found: Found, first_nodes: Table) -> Tensor:
    totals = found.node_counts.sum(0)
    nodes, first_id, first_position = _by_type(
        found.node_counts, found.nodes, first_nodes[:-1], totals.cumsum() - totals
    )
    (edges,) = _by_type(found.edge_counts, found.edges)
    within_type = torch.empty_like(nodes).scatter_(0, nodes, positions_in(nodes) - first_position)
    parts = [found.nodes[nodes] - first_id, within_type[found.src[edges]], within_type[found.dst[edges]]]
    return torch.cat([*parts, found.edges[edges], *([] if found.tree is None else [found.tree[nodes]])])


def _on_cpu(found: Found, first_nodes: Table) -> Tensor:
    vectors = [NOTHING if tensor is None else new_vector(tensor) for tensor in found[:5]]
    out = new_output(found.nodes, (sum([vector[1] for vector in vectors]),), torch.int64)
    loops("sampling.cpu", "grouping").group(
        first_nodes, found.node_counts, found.edge_counts, *vectors, new_vector(out)
    )
    return out


_ROUTES = Routes(name="grouping", reference=_with_torch, cpu=_on_cpu)


def grouped_by_type(found: Found, first_nodes: Table) -> list[tuple[Tensor, ...]]:
    """`nodes`, `src`, `dst`, `edges` and `tree`, each as a tensor for each type. Without trees the last is empty."""
    nodes, edges = found.node_counts.sum(0).tolist(), found.edge_counts.sum(0).tolist()
    fields: list[list[int]] = [nodes, edges, edges, edges, [] if found.tree is None else nodes]
    whole = _ROUTES.without_kernels((found, first_nodes))
    # Unlike views, these count their writes apart, so that changing one does not upset autograd about another.
    parts, grouped = whole.unsafe_split_with_sizes([size for sizes in fields for size in sizes]), []
    for sizes in fields:
        grouped.append(parts[: len(sizes)])
        parts = parts[len(sizes) :]
    return grouped
