"""The sampler that PyG's loaders call for each batch.

PyG's own `node_sample` and `edge_sample` turn a batch of nodes or links into seeds, and draw any negatives. They then
call `NeighborSampler._sample`, which runs `sample_typed` and puts its result into PyG's form.
"""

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
from tkernels.ops.sampling.hiding import Hidden
from tkernels.ops.sampling.indexing.checks import unwrapped
from tkernels.ops.sampling.sample_typed import TypedSample, check_typed_seeds, load_loops, sample_typed
from tkernels.pyg.labels import Labels
from tkernels.pyg.relations import EDGE, NODE, Relations
from tkernels.shapes.sampling import TEMPORAL_STRATEGIES, checked_fanouts


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """A drop-in for `torch_geometric.sampler.NeighborSampler`. It samples on the device that holds the edges.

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
        self.replace = replace
        self.disjoint = disjoint or self.is_temporal
        self.temporal_strategy = temporal_strategy if self.is_temporal else "uniform"
        self.sample_direction = sample_direction
        self.keep_orig_edges = False
        if self.subgraph_type is SubgraphType.induced and self.disjoint:
            raise NotImplementedError("subgraph_type='induced' is not served with disjoint or time_attr")

        relations = Relations(data, time_attr, weight_attr, backward=sample_direction == "backward")
        self._relations = relations
        self.is_hetero = relations.is_hetero
        self.num_neighbors = num_neighbors
        if self.device.type == "cpu" and current_backend() == "auto":
            # A loader may fork workers, and each of them would otherwise load the loops again in every epoch.
            load_loops(relations.graph)

        # These attributes describe the graph in the form that PyG's own sampler gives them.
        self.node_types: list[Any] = [None]
        self.edge_types: list[Any] = [None]
        if self.is_hetero:
            self.node_types = list(relations.num_nodes)
            self.edge_types = list(relations.graph.edge_types)
            if relations.is_backward:
                self.edge_types = [name[::-1] for name in self.edge_types]
        self.num_nodes = self._in_pygs_form(relations.num_nodes)
        self.node_time = self._in_pygs_form(relations.node_time)
        self.edge_time = self._in_pygs_form(_with_joined_names(relations.edge_time))
        self.edge_weight = self._in_pygs_form(_with_joined_names(relations.edge_weight))

    def _in_pygs_form(self, by_type: dict[Any, Any]) -> Any:
        """The dict itself for a `HeteroData`, and its one value for a `Data`. None if it is empty."""
        if not by_type:
            return None
        return by_type if self.is_hetero else next(iter(by_type.values()))

    @property
    def device(self) -> torch.device:
        """The device that holds the edges, and on which the sampler runs."""
        return self._relations.device

    @property
    def num_neighbors(self) -> Any:
        """The fanouts, as PyG's `NumNeighbors`. They may be replaced."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        if not isinstance(value, NumNeighbors):
            value = NumNeighbors(value if isinstance(value, dict) else list(checked_fanouts(value)))
        if isinstance(value.values, dict) and not self.is_hetero:
            raise ValueError("num_neighbors by edge type needs a HeteroData; for a Data, pass one list")

        # Ask a copy, because `get_values` caches its first answer, even if it is later given other edge types.
        graph = self._relations.graph
        by_type = NumNeighbors(value.values, value.default).get_values(list(graph.edge_types))
        fanouts = {name: checked_fanouts(of_type) for name, of_type in by_type.items()}
        hops = max(map(len, fanouts.values()), default=0)
        self._rules = graph.rules(fanouts, hops)
        self._num_neighbors = value

    def sample_from_nodes(self, inputs: Any) -> Any:
        """Sample around a batch of nodes."""
        return self._finished(node_sample(inputs, self._sample))

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None, *, excluded: Labels | None = None) -> Any:
        """Sample around a batch of links.

        PyG keeps the links on the host and draws the negatives there, so they are the same on every device.

        Args:
            excluded: From `labels_for`. The links' own edges are then left out of the sample.
        """
        if inputs.input_type:
            source_type, _, target_type = inputs.input_type
            for kind in (source_type, target_type):
                if kind not in self._relations.num_nodes:
                    raise ValueError(f"the links' type {inputs.input_type} needs the node type {kind!r}")

        def sample(seeds: Any, seed_time: Any) -> Any:
            if excluded is None:
                hidden = None
            elif self.is_temporal:
                hidden = excluded.of_each_tree(inputs, self._link_of_tree(inputs, neg_sampling))
            else:
                hidden = excluded.of_all_trees(inputs)
            return self._sample(seeds, seed_time, hidden)

        node_time = self._node_time_on_host if self.is_hetero else self._node_time_on_host.get(NODE)
        disjoint = self.disjoint or self.is_temporal
        return self._finished(edge_sample(inputs, sample, self.num_nodes, disjoint, node_time, neg_sampling))

    def labels_for(self, link_type: Any, reverse_types: list[Any], source: Any) -> Labels:
        """Build what `sample_from_edges` takes as `excluded`. `Labels` describes the arguments."""
        return Labels(self._relations, link_type, reverse_types, source)

    def _link_of_tree(self, inputs: Any, neg_sampling: Any) -> Tensor:
        """For each tree, the index of the link that its seed comes from, or -1.

        PyG's seeds are the links' sources and then their targets, each followed by its negatives. A triplet's negatives
        belong to its link. A binary negative is a link of its own, which has no edge to hide, and so gets -1.
        """
        links = torch.arange(len(inputs.row), device="cpu")
        sources = targets = links
        if neg_sampling is not None and neg_sampling.is_triplet():
            targets = links.repeat(1 + neg_sampling.amount)
        elif neg_sampling is not None:
            num_negatives = math.ceil(len(links) * neg_sampling.amount)
            sources = targets = pad(links, (0, num_negatives), value=-1)

        # `Hidden` numbers the trees in the order of their seeds' node types.
        source_type, _, target_type = inputs.input_type or EDGE
        order = self._relations.graph.node_types
        return torch.cat([sources, targets] if order[source_type] <= order[target_type] else [targets, sources])

    @cached_property
    def _node_time_on_host(self) -> dict[str, Tensor]:
        return {kind: time.cpu() for kind, time in self._relations.node_time.items()}

    def _finished(self, out: Any) -> Any:
        """Move the metadata that PyG made on the host to the sample's device, and add the reverse edges if asked."""
        out.metadata = tuple(None if tensor is None else tensor.to(self.device) for tensor in out.metadata)
        if self.subgraph_type is SubgraphType.bidirectional:
            return out.to_bidirectional(keep_orig_edges=self.keep_orig_edges)
        return out

    def _sample(self, seeds: Any, seed_time: Any = None, hidden: Hidden | None = None) -> Any:
        """Draw one sample. The seeds and their times are on the host: tensors for a `Data`, or dicts by node type."""
        if isinstance(seeds, dict) != self.is_hetero:
            raise ValueError("the seeds must have a type if, and only if, the sampler was built for a HeteroData")
        seeds = self._by_node_type(seeds)
        seed_time = self._times_of_seeds(seeds) if seed_time is None else self._by_node_type(seed_time)
        if seed_time is not None and not (self.is_temporal or self.is_hetero):
            raise ValueError("the seeds have times, but the sampler was built with no time_attr")

        sample = sample_typed(
            self._relations.graph,
            self._rules,
            seeds,
            replace=self.replace,
            disjoint=self.disjoint,
            seed_time=seed_time,
            temporal_strategy=self.temporal_strategy,
            induced=self.subgraph_type is SubgraphType.induced,
            hidden=hidden,
        )
        return self._as_sampler_output(sample)

    def _as_sampler_output(self, sample: TypedSample) -> Any:
        row, col = sample.src, sample.dst
        if self.sample_direction == "backward":  # Give the edges the direction that they have in the data.
            row, col = col, row
        node_fields: dict[str, Any] = {"node": sample.nodes, "batch": sample.tree}
        edge_fields: dict[str, Any] = {"row": row, "col": col, "edge": sample.edges}
        if self.subgraph_type is not SubgraphType.induced:  # Induced edges belong to no hop.
            node_fields["num_sampled_nodes"] = sample.nodes_per_hop
            edge_fields["num_sampled_edges"] = sample.edges_per_hop

        if self.is_hetero:
            return HeteroSamplerOutput(**node_fields, **edge_fields)
        return SamplerOutput(
            **{name: None if by_type is None else by_type[NODE] for name, by_type in node_fields.items()},
            **{name: by_type[EDGE] for name, by_type in edge_fields.items()},
        )

    def _by_node_type(self, given: Any) -> dict[str, Tensor]:
        """Seeds or their times, as a dict of plain tensors."""
        by_type = given if self.is_hetero else {NODE: given}
        # PyG's bidirectional sampler makes an empty frontier from an empty list, which gives it a float dtype.
        return {
            kind: unwrapped(tensor) if tensor.numel() else unwrapped(tensor).long() for kind, tensor in by_type.items()
        }

    def _times_of_seeds(self, seeds: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """The seeds' own times, for a batch that was given no `input_time`. None if the sampler has no times."""
        if not self.is_temporal:
            return None
        check_typed_seeds(self._relations.graph, seeds, seed_time=None)
        node_time = self._relations.node_time
        for kind in seeds:
            if kind not in node_time:
                which = f" of the type {kind!r}" if self.is_hetero else ""
                raise ValueError(f"time_attr gives the seeds{which} no time of their own, so input_time is needed")
        return {kind: node_time[kind][ids] for kind, ids in seeds.items()}


def _with_joined_names(by_edge_type: dict[Any, Tensor]) -> dict[str, Tensor]:
    """PyG's sampler keys the attributes of edges by strings, such as "author__writes__paper"."""
    return {"__".join(name): values for name, values in by_edge_type.items()}
