"""Neighbour sampling on CPU tensors. Each function gives None for bad input, which the reference then names."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import NOTHING, Vector, new_vector, part, vector
from tkernels.ops.numbering.tables import SALT, new_table
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.graphs import MAX_IDS
from tkernels.shapes.sampling import EVERY_EDGE

# Degrees up to this need no probing in Floyd's method.
_FEWEST_MARKS = 2**11
# A table with a slot for every node of the graph beats hashing, and is used while it has at most this many for each id.
_DIRECT_SLOTS_PER_ID = 8


class _Windows(NamedTuple):
    """For each node of a frontier: where its eligible edges start, how many they are, and how many it gets."""

    starts: Vector
    degrees: Vector
    counts: Vector
    total: int


class _Sampler:
    """The steps of a hop. `loops.sampling` says what a key is."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self.graph, self.request, self.loops = graph, request, loops("sampling", "sampling")
        self.colptr, self.row = vector(graph.colptr), vector(graph.row)
        self.edge_ids = NOTHING if graph.edge_ids is None else vector(graph.edge_ids)
        self.weights = None if graph.edge_weight is None else vector(graph.edge_weight)
        self.node_bits = graph.num_nodes.bit_length()
        self.new = request.seeds.new_empty

    def keys_of_seeds(self) -> Tensor | None:
        seeds = self.request.seeds
        keys, tree_step = self.new(seeds.numel()), self.request.disjoint << self.node_bits
        return keys if self.loops.make_keys(vector(seeds), self.graph.num_nodes, tree_step, new_vector(keys)) else None

    def windows(self, frontier: Vector, fanout: int) -> _Windows | None:
        graph, request, nodes = self.graph, self.request, frontier[1]
        both = new_vector(self.new(2 * nodes))
        starts, degrees, counts = part(both, 0, nodes), part(both, nodes, nodes), new_vector(self.new(nodes))
        if not self.loops.find_columns(frontier, self.node_bits, self.colptr, graph.num_edges, starts, degrees):
            return None
        times = graph.edge_time if graph.node_time is None else graph.node_time
        if times is not None and request.seed_time is not None:
            timing = vector(request.seed_time), vector(times), graph.node_time is not None, self.row
            latest = fanout if request.latest else EVERY_EDGE
            if not loops("sampling", "temporal").cut_to_windows(
                frontier, self.node_bits, *timing, latest, starts, degrees
            ):
                return None
        if self.weights is not None:
            loops("sampling", "weighted").count_positive(self.weights, starts, degrees, counts)
        total = self.loops.count_edges(degrees if self.weights is None else counts, fanout, request.replace, counts)
        return _Windows(starts, degrees, counts, total)

    def take_edges(self, windows: _Windows, fanout: int, stream: int, first_position: int, out: list[Vector]) -> bool:
        """Write each edge's source, its owner's position and its id. False if `row` holds a bad node."""
        sources, owners, edges = out
        most = 0 if fanout == EVERY_EDGE else min(fanout, windows.total)
        replace = self.request.replace and fanout != EVERY_EDGE
        draws = replace, self.request.random_seed, stream, first_position
        if self.weights is None:
            marks = np.zeros(0 if replace else max(4 << most.bit_length(), _FEWEST_MARKS), np.uint32)
            self.loops.choose_edges(*windows[:3], *draws, marks, edges, owners)
        else:
            heap = np.empty(most), new_vector(self.new(most))
            loops("sampling", "weighted").choose_edges(self.weights, *windows[:3], fanout, *draws, *heap, edges, owners)
        return bool(self.loops.read_edges(self.row, self.edge_ids, self.graph.num_sources, edges, sources))


