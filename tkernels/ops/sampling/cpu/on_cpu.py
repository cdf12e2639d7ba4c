"""Neighbour sampling on CPU tensors. Each function gives None for bad input, which the reference then names."""

import numpy as np
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import NOTHING, Vector, new_vector, part, vector
from tkernels.ops.numbering.tables import SALT, new_table
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.rules import Found, Rules, plain_rules
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.graphs import MAX_IDS

# A table with a slot for every node of the graph beats hashing, and is used while it has at most this many for each id.
_DIRECT_SLOTS_PER_ID = 8
_NO_TABLE, _NO_ITEMS = np.zeros(0, np.uint32), np.zeros((0, 0), np.int64)


def _vector_or_nothing(tensor: Tensor | None) -> Vector:
    return NOTHING if tensor is None else vector(tensor)


class _Sampler:
    """A sample as it grows: the keys that have been found, the table that gives their positions, and the next hop.

    `loops.sampling` says what a key is.
    """

    def __init__(self, rules: Rules, graph: Graph, request: Request, first_position: int = 0) -> None:
        self.loops, self.num_nodes = loops("sampling.cpu", "sampling"), int(rules.first_nodes[-1])
        times = graph.edge_time if graph.node_time is None else graph.node_time
        vectors = map(_vector_or_nothing, (graph.colptr, graph.row, graph.edge_ids, times))
        self.graph = self.loops.Columns(*vectors, graph.node_time is not None, graph.num_sources)
        hidden_keys, tree_stride = request.hidden or (None, 0)
        hidden = _vector_or_nothing(hidden_keys), tree_stride
        self.weights = None
        if graph.edge_weight is not None:
            room = None if hidden_keys is None else hidden_keys.new_empty(graph.max_degree)
            of_graph = vector(graph.edge_weight), _vector_or_nothing(graph.log_weight_sums)
            self.weights = loops("sampling.cpu", "weighted").Weights(
                *of_graph, *hidden, _vector_or_nothing(room), NOTHING
            )
        hops, edge_types, _ = rules.table.shape
        self.call = self.loops.Call(
            *rules,
            np.zeros((hops + 1, len(rules.first_nodes) - 1), np.int64),
            np.zeros((hops, edge_types), np.int64),
            np.empty((edge_types, self.loops.SPAN_FIELDS), np.int64),
            *(_vector_or_nothing(request.seed_time), *hidden),
            *(request.random_seed, first_position, self.num_nodes.bit_length()),
            *(request.replace, request.disjoint, request.latest),
        )
        self.found = self.seeds = request.seeds.numel()
        self.keys, self.room, self.table, self.is_direct = request.seeds.new_empty(self.seeds), 0, _NO_TABLE, False
        # The items of the next hop, and how many edges it has: -1 once a bad value has been met.
        self.items, self.upcoming = _NO_ITEMS, -1
        if self.loops.make_keys(self.call, vector(request.seeds), new_vector(self.keys)):
            self.advance(-1, [NOTHING] * 3)

    def make_room(self, ids: int) -> None:
        """From now on, sources are numbered."""
        bound = 0 if self.call.disjoint else self.num_nodes
        if bound:
            ids = min(ids, self.seeds + bound + 1)
        if ids > self.room:
            self.room = max(ids, 2 * self.room) if self.room < MAX_IDS // 2 else MAX_IDS
            self.keys.resize_(self.room)
            self.is_direct = 0 < bound <= _DIRECT_SLOTS_PER_ID * self.room
            self.table = np.zeros(bound, np.uint32) if self.is_direct else new_table(self.room)
            self.loops.enter_nodes(new_vector(self.keys), self.found, self.table, self.is_direct, SALT)

    def advance(self, hop: int, out: list[Vector]) -> None:
        """Write each edge's source, its owner's position and its id."""
        call = self.call
        if self.upcoming > 0 and self.weights is not None:
            of_hop = self.items, call.spans, call.rules[hop], call.replace
            loops("sampling.cpu", "weighted").choose_places(self.weights, *of_hop, out[2])
        numbering = new_vector(self.keys), self.found, self.table, self.is_direct, SALT
        self.found, self.items, self.upcoming = self.loops.advance(self.graph, call, hop, self.items, *out, *numbering)
        if self.upcoming > 0 and self.weights is not None:
            of_hop = self.items, call.spans, call.rules[hop + 1], call.replace
            self.upcoming = loops("sampling.cpu", "weighted").count_edges(self.weights, *of_hop)


def _cut(tensor: Tensor, length: int) -> Tensor:
    """With no spare memory, which a DataLoader's worker would send along."""
    return tensor if tensor.numel() == length else tensor.resize_(length).clone()


def sample_by(rules: Rules, graph: Graph, request: Request) -> Found | None:
    sampler, hops = _Sampler(rules, graph, request), len(rules.table)
    per_edge, edges = [request.seeds.new_empty(0) for _ in range(3)], 0
    for hop in range(hops):
        if (count := sampler.upcoming) <= 0:
            break
        if sampler.seeds + edges + count > MAX_IDS:
            return None
        if (needed := edges + count) > per_edge[0].numel():
            # The last hop is mostly the largest, and is written where it stays.
            for tensor in per_edge:
                tensor.resize_(needed if hop == hops - 1 else max(needed, 2 * edges))
        sampler.make_room(sampler.found + count)
        sampler.advance(hop, [part(new_vector(tensor), edges, count) for tensor in per_edge])
        edges = needed
    if sampler.upcoming < 0:
        return None
    call, (src, dst, edge_ids) = sampler.call, [_cut(tensor, edges) for tensor in per_edge]
    if request.disjoint:
        nodes, tree = src.new_empty(sampler.found), src.new_empty(sampler.found)
        sampler.loops.split_keys(new_vector(sampler.keys), call.node_bits, new_vector(nodes), new_vector(tree))
    else:
        nodes, tree = _cut(sampler.keys, sampler.found), None
    return Found(nodes, src, dst, edge_ids, tree, call.node_counts, call.edge_counts)


def sample(graph: Graph, request: Request) -> Sample | None:
    found = sample_by(plain_rules(graph, request), graph, request)
    return None if found is None else found.as_sample()


def sample_hop(graph: Graph, request: Request, stream: int, first_position: int) -> Hop | None:
    sampler = _Sampler(plain_rules(graph, request, stream), graph, request, first_position)
    if not 0 <= sampler.upcoming <= MAX_IDS:
        return None
    counts = request.seeds.new_tensor(sampler.items[-1]) if sampler.upcoming else request.seeds.new_zeros(sampler.seeds)
    neighbors, _, edges = out = [request.seeds.new_empty(sampler.upcoming) for _ in range(3)]
    sampler.advance(0, [*map(new_vector, out)])
    return None if sampler.upcoming < 0 else Hop(counts, neighbors, edges)
