"""The sampler that PyG's loaders call for each batch."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from tkernels.ops.sampling.graph import require_inside
from tkernels.ops.sampling.heterogeneous import Edges, induced_edges, sample_heterogeneous
from tkernels.ops.sampling.sample_neighbors import sample_neighbors
from tkernels.pyg.relations import EDGE, NODE, Relations
from tkernels.shapes.sampling import TEMPORAL_STRATEGIES, check_seeds, checked_fanouts


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """`torch_geometric.sampler.NeighborSampler`, with its arguments and outputs. It samples where the edges are.

    Each batch's random seed comes from torch's default CPU generator. `is_sorted` and `share_memory` change nothing:
    the edges are always indexed, and workers share that index.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: Any = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: str = "forward",
    ) -> None:
        if temporal_strategy not in TEMPORAL_STRATEGIES:
            raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {temporal_strategy!r}")
        if sample_direction not in ("forward", "backward"):
            raise ValueError(f"sample_direction must be 'forward' or 'backward', not {sample_direction!r}")
        self.subgraph_type = SubgraphType(subgraph_type if directed else "induced")
        self.is_hetero, self.is_temporal = isinstance(data, HeteroData), time_attr is not None
        self.replace, self.disjoint = replace, disjoint or self.is_temporal
        self.temporal_strategy = temporal_strategy if self.is_temporal else "uniform"
        self.sample_direction = sample_direction
        self.keep_orig_edges = False
        if self.subgraph_type is SubgraphType.induced and self.disjoint:
            raise NotImplementedError("subgraph_type='induced' is not served with disjoint or time_attr")
        self._relations = Relations(data, time_attr, weight_attr, backward=sample_direction == "backward")
        self.num_neighbors = num_neighbors

    @property
    def device(self) -> torch.device:
        return self._relations.device

    @property
    def num_neighbors(self) -> Any:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        if not isinstance(value, NumNeighbors):
            value = NumNeighbors(value if isinstance(value, dict) else list(checked_fanouts(value)))
        if isinstance(value.values, dict) and not self.is_hetero:
            raise ValueError("num_neighbors by edge type needs a HeteroData; for a Data, pass one list")
        # A copy, as `get_values` keeps its first answer whatever the edge types.
        by_type = NumNeighbors(value.values, value.default).get_values(list(self._relations.by_type))
        self._fanouts = {name: checked_fanouts(fanouts) for name, fanouts in by_type.items()}
        self._num_neighbors = value

    def sample_from_nodes(self, inputs: Any) -> Any:
        return self._finished(node_sample(inputs, self._sample))

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Any:
        """PyG keeps the links on the host and draws the negatives there, so they are the same on every device."""
        num_nodes: Any = self._relations.num_nodes if self.is_hetero else self._relations.num_nodes[NODE]
        node_time = self._node_time_on_host if self.is_hetero else self._node_time_on_host.get(NODE)
        return self._finished(edge_sample(inputs, self._sample, num_nodes, self.disjoint, node_time, neg_sampling))

    @cached_property
    def _node_time_on_host(self) -> dict[str, Tensor]:
        return {kind: time.cpu() for kind, time in self._relations.node_time.items()}

    def _finished(self, out: Any) -> Any:
        out.metadata = tuple(None if tensor is None else tensor.to(self.device) for tensor in out.metadata)
        if self.subgraph_type is SubgraphType.bidirectional:
            return out.to_bidirectional(keep_orig_edges=self.keep_orig_edges)
        return out

    def _sample(self, seeds: Any, seed_time: Any = None) -> Any:
        """`seeds` and `seed_time` are on the host: tensors for a `Data`, and dicts by node type for a `HeteroData`."""
        if isinstance(seeds, dict) != self.is_hetero:
            raise ValueError("the seeds need a type just if the sampler was built for a HeteroData")
        if self.is_temporal and seed_time is None:
            seed_time = self._own_times(seeds)
        return self._sample_typed(seeds, seed_time) if self.is_hetero else self._sample_plain(seeds, seed_time)

    def _own_times(self, seeds: Any) -> dict[str, Tensor] | None:
        """None for a `Data`, where `sample_neighbors` looks them up."""
        node_time = self._relations.node_time
        if untimed := [kind for kind in (seeds if self.is_hetero else [NODE]) if kind not in node_time]:
            which = f" of the type {untimed[0]!r}" if self.is_hetero else ""
            raise ValueError(f"time_attr gives the seeds{which} no time of their own, so input_time is needed")
        if not self.is_hetero:
            return None
        for kind, ids in seeds.items():
            require_inside(f"the seeds of type {kind!r}", ids, len(node_time[kind]), IndexError)
        return {kind: node_time[kind][ids] for kind, ids in seeds.items()}

    def _sample_plain(self, seeds: Tensor, seed_time: Tensor | None) -> Any:
        sample = sample_neighbors(
            self._relations.by_type[EDGE].graph,
            seeds.to(self.device),
            self._fanouts[EDGE],
            replace=self.replace,
            disjoint=self.disjoint,
            seed_time=None if seed_time is None else seed_time.to(self.device),
            temporal_strategy=self.temporal_strategy,
        )
        row, col, edge = self._edges(EDGE, {NODE: sample.nodes}, Edges(sample.src, sample.dst, sample.edges))
        counts = self._counts(sample.nodes_per_hop, sample.edges_per_hop)
        return SamplerOutput(node=sample.nodes, row=row, col=col, edge=edge, batch=sample.tree, **counts)

    def _sample_typed(self, seeds: dict[str, Tensor], seed_time: dict[str, Tensor] | None) -> Any:
        for kind, ids in seeds.items():
            if kind not in self._relations.num_nodes:
                raise ValueError(
                    f"the seeds' type {kind!r} is none of the node types {list(self._relations.num_nodes)}"
                )
            check_seeds(ids, None if seed_time is None else seed_time[kind])
        sample = sample_heterogeneous(
            self._relations.num_nodes,
            self._relations.by_type,
            self._on_device(seeds),
            self._fanouts,
            replace=self.replace,
            disjoint=self.disjoint,
            seed_time=None if seed_time is None else self._on_device(seed_time),
            temporal_strategy=self.temporal_strategy,
        )
        edges = {name: self._edges(name, sample.nodes, sampled) for name, sampled in sample.edges.items()}
        row, col, edge = ({name: columns[at] for name, columns in edges.items()} for at in range(3))
        counts = self._counts(sample.nodes_per_hop, sample.edges_per_hop)
        return HeteroSamplerOutput(node=sample.nodes, row=row, col=col, edge=edge, batch=sample.tree, **counts)

    def _on_device(self, by_type: dict[str, Tensor]) -> dict[str, Tensor]:
        return {kind: tensor.to(self.device, torch.int64) for kind, tensor in by_type.items()}

    def _edges(self, name: Hashable, nodes: dict[str, Tensor], sampled: Edges) -> Edges:
        """The batch's edges of one type, in the direction that they have in the data."""
        source, target, graph = self._relations.by_type[name]
        is_induced = self.subgraph_type is SubgraphType.induced
        src, dst, ids = induced_edges(graph, nodes[source], nodes[target]) if is_induced else sampled
        return Edges(dst, src, ids) if self.sample_direction == "backward" else Edges(src, dst, ids)

    def _counts(self, nodes_per_hop: Any, edges_per_hop: Any) -> dict[str, Any]:
        """Induced edges belong to no hop."""
        if self.subgraph_type is SubgraphType.induced:
            return {}
        return {"num_sampled_nodes": nodes_per_hop, "num_sampled_edges": edges_per_hop}