class _Nodes:
    """The keys that have been found, and the table that gives their positions. Both grow with the sample."""

    def __init__(self, seed_keys: Tensor, num_nodes: int | None) -> None:
        """`num_nodes` bounds the keys, unless they have trees."""
        self.keys, self.num_nodes, self.loops = seed_keys, num_nodes, loops("sampling", "sampling")
        self.found = self.seeds = seed_keys.numel()
        self.room = 0

    def _make_room(self, ids: int) -> None:
        if self.num_nodes is not None:
            ids = min(ids, self.seeds + self.num_nodes + 1)
        if ids > self.room:
            self.room = max(ids, 2 * self.room) if self.room < MAX_IDS // 2 else MAX_IDS
            self.keys.resize_(self.room)
            direct_slots = self.num_nodes or 0
            self.is_direct = 0 < direct_slots <= _DIRECT_SLOTS_PER_ID * self.room
            self.table = np.zeros(direct_slots, np.uint32) if self.is_direct else new_table(self.room)
            self.loops.enter_nodes(new_vector(self.keys), self.found, self.table, self.is_direct, SALT)

    def number(self, sources: Vector) -> None:
        self._make_room(self.found + sources[1])
        keys = new_vector(self.keys)
        self.found = self.loops.number_nodes(sources, keys, self.found, self.table, self.is_direct, SALT)


def _cut(tensor: Tensor, length: int) -> Tensor:
    """With no spare memory, which a DataLoader's worker would send along."""
    return tensor if tensor.numel() == length else tensor.resize_(length).clone()


def sample(graph: Graph, request: Request) -> Sample | None:
    sampler = _Sampler(graph, request)
    if (seed_keys := sampler.keys_of_seeds()) is None:
        return None
    nodes = _Nodes(seed_keys, None if request.disjoint else graph.num_nodes)
    per_edge = [sampler.new(0) for _ in range(3)]
    nodes_per_hop, edges_per_hop, edges = [nodes.found], [], 0
    for hop, fanout in enumerate(request.fanouts):
        known, begin = nodes.found, nodes.found - nodes_per_hop[-1]
        windows = sampler.windows(part(new_vector(nodes.keys), begin, known - begin), fanout)
        if windows is None or nodes.seeds + edges + windows.total > MAX_IDS:
            return None
        if windows.total:
            if (needed := edges + windows.total) > per_edge[0].numel():
                # The last hop is mostly the largest, and is written where it stays.
                room = needed if hop == len(request.fanouts) - 1 else max(needed, 2 * edges)
                for tensor in per_edge:
                    tensor.resize_(room)
            sources, owners, _ = out = [part(new_vector(tensor), edges, windows.total) for tensor in per_edge]
            if not sampler.take_edges(windows, fanout, hop, begin, out):
                return None
            if request.disjoint:
                sampler.loops.add_trees(sources, owners, new_vector(nodes.keys), sampler.node_bits)
            nodes.number(sources)
        edges += windows.total
        edges_per_hop.append(windows.total)
        nodes_per_hop.append(nodes.found - known)
    src, dst, edge_ids = [_cut(tensor, edges) for tensor in per_edge]
    if not request.disjoint:
        return Sample(_cut(nodes.keys, nodes.found), src, dst, edge_ids, nodes_per_hop, edges_per_hop, None)
    keys = nodes.keys[: nodes.found]
    ids, tree = keys & (2**sampler.node_bits - 1), keys >> sampler.node_bits
    return Sample(ids, src, dst, edge_ids, nodes_per_hop, edges_per_hop, tree)


def sample_hop(graph: Graph, request: Request, stream: int, first_position: int) -> Hop | None:
    sampler, (fanout,) = _Sampler(graph, request), request.fanouts
    keys = sampler.keys_of_seeds()
    windows = None if keys is None else sampler.windows(new_vector(keys), fanout)
    if windows is None or windows.total > MAX_IDS:
        return None
    neighbors, _, edges = out = [sampler.new(windows.total) for _ in range(3)]
    if not sampler.take_edges(windows, fanout, stream, first_position, [*map(new_vector, out)]):
        return None
    *_, counts = windows.counts
    return Hop(counts, neighbors, edges)
