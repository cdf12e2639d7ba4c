"""Neighbour sampling on CPU tensors. This module manages the memory, and the compiled `loops` do the work.

The functions return None for bad input. The call then goes to the reference, whose error names the cause.
"""

import numpy as np
from torch import Tensor

from tkernels.core.arguments import are_plain_on_cpu
from tkernels.core.private.torch_internals import is_traced
from tkernels.cpu.loading import loops
from tkernels.cpu.vectors import NOTHING, Vector, new_output, new_vector, on_huge_pages, part, vector
from tkernels.ops.numbering.tables import SALT, new_table
from tkernels.ops.sampling.graph import Graph
from tkernels.ops.sampling.rules import FlatSample, Rules, plain_rules
from tkernels.ops.sampling.samples import Hop, Request, Sample
from tkernels.shapes.graphs import MAX_IDS

# A *direct* table has a slot for every node of the graph, and is faster than hashing. It is used as long as it has at
# most this many slots for each node that the sample has room for.
_DIRECT_SLOTS_PER_ID = 8
# A small sample then makes its table only once.
_LEAST_ROOM = 2**11
_NO_TABLE = np.zeros(0, np.uint32)
_NO_ITEMS = np.zeros((0, 0), np.int64)
# The loops give this in place of a count of edges once they have met a bad value.
_BAD_INPUT = -1


def sample_plain(request: Request, graph: Graph, single_hop_stream: int | None = None) -> Sample | Hop | None:
    """The plain sampler, as `routing` calls it."""
    if not are_plain_on_cpu([graph.row, graph.colptr]) or is_traced():
        return None
    if single_hop_stream is not None:
        return _sample_hop(request, graph, single_hop_stream)
    sample = sample_by_rules(request, graph, plain_rules(graph, request))
    return None if sample is None else sample.as_sample()


def sample_by_rules(request: Request, graph: Graph, rules: Rules) -> FlatSample | None:
    """The typed sampler. The seeds must be in the order of their types."""
    sampler = _Sampler(request, graph, rules)
    hops = len(rules.table)
    if sampler.next_edges == _BAD_INPUT or sampler.num_seeds + sampler.next_edges > MAX_IDS:
        return None
    per_edge = [new_output(request.seeds, sampler.next_edges) for _ in range(3)]  # `src`, `dst` and `edges`
    num_edges = 0
    for hop in range(hops):
        hop_edges = sampler.next_edges
        if hop_edges <= 0:
            break
        needed = num_edges + hop_edges
        if sampler.num_seeds + needed > MAX_IDS:
            return None

        if needed > per_edge[0].numel():
            # The last hop is usually the largest. It gets exactly the room that it needs, so it is never copied.
            length = needed if hop == hops - 1 else max(needed, 2 * num_edges)
            for tensor in per_edge:
                on_huge_pages(tensor.resize_(length))
        sampler.make_room(sampler.num_found + hop_edges)
        sampler.advance(hop, [part(new_vector(tensor), num_edges, hop_edges) for tensor in per_edge])
        num_edges = needed
    if sampler.next_edges == _BAD_INPUT:
        return None

    task = sampler.task
    src, dst, edges = [_trimmed(tensor, num_edges) for tensor in per_edge]
    if request.disjoint:
        nodes = src.new_empty(sampler.num_found)
        tree = src.new_empty(sampler.num_found)
        sampler.loops.split_keys(new_vector(sampler.keys), task.node_bits, new_vector(nodes), new_vector(tree))
    else:  # Without trees, a node's key is its id.
        nodes = _trimmed(sampler.keys, sampler.num_found)
        tree = None
    return FlatSample(nodes, src, dst, edges, tree, task.node_counts, task.edge_counts)


def _sample_hop(request: Request, graph: Graph, stream: int) -> Hop | None:
    seeds = request.seeds
    sampler = _Sampler(request, graph, plain_rules(graph, request, stream))
    num_edges = sampler.next_edges
    if num_edges == _BAD_INPUT or num_edges > MAX_IDS:
        return None

    # The last row of the items is their counts. With a fanout of 0 there are no items.
    counts = seeds.new_tensor(sampler.items[-1]) if num_edges else seeds.new_zeros(sampler.num_seeds)
    neighbors, owners, edges = [seeds.new_empty(num_edges) for _ in range(3)]
    # `make_room` was not called, so the sampler has no table, and leaves the neighbours as ids.
    sampler.advance(0, [new_vector(neighbors), new_vector(owners), new_vector(edges)])
    return None if sampler.next_edges == _BAD_INPUT else Hop(counts, neighbors, edges)


