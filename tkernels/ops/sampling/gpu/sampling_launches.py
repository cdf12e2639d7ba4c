"""The launches of one call of the plain sampler, and their scratch memory.

Each hop runs `picking_kernels` and then `hop_numbering_kernels`. With padded buffers, it is launched for its capacity.
With growing buffers, the host reads the hop's size after the scan, and makes room before it goes on.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div, integer_for
from tkernels.language.definitions import TRITON_DTYPES
from tkernels.language.launching import address, launch, scratch
from tkernels.ops.sampling.gpu.picking_kernels import _count_edges_kernel, _draw_kernel, _pick_kernel
from tkernels.ops.sampling.gpu.sampling_buffers import Buffers, GraphParts, SamplePlan, buffer_lengths, most_new_nodes
from tkernels.ops.sampling.gpu.shared_launches import (
    MOST_IDS,
    SLOTS_PER_VECTOR,
    NumberingScratch,
    in_whole_vectors,
    launch_hop_numbering,
    launch_scan,
    probing_options,
    programs_for,
)
from tkernels.shapes.sampling import EVERY_EDGE

# Up to this fanout, Floyd's method keeps a node's draws in a list, and each edge reads all those before its own. That
# costs less than a hash table and the launch that fills it.
LONGEST_LIST = 64
# The most entries that the lists of one hop may have together.
MOST_LISTED_DRAWS = 2**27


class _HopMethod(NamedTuple):
    """How one hop draws its edges. With neither `list_length` nor `is_hashed`, it does not use Floyd's method."""

    hop: int
    frontier_size: int  # An upper bound.
    fanout: int  # Never -1. To take every edge, it is the largest int32.
    replace: bool
    latest: bool
    list_length: int  # The length of each node's list of draws, or 0 if there are no lists.
    is_hashed: bool  # Repeated draws are found with a hash table.


class _NodeScratch(NamedTuple):
    """What the count kernel leaves for each node of the frontier."""

    start: Tensor  # The first place of its window.
    degree: Tensor  # The length of its window.
    state: Tensor  # The state from which it draws.
    ends: Tensor  # The running count of edges within its block.
    sums: Tensor  # For each block, not each node: its count of edges, which the scan turns into an offset.


