"""Changing the edges of PyG's `SamplerOutput`, whose edge type is None, or of a `HeteroSamplerOutput`."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


def _get(out: Any, field: str, kind: Any) -> Any:
    values = getattr(out, field)
    return values.get(kind) if isinstance(values, dict) else values


def _put(out: Any, field: str, kind: Any, value: Any) -> None:
    setattr(out, field, value if kind is None else getattr(out, field) | {kind: value})


def edges_of(out: Any, name: Any) -> tuple[Tensor, Tensor]:
    """The positions of their sources and of their targets."""
    return _get(out, "row", name), _get(out, "col", name)


def select_edges(out: Any, name: Any, index: Tensor) -> None:
    for field in ("row", "col", "edge"):
        if (values := _get(out, field, name)) is not None:
            _put(out, field, name, values[index])


def drop_links(out: Any, name: Any, sources: Tensor, targets: Tensor) -> None:
    """Leave out every edge of this type from `sources[i]` to `targets[i]`, which are ids in the whole graph."""
    row, col = edges_of(out, name)
    if row is None or not len(row) or not len(sources):
        return
    # A pair is known by the ranks of its ids among the links', as the ids themselves may not fit in one number.
    of_edges, of_links = torch.zeros_like(row), torch.zeros_like(sources, dtype=torch.int64, device=row.device)
    for end, ids, positions in ((0, sources, row), (2, targets, col)):
        nodes = _get(out, "node", name and name[end])
        ascending = ids.to(nodes).sort().values
        rank = torch.searchsorted(ascending, nodes).clamp_(max=len(ids) - 1)
        of_edges = of_edges * (len(ids) + 1) + torch.where(ascending[rank] == nodes, rank, len(ids))[positions]
        of_links = of_links * (len(ids) + 1) + torch.searchsorted(ascending, ids.to(nodes))
    kept = torch.isin(of_edges, of_links, invert=True).nonzero()[:, 0]
    select_edges(out, name, kept)
    if (per_hop := _get(out, "num_sampled_edges", name)) is not None:
        ends = torch.searchsorted(kept, kept.new_tensor([0, *accumulate(per_hop)])).tolist()
        _put(out, "num_sampled_edges", name, [end - begin for begin, end in pairwise(ends)])
