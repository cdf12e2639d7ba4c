"""The sampler that PyG's loaders call for each batch."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from tkernels.core.context import current_backend
from tkernels.ops.sampling.graph import unwrapped
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.sample_typed import check_typed_seeds, load_loops, sample_typed
from tkernels.pyg.labels import Labels
from tkernels.pyg.relations import EDGE, NODE, Relations
from tkernels.shapes.sampling import TEMPORAL_STRATEGIES, checked_fanouts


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
        self.is_temporal = time_attr is not None
        self.replace, self.disjoint = replace, disjoint or self.is_temporal
        self.temporal_strategy = temporal_strategy if self.is_temporal else "uniform"
        self.sample_direction = sample_direction
        self.keep_orig_edges = False
        if self.subgraph_type is SubgraphType.induced and self.disjoint:
            raise NotImplementedError("subgraph_type='induced' is not served with disjoint or time_attr")
        self._relations = relations = Relations(data, time_attr, weight_attr, sample_direction == "backward")
        self.is_hetero, self.num_neighbors = relations.is_hetero, num_neighbors
        if self.device.type == "cpu" and current_backend() == "auto":
            load_loops(relations.graph)  # Any loader may fork workers, which would each load them in every epoch.

        def as_in_pyg(by_type: dict[Any, Any]) -> Any:
            return (by_type or None) if self.is_hetero else next(iter(by_type.values()), None)

        names: list[Any] = list(relations.graph.edge_types)
        self.node_types = list(relations.num_nodes) if self.is_hetero else [None]
        self.edge_types = [name[::-1] if sample_direction == "backward" else name for name in names]
        self.edge_types = self.edge_types if self.is_hetero else [None]
        self.num_nodes, self.node_time = as_in_pyg(relations.num_nodes), as_in_pyg(relations.node_time)
        self.edge_time, self.edge_weight = (
            as_in_pyg({"__".join(name): values for name, values in by_type.items()})
            for by_type in (relations.edge_time, relations.edge_weight)
        )

    def labels_for(self, link_type: Any, reverse_types: list[Any], source: Any) -> Labels:
        """What `sample_from_edges` takes as `excluded`."""
        return Labels(self._relations, link_type, reverse_types, source)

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
        by_type = NumNeighbors(value.values, value.default).get_values(list(self._relations.graph.edge_types))
        fanouts = {name: checked_fanouts(of_type) for name, of_type in by_type.items()}
        self._rules = self._relations.graph.rules(fanouts, max(map(len, fanouts.values()), default=0))
        self._num_neighbors = value

    def sample_from_nodes(self, inputs: Any) -> Any:
        return self._finished(node_sample(inputs, self._sample))

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None, *, excluded: Labels | None = None) -> Any:
        """PyG keeps the links on the host and draws the negatives there, so they are the same on every device."""
        if unknown := [kind for kind in (inputs.input_type or ())[::2] if kind not in self._relations.num_nodes]:
            raise ValueError(f"the links' type {inputs.input_type} needs the node type {unknown[0]!r}")

        def sample(seeds: Any, seed_time: Any) -> Any:
            if excluded is None:
                return self._sample(seeds, seed_time)
            if not self.is_temporal:
                return self._sample(seeds, seed_time, excluded.of_all_trees(inputs))
            return self._sample(
                seeds, seed_time, excluded.of_each_tree(inputs, self._link_of_tree(inputs, neg_sampling))
            )

        node_time = self._node_time_on_host if self.is_hetero else self._node_time_on_host.get(NODE)
        disjoint = self.disjoint or self.is_temporal
        return self._finished(edge_sample(inputs, sample, self.num_nodes, disjoint, node_time, neg_sampling))

    def _link_of_tree(self, inputs: Any, neg_sampling: Any) -> Tensor:
        """PyG's seeds are the links' sources and then their targets, each followed by its negatives.

        A triplet's negatives belong to its link. A binary negative is a link of its own, which is not in the graph.
        """
        sources = targets = links = torch.arange(len(inputs.row), device="cpu")
        if neg_sampling is not None and neg_sampling.is_triplet():
            targets = links.repeat(1 + neg_sampling.amount)
        elif neg_sampling is not None:
            sources = targets = pad(links, (0, math.ceil(len(links) * neg_sampling.amount)), value=-1)
        source_type, _, target_type = inputs.input_type or EDGE
        order = self._relations.graph.node_types
        return torch.cat([sources, targets] if order[source_type] <= order[target_type] else [targets, sources])

    @cached_property
    def _node_time_on_host(self) -> dict[str, Tensor]:
        return {kind: time.cpu() for kind, time in self._relations.node_time.items()}

    def _finished(self, out: Any) -> Any:
        out.metadata = tuple(None if tensor is None else tensor.to(self.device) for tensor in out.metadata)
        if self.subgraph_type is SubgraphType.bidirectional:
            return out.to_bidirectional(keep_orig_edges=self.keep_orig_edges)
        return out

    def _sample(self, seeds: Any, seed_time: Any = None, hidden: Hidden | None = None) -> Any:
        """`seeds` and `seed_time` are on the host: tensors for a `Data`, and dicts by node type for a `HeteroData`."""
        if isinstance(seeds, dict) != self.is_hetero:
            raise ValueError("the seeds need a type just if the sampler was built for a HeteroData")
        seeds = self._by_type(seeds)
        seed_time = self._own_times(seeds) if seed_time is None else self._by_type(seed_time)
        if seed_time is not None and not (self.is_temporal or self.is_hetero):
            raise ValueError("the seeds have times, but the sampler was built with no time_attr")
        is_induced = self.subgraph_type is SubgraphType.induced
        nodes, row, col, edges, nodes_per_hop, edges_per_hop, tree = sample_typed(
            self._relations.graph,
            self._rules,
            seeds,
            replace=self.replace,
            disjoint=self.disjoint,
            seed_time=seed_time,
            temporal_strategy=self.temporal_strategy,
            induced=is_induced,
            hidden=hidden,
        )
        if self.sample_direction == "backward":  # The edges get the direction that they have in the data.
            row, col = col, row
        fields: dict[str, Any] = {"node": nodes, "row": row, "col": col, "edge": edges, "batch": tree}
        if not is_induced:  # Induced edges belong to no hop.
            fields |= {"num_sampled_nodes": nodes_per_hop, "num_sampled_edges": edges_per_hop}
        if self.is_hetero:
            return HeteroSamplerOutput(**fields)
        return SamplerOutput(**{name: field and field.get(NODE, field.get(EDGE)) for name, field in fields.items()})

    def _by_type(self, given: Any) -> dict[str, Tensor]:
        """PyG's bidirectional sampler makes an empty frontier from an empty list, which gives floats."""
        by_type = given if self.is_hetero else {NODE: given}
        return {
            kind: unwrapped(tensor) if tensor.numel() else unwrapped(tensor).long() for kind, tensor in by_type.items()
        }

    def _own_times(self, seeds: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if not self.is_temporal:
            return None
        check_typed_seeds(self._relations.graph, seeds, None)
        if untimed := [kind for kind in seeds if kind not in self._relations.node_time]:
            which = f" of the type {untimed[0]!r}" if self.is_hetero else ""
            raise ValueError(f"time_attr gives the seeds{which} no time of their own, so input_time is needed")
        return {kind: self._relations.node_time[kind][ids] for kind, ids in seeds.items()}