@dataclass(kw_only=True)
class SampleLauncher:
    """One call of the op. It fills `totals` and the start of each buffer."""

    config: Config
    totals: Tensor
    graph: GraphParts
    seeds: Tensor
    seed_time: Tensor | None
    random_seed: Tensor
    plan: SamplePlan
    buffers: Buffers  # If they grow, they all begin as None.
    grows: bool
    # Scratch memory by name. A later hop reuses a tensor if it is long enough.
    _kept: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._num_seeds = self.seeds.shape[0]
        self._num_nodes = self.graph.colptr.shape[0] - 1
        self._numbers_nodes = self.plan.single_hop_stream is None

    def launch_all_hops(self) -> None:
        self._allocate()
        frontier_size = self._num_seeds
        edges_before = 0
        for hop in range(len(self.plan.capacities)):
            edges = self._launch_hop(hop, frontier_size, edges_before)
            frontier_size = self._most_new_nodes(edges)
            edges_before += edges

    # The launches

    def _launch_hop(self, hop: int, frontier_size: int, edges_before: int) -> int:
        """Launch a hop from a frontier of up to `frontier_size` nodes, and return the most edges that it can have."""
        if self.grows:
            edges = MOST_IDS - self._num_seeds - edges_before
            room_in_all = MOST_IDS
        else:
            edges = self.plan.capacities[hop]
            room_in_all = self.buffers.edges.shape[0]
        method = self._choose_method(hop, frontier_size, edges)

        # Count the edges. The count kernel also clears the table of draws, if the table's size is known by now.
        nodes = self._node_scratch(frontier_size)
        draw_lists = scratch(max(frontier_size * method.list_length, 1), nodes.start.dtype, self.seeds)
        draw_slots = in_whole_vectors(2 * edges) if method.is_hashed and not self.grows else 0
        draw_table = self._scratch("draw table", draw_slots, torch.int32)
        self._launch_count(method, nodes, draw_lists, draw_table, draw_slots)
        edges_after_hop = 2 * hop + 4
        block = self.config["PROBE_BLOCK"]
        launch_scan(self.totals, nodes.sums, at=edges_after_hop, block=block, room=edges, room_in_all=room_in_all)

        if self.grows:
            edges_in_all = int(self.totals[edges_after_hop])  # This waits for the device.
            edges = edges_in_all - edges_before
            self._grow_buffers(edges_in_all)
            if method.is_hashed:
                draw_table = self._scratch("draw table", 2 * edges, torch.int32).fill_(-1)
        else:
            edges_in_all = room_in_all

        # Pick the edges. The pick kernel also clears the table of nodes, if that is new.
        link, node_sums = self._edge_scratch(edges if method.is_hashed or self._numbers_nodes else 0)
        if method.is_hashed:
            self._launch_draw(method, nodes, draw_table, link, edges)
        if self._numbers_nodes:
            node_table, is_table_new = self._node_table(edges_in_all)
        else:
            node_table, is_table_new = link, False  # The kernel needs some address, but clears nothing there.
        slots_to_clear = node_table.shape[0] if is_table_new else 0
        self._launch_pick(method, nodes, draw_lists, draw_table, link, node_table, slots_to_clear, edges)

        if self._numbers_nodes:
            launch_hop_numbering(
                self.config,
                self.buffers,
                NumberingScratch(keys=self._kept["keys"], table=node_table, link=link, sums=node_sums),
                self.totals,
                hop=hop,
                edges=edges,
                num_seeds=self._num_seeds,
                num_nodes=self._num_nodes,
                earlier_keys=self._num_seeds + edges_before if is_table_new else 0,
            )
        return edges

    def _choose_method(self, hop: int, frontier_size: int, edges: int) -> _HopMethod:
        takes_all = self.plan.fanouts[hop] == EVERY_EDGE
        fanout = 2**31 - 1 if takes_all else self.plan.fanouts[hop]
        replace = self.plan.replace and not takes_all
        latest = self.plan.latest and not takes_all
        uses_floyd = not (takes_all or replace or latest)

        # Every node gets a list, whatever its degree. So in a sparse graph the lists could dwarf the sample.
        lists_fit = frontier_size * fanout <= min(MOST_LISTED_DRAWS, 4 * edges + 2**20)
        list_length = fanout if uses_floyd and fanout <= LONGEST_LIST and lists_fit else 0
        return _HopMethod(
            hop, frontier_size, fanout, replace, latest, list_length, is_hashed=uses_floyd and not list_length
        )

    def _launch_count(
        self, method: _HopMethod, nodes: _NodeScratch, draw_lists: Tensor, draw_table: Tensor, slots_to_clear: int
    ) -> None:
        graph, buffers = self.graph, self.buffers
        block = self.config["PROBE_BLOCK"]
        vectors_to_clear = slots_to_clear // SLOTS_PER_VECTOR
        has_node_times = graph.node_time is not None
        launch(
            _count_edges_kernel,
            max(programs_for(method.frontier_size, block), programs_for(vectors_to_clear, 16 * block)),
            totals_ptr=self.totals,
            start_ptr=nodes.start,
            degree_ptr=nodes.degree,
            state_ptr=nodes.state,
            ends_ptr=nodes.ends,
            sums_ptr=nodes.sums,
            draws_ptr=draw_lists,
            counts_ptr=None if self._numbers_nodes else buffers.nodes,
            nodes_ptr=buffers.nodes if self._numbers_nodes else None,
            tree_ptr=buffers.tree if self._numbers_nodes else None,
            keys_ptr=self._kept["keys"] if self._numbers_nodes else None,
            frontier_ptr=self.seeds if method.hop == 0 else buffers.nodes,
            colptr_ptr=graph.colptr,
            row_ptr=graph.row if has_node_times else None,
            time_ptr=graph.node_time if has_node_times else graph.edge_time,
            seed_time_ptr=self.seed_time,
            random_seed_ptr=self.random_seed,
            table_address=address(draw_table),
            table_vectors=vectors_to_clear,
            num_nodes=self._num_nodes,
            num_sources=graph.num_sources,
            num_edges=graph.row.shape[0],
            num_seeds=self._num_seeds,
            hop=method.hop,
            stream=method.hop if self._numbers_nodes else self.plan.single_hop_stream,
            fanout=method.fanout,
            replace=int(method.replace),
            latest=int(method.latest),
            list_length=method.list_length,
            draws_stride=method.frontier_size,
            BY_NODE=has_node_times,
            OFFSET=TRITON_DTYPES[nodes.start.dtype],
            BLOCK=block,
            num_warps=self.config["num_warps"],
        )

    def _launch_draw(
        self, method: _HopMethod, nodes: _NodeScratch, draw_table: Tensor, link: Tensor, edges: int
    ) -> None:
        block = self.config["PROBE_BLOCK"]
        probing = probing_options(self.config)
        launch(
            _draw_kernel,
            programs_for(edges, block),
            table_ptr=draw_table,
            link_ptr=link,
            totals_ptr=self.totals,
            degree_ptr=nodes.degree,
            state_ptr=nodes.state,
            ends_ptr=nodes.ends,
            sums_ptr=nodes.sums,
            hop=method.hop,
            fanout=method.fanout,
            BLOCK=block,
            HAS_PTX=probing.has_ptx,
            num_warps=probing.num_warps,
        )

    def _launch_pick(
        self,
        method: _HopMethod,
        nodes: _NodeScratch,
        draw_lists: Tensor,
        draw_table: Tensor,
        link: Tensor,
        node_table: Tensor,
        slots_to_clear: int,
        edges: int,
    ) -> None:
        graph, buffers = self.graph, self.buffers
        block = self.config["PROBE_BLOCK"]
        vectors_to_clear = slots_to_clear // SLOTS_PER_VECTOR
        launch(
            _pick_kernel,
            max(programs_for(edges, block), programs_for(vectors_to_clear, 4 * block)),
            # A single hop has no trees, so its keys are already the neighbours' ids.
            keys_ptr=self._kept["keys"] if self._numbers_nodes else buffers.src,
            dst_ptr=buffers.dst,
            edges_ptr=buffers.edges,
            totals_ptr=self.totals,
            start_ptr=nodes.start,
            degree_ptr=nodes.degree,
            state_ptr=nodes.state,
            ends_ptr=nodes.ends,
            sums_ptr=nodes.sums,
            draws_ptr=draw_lists,
            draw_table_ptr=draw_table if method.is_hashed else None,
            link_ptr=link,
            tree_ptr=buffers.tree,
            row_ptr=graph.row,
            edge_ids_ptr=graph.edge_ids,
            table_address=address(node_table),
            table_vectors=vectors_to_clear,
            num_sources=graph.num_sources,
            first_key=self._num_seeds if self._numbers_nodes else 0,
            hop=method.hop,
            fanout=method.fanout,
            replace=int(method.replace),
            list_length=method.list_length,
            draws_stride=method.frontier_size,
            BLOCK=block,
            num_warps=self.config["num_warps"],
        )

    # The memory

    def _allocate(self) -> None:
        """Allocate all that can be sized before the first hop."""
        capacities = self.plan.capacities
        if self.grows:
            lengths = buffer_lengths(1, self._num_seeds, self._num_nodes, self.plan)
            self.buffers = Buffers._make(
                None if length is None else scratch(length, torch.int64, self.seeds) for length in lengths
            )
        else:  # The scratch of the largest hop serves them all.
            later_frontiers = [self._most_new_nodes(edges) for edges in capacities[:-1]]
            self._node_scratch(max([self._num_seeds, *later_frontiers]))
            if self._numbers_nodes:
                self._edge_scratch(max(capacities))

        if self._numbers_nodes:
            keys_fit_int32 = not self.plan.disjoint and self._num_nodes < 2**31
            num_keys = self._num_seeds + self.buffers.edges.shape[0]
            self._scratch("keys", num_keys, torch.int32 if keys_fit_int32 else torch.int64)

    def _grow_buffers(self, edges: int) -> None:
        """Make the buffers and the keys long enough for a sample of so many edges."""
        lengths = buffer_lengths(max(edges, 1), self._num_seeds, self._num_nodes, self.plan)
        self.buffers = Buffers._make(
            None if length is None else _lengthened(buffer, length)
            for buffer, length in zip(self.buffers, lengths, strict=True)
        )
        if self._numbers_nodes:
            self._kept["keys"] = _lengthened(self._kept["keys"], self._num_seeds + edges)

    def _node_scratch(self, frontier_size: int) -> _NodeScratch:
        block = self.config["PROBE_BLOCK"]
        blocks = ceil_div(frontier_size, block)
        length = blocks * block
        places_fit_int32 = integer_for(self.graph.row.shape[0]) is TRITON_DTYPES[torch.int32]
        place_dtype = torch.int32 if places_fit_int32 else torch.int64
        return _NodeScratch(
            start=self._scratch("start", length, place_dtype),
            degree=self._scratch("degree", length, place_dtype),
            state=self._scratch("state", length, torch.int64),
            ends=self._scratch("ends", length, torch.int32),
            sums=self._scratch("edge sums", blocks, torch.int64),
        )

    def _edge_scratch(self, edges: int) -> tuple[Tensor, Tensor]:
        """A link for each edge, and a count of new nodes for each block of edges."""
        sums = self._scratch("node sums", ceil_div(edges, self.config["BLOCK"]), torch.int64)
        return self._scratch("link", edges, torch.int32), sums

    def _node_table(self, edges: int) -> tuple[Tensor, bool]:
        """A hash table for the nodes of a sample of so many edges, and whether it is new, and so must be cleared."""
        most_slots = 2 * MOST_IDS
        slots = self.config["SLOTS_PER_ID"] * (self._num_seeds + self._most_new_nodes(edges))
        table = self._kept.get("table")
        if table is not None:
            if table.shape[0] >= min(slots, most_slots):
                return table, False
            # A new table needs every earlier key inserted again. Doubling keeps that work linear in the sample.
            slots = max(slots, 2 * table.shape[0])
        return self._scratch("table", in_whole_vectors(min(slots, most_slots)), torch.int32), True

    def _scratch(self, name: str, length: int, dtype: torch.dtype) -> Tensor:
        if name not in self._kept or self._kept[name].shape[0] < length:
            self._kept[name] = scratch(max(length, 1), dtype, self.seeds)
        return self._kept[name]

    def _most_new_nodes(self, edges: int) -> int:
        return most_new_nodes(edges, self._num_seeds, self._num_nodes, self.plan.disjoint)


def _lengthened(vector: Tensor, length: int) -> Tensor:
    """`vector` if it is long enough. Otherwise a copy of it that is, and that is at least twice as long."""
    if vector.shape[0] >= length:
        return vector
    longer = scratch(max(length, 2 * vector.shape[0]), vector.dtype, vector)
    longer[: vector.shape[0]] = vector
    return longer
