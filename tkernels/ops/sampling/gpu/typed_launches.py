"""The launches of one call of the typed sampler, and their scratch memory.

Each hop runs `typed_kernels` and then `hop_numbering_kernels`. It is launched for the room that the plan gives it, so
the host never waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div
from tkernels.language.launching import address, launch, scratch
from tkernels.ops.sampling.gpu import typed_kernels
from tkernels.ops.sampling.gpu.shared_launches import (
    MOST_IDS,
    SLOTS_PER_VECTOR,
    NumberingScratch,
    in_whole_vectors,
    launch_hop_numbering,
    launch_insert,
    launch_scan,
    probing_options,
    programs_for,
)
from tkernels.ops.sampling.gpu.typed_buffers import RuleVectors, TypedBuffers, TypedGraphParts, TypedPlan

# How many node types or edge types a program handles at a time.
TYPE_LANES = 64


@dataclass(kw_only=True)
class TypedLauncher:
    """One call of the op. It fills `sizes` and the start of each buffer."""

    config: Config
    sizes: Tensor
    graph: TypedGraphParts
    seeds: Tensor
    seed_time: Tensor | None
    random_seed: Tensor
    rules: RuleVectors
    plan: TypedPlan
    buffers: TypedBuffers

    def __post_init__(self) -> None:
        self._hops = len(self.plan.edges)
        self._num_seeds = self.seeds.shape[0]
        self._edge_types = self.rules.target.shape[0] // self._hops
        self._num_hidden = 0 if self.graph.hidden_keys is None else self.graph.hidden_keys.shape[0]
        self._block: int = self.config["PROBE_BLOCK"]

    def launch_all_hops(self) -> None:
        self._allocate()
        self._launch_enter_seeds()
        for hop, (items, edges) in enumerate(zip(self.plan.items, self.plan.edges, strict=True)):
            self._launch_lay_out(hop, items)
            self._launch_count(hop, items)
            # In `item_totals`, this hop is the first and only one. Entry 4 is the edges after it.
            launch_scan(self._item_totals, self._sums, at=4, block=self._block, room=edges, room_in_all=edges)
            if not self.plan.replace:
                self._launch_find_repeated_draws(edges)
            self._launch_pick(hop, edges)
            launch_hop_numbering(
                self.config,
                self.buffers,
                self._numbering,
                self._totals,
                hop=hop,
                edges=edges,
                num_seeds=self._num_seeds,
                num_nodes=self.plan.num_nodes,
                earlier_keys=self._num_seeds if hop == 0 else 0,
            )
        self._launch_tally()

    # The memory

    def _allocate(self) -> None:
        """Allocate all the scratch. That of the largest hop serves them all."""
        edges_in_all = self.buffers.src.shape[0]
        edges = max(self.plan.edges)
        item_blocks = ceil_div(max(self.plan.items), self._block)
        items = item_blocks * self._block

        self._totals = self._int64(4 + 2 * self._hops)
        self._item_totals = self._int64(5)
        keys = self._int64(self._num_seeds + edges_in_all)
        self._edge_rule = self._int32(edges_in_all)  # The rule that took each edge.

        # For each rule.
        self._first_item = self._int64(self._edge_types)
        self._begin = self._int64(self._edge_types)  # The position of the first node that it expands.
        self._known = self._int64((self._hops + 1) * self._edge_types)  # See `_lay_out_kernel`.

        # For each item.
        self._start = self._int64(items)  # The start of its window.
        self._bound = self._int64(items)  # See `_count_items_kernel`.
        self._state = self._int64(items)  # The state from which it draws.
        self._owner = self._int32(items)  # The position of its node.
        self._rule = self._int32(items)
        self._ends = self._int32(items)  # The running count of edges within its block.
        self._sums = self._int64(item_blocks)  # Each block's count of edges, which the scan turns into an offset.

        self._numbering = NumberingScratch(
            keys=keys,
            link=self._int32(edges),
            sums=self._int64(ceil_div(edges, self.config["BLOCK"])),
            table=self._int32(self._slots_for(self.buffers.nodes.shape[0])),
        )
        if not self.plan.replace:
            self._draw_keys = self._int64(edges)
            self._draw_table = self._int32(self._slots_for(edges))

    def _int32(self, length: int) -> Tensor:
        return scratch(length, torch.int32, self.seeds)

    def _int64(self, length: int) -> Tensor:
        return scratch(length, torch.int64, self.seeds)

    def _slots_for(self, keys: int) -> int:
        """The length of a hash table for so many keys."""
        return in_whole_vectors(min(self.config["SLOTS_PER_ID"] * keys, 2 * MOST_IDS))

    # The launches

    def _launch_enter_seeds(self) -> None:
        table_vectors = self._numbering.table.shape[0] // SLOTS_PER_VECTOR
        launch(
            typed_kernels._enter_seeds_kernel,
            max(programs_for(self._num_seeds, self._block), programs_for(table_vectors, 4 * self._block)),
            totals_ptr=self._totals,
            nodes_ptr=self.buffers.nodes,
            tree_ptr=self.buffers.tree,
            keys_ptr=self._numbering.keys,
            seeds_ptr=self.seeds,
            table_address=address(self._numbering.table),
            table_vectors=table_vectors,
            num_nodes=self.plan.num_nodes,
            num_seeds=self._num_seeds,
            BLOCK=self._block,
            num_warps=self.config["num_warps"],
        )

    def _launch_lay_out(self, hop: int, items: int) -> None:
        launch(
            typed_kernels._lay_out_kernel,
            1,
            item_totals_ptr=self._item_totals,
            first_item_ptr=self._first_item,
            begin_ptr=self._begin,
            known_ptr=self._known,
            totals_ptr=self._totals,
            nodes_ptr=self.buffers.nodes,
            first_nodes_ptr=self.rules.first_nodes,
            target_ptr=self.rules.target,
            fanout_ptr=self.rules.fanout,
            num_rules=self._edge_types,
            hop=hop,
            room=items,
            LANES=TYPE_LANES,
            num_warps=1,
        )

    def _launch_count(self, hop: int, items: int) -> None:
        # Left to itself, ptxas for sm_80 gives this kernel only 48 registers, and spills.
        register_limit = {"maxnreg": 128} if probing_options(self.config).has_ptx else {}
        launch(
            typed_kernels._count_items_kernel,
            programs_for(items, self._block),
            start_ptr=self._start,
            bound_ptr=self._bound,
            state_ptr=self._state,
            owner_ptr=self._owner,
            rule_ptr=self._rule,
            ends_ptr=self._ends,
            sums_ptr=self._sums,
            item_totals_ptr=self._item_totals,
            first_item_ptr=self._first_item,
            begin_ptr=self._begin,
            known_ptr=self._known,
            shift_ptr=self.rules.shift,
            stream_ptr=self.rules.stream,
            fanout_ptr=self.rules.fanout,
            is_timed_ptr=self.rules.is_timed,
            nodes_ptr=self.buffers.nodes,
            tree_ptr=self.buffers.tree,
            colptr_ptr=self.graph.colptr,
            time_ptr=self.graph.edge_time,
            seed_time_ptr=self.seed_time,
            random_seed_ptr=self.random_seed,
            hidden_ptr=self.graph.hidden_keys,
            num_hidden=self._num_hidden,
            tree_stride=self.plan.tree_stride,
            num_rules=self._edge_types,
            hop=hop,
            replace=int(self.plan.replace),
            latest=int(self.plan.latest),
            BLOCK=self._block,
            num_warps=self.config["num_warps"],
            **register_limit,
        )

    def _launch_find_repeated_draws(self, edges: int) -> None:
        """Floyd's method needs to know which of an item's draws repeat, so they all go into one hash table."""
        slots = self._slots_for(edges)
        launch(
            typed_kernels._draw_keys_kernel,
            programs_for(edges, self._block),
            keys_ptr=self._draw_keys,
            item_totals_ptr=self._item_totals,
            bound_ptr=self._bound,
            state_ptr=self._state,
            ends_ptr=self._ends,
            sums_ptr=self._sums,
            table_address=address(self._draw_table),
            table_vectors=slots // SLOTS_PER_VECTOR,
            BLOCK=self._block,
            num_warps=self.config["num_warps"],
        )
        launch_insert(
            self.config,
            table=self._draw_table,
            slots=slots,
            link=self._numbering.link,
            keys=self._draw_keys,
            totals=self._item_totals,
            edges=edges,
        )

    def _launch_pick(self, hop: int, edges: int) -> None:
        launch(
            typed_kernels._pick_items_kernel,
            programs_for(edges, self._block),
            keys_ptr=self._numbering.keys,
            dst_ptr=self.buffers.dst,
            edges_ptr=self.buffers.edges,
            edge_rule_ptr=self._edge_rule,
            totals_ptr=self._totals,
            start_ptr=self._start,
            bound_ptr=self._bound,
            state_ptr=self._state,
            owner_ptr=self._owner,
            rule_ptr=self._rule,
            ends_ptr=self._ends,
            sums_ptr=self._sums,
            item_totals_ptr=self._item_totals,
            draw_table_ptr=None if self.plan.replace else self._draw_table,
            link_ptr=self._numbering.link,
            tree_ptr=self.buffers.tree,
            row_ptr=self.graph.row,
            edge_ids_ptr=self.graph.edge_ids,
            ranks_after_ptr=self.graph.ranks_after,
            num_hidden=self._num_hidden,
            tree_stride=self.plan.tree_stride,
            num_nodes=self.plan.num_nodes,
            num_seeds=self._num_seeds,
            hop=hop,
            BLOCK=self._block,
            num_warps=self.config["num_warps"],
        )

    def _launch_tally(self) -> None:
        launch(
            typed_kernels._tally_kernel,
            self._hops + 1,
            sizes_ptr=self.sizes,
            totals_ptr=self._totals,
            nodes_ptr=self.buffers.nodes,
            edge_rule_ptr=self._edge_rule,
            first_nodes_ptr=self.rules.first_nodes,
            num_kinds=self.rules.first_nodes.shape[0] - 1,
            num_rules=self._edge_types,
            hops=self._hops,
            LANES=TYPE_LANES,
            num_warps=1,
        )