class _Sampler:
    """A sample as it grows, hop by hop.

    Attributes:
        keys: The nodes of the sample, as `loops.sampling` packs them. The first `num_found` are in use.
        table: It finds a key's position in `keys`.
        items: The items of the next hop, as `loops.items` lays them out.
        next_edges: How many edges the next hop has, or `_BAD_INPUT`.
    """

    def __init__(self, request: Request, graph: Graph, rules: Rules) -> None:
        self.loops = loops("sampling.cpu", "sampling")
        self.num_nodes = int(rules.first_nodes[-1])
        self.num_seeds = request.seeds.numel()

        has_node_times = graph.node_time is not None
        times = graph.node_time if has_node_times else graph.edge_time
        vectors = map(_vector_or_nothing, (graph.colptr, graph.row, graph.edge_ids, times))
        self.graph = self.loops.GraphVectors(*vectors, has_node_times, graph.num_sources)

        hidden_keys, tree_stride = request.hidden or (None, 0)
        hidden = _vector_or_nothing(hidden_keys)
        self.weights = None
        if graph.edge_weight is not None:
            self.weights = loops("sampling.cpu", "weighted").Weights(
                of_edges=vector(graph.edge_weight),
                sums=_vector_or_nothing(graph.log_weight_sums),
                hidden=hidden,
                tree_stride=tree_stride,
                visible_copy=NOTHING if hidden_keys is None else vector(hidden_keys.new_empty(graph.max_degree)),
                no_sums=NOTHING,
            )

        hops, edge_types, _ = rules.table.shape
        self.task = self.loops.SamplingTask(
            first_nodes=rules.first_nodes,
            rules=rules.table,
            node_counts=np.zeros((hops + 1, len(rules.first_nodes) - 1), np.int64),
            edge_counts=np.zeros((hops, edge_types), np.int64),
            spans=np.empty((edge_types, self.loops.SPAN_FIELDS), np.int64),
            seed_time=_vector_or_nothing(request.seed_time),
            hidden=hidden,
            tree_stride=tree_stride,
            random_seed=request.random_seed,
            node_bits=self.num_nodes.bit_length(),
            replace=request.replace,
            disjoint=request.disjoint,
            latest=request.latest,
        )

        self.keys = request.seeds.new_empty(self.num_seeds)
        self.num_found = self.num_seeds
        self.room = 0
        self.table = _NO_TABLE
        self.is_direct = False
        self.items = _NO_ITEMS
        self.next_edges = _BAD_INPUT
        are_seeds_valid = self.loops.make_keys(self.task, vector(request.seeds), new_vector(self.keys))
        if are_seeds_valid:
            self.advance(-1, [NOTHING] * 3)  # This takes no edges, and only lists the first hop's items.

    def make_room(self, nodes: int) -> None:
        """Make the keys and the table large enough for so many nodes."""
        is_bounded_by_graph = not self.task.disjoint and self.num_nodes > 0
        if is_bounded_by_graph:
            # The loop writes each key after the last one before it knows whether the key is new, hence one more.
            nodes = min(nodes, self.num_seeds + self.num_nodes + 1)
        if nodes <= self.room:
            return

        self.room = max(nodes, 2 * self.room, _LEAST_ROOM) if self.room < MAX_IDS // 2 else MAX_IDS
        on_huge_pages(self.keys.resize_(self.room))
        self.is_direct = is_bounded_by_graph and self.num_nodes <= _DIRECT_SLOTS_PER_ID * self.room
        self.table = np.zeros(self.num_nodes, np.uint32) if self.is_direct else new_table(self.room)
        self.loops.enter_nodes(new_vector(self.keys), self.num_found, self.table, self.is_direct, SALT)

    def advance(self, hop: int, out: list[Vector]) -> None:
        """Take a hop's edges, and list the next hop's items. `out` gets each edge's source, owner and id."""
        task = self.task
        sources, owners, edges = out
        if self.next_edges > 0 and self.weights is not None:
            choose_places = loops("sampling.cpu", "weighted").choose_places
            choose_places(self.weights, self.items, task.spans, task.rules[hop], task.replace, edges)

        # A compiled loop takes its arguments only by position.
        self.num_found, self.items, self.next_edges = self.loops.advance(
            self.graph,
            task,
            hop,
            self.items,
            sources,
            owners,
            edges,
            new_vector(self.keys),
            self.num_found,
            self.table,
            self.is_direct,
            SALT,
        )

        if self.next_edges > 0 and self.weights is not None:
            count_edges = loops("sampling.cpu", "weighted").count_edges
            self.next_edges = count_edges(self.weights, self.items, task.spans, task.rules[hop + 1], task.replace)


def _vector_or_nothing(tensor: Tensor | None) -> Vector:
    return NOTHING if tensor is None else vector(tensor)


def _trimmed(tensor: Tensor, length: int) -> Tensor:
    """The start of a tensor, with no unused storage. A `DataLoader`'s worker would send that along with the batch."""
    return tensor if tensor.numel() == length else tensor.resize_(length).clone()
