"""The launches of one typed sample. Memory is padded to each hop's capacity, so the host never waits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div
from tkernels.language.launching import address, launch, scratch
from tkernels.ops.sampling.gpu import typed_kernels as kernels
from tkernels.ops.sampling.gpu.hop_numbering_kernels import _insert_hop_kernel, _rank_hop_kernel, _write_hop_kernel
from tkernels.ops.sampling.gpu.picking_kernels import _scan_totals_kernel
from tkernels.ops.sampling.gpu.sampling_launches import MOST_IDS, SCAN_LANES, _probing, _programs

TYPE_LANES = 64


class TypedPlan(NamedTuple):
    """What a call asks for, other than in tensors."""

    num_nodes: int
    # For each hop, the most items and the most edges that there is room for.
    items: Sequence[int]
    edges: Sequence[int]
    replace: bool
    disjoint: bool
    latest: bool
    # That of `hiding.Hidden`.
    tree_stride: int = 0


def launch_typed(
    config: Config,
    sizes: Tensor,
    graph: Sequence[Any],
    seeds: Tensor,
    seed_time: Tensor | None,
    random_seed: Tensor,
    rules: Sequence[Tensor],
    plan: TypedPlan,
    buffers: Sequence[Any],
) -> None:
    """Fill `sizes` and the start of each buffer.

    Args:
        graph: `colptr`, `row`, `edge_ids` and `edge_time`, and then the keys and the `ranks_after` of `hiding.Hidden`.
        rules: `first_nodes`, and then each field of the table as a vector.
        buffers: The tensors of `Found`, padded.
    """
    colptr, row, edge_ids, edge_time, hidden_keys, ranks_after = graph
    nodes, src, dst, edges, tree = buffers
    hiding = 0 if hidden_keys is None else hidden_keys.shape[0], plan.tree_stride
    first_nodes, _, target, shift, stream, fanout, is_timed, *_ = rules
    hops, count, num_nodes = len(plan.edges), seeds.shape[0], plan.num_nodes
    kinds, edge_types = first_nodes.shape[0] - 1, target.shape[0] // hops
    block, wide_block, warps = config["PROBE_BLOCK"], config["BLOCK"], config["num_warps"]
    probe_warps, has_ptx = _probing(config)

    def narrow(length: int) -> Tensor:
        return scratch(length, torch.int32, seeds)

    def wide(length: int) -> Tensor:
        return scratch(length, torch.int64, seeds)

    def slots_for(keys: int) -> int:
        return 4 * ceil_div(min(config["SLOTS_PER_ID"] * keys, 2 * MOST_IDS), 4)

    # The largest hop's scratch serves them all.
    item_blocks, most = ceil_div(max(plan.items), block), max(plan.edges)
    totals, item_totals, keys, edge_rule = wide(4 + 2 * hops), wide(5), wide(count + src.shape[0]), narrow(src.shape[0])
    layout = wide(edge_types), wide(edge_types), wide((hops + 1) * edge_types)
    per_item = [make(item_blocks * block) for make in (wide, wide, wide, narrow, narrow, narrow)] + [wide(item_blocks)]
    _, bound, state, _, _, ends, sums = per_item
    link, node_sums, table = narrow(most), wide(ceil_div(most, wide_block)), narrow(slots_for(nodes.shape[0]))
    draw_keys, draw_table = (None, None) if plan.replace else (wide(most), narrow(slots_for(most)))

    vectors = table.shape[0] // 4
    launch(
        kernels._enter_seeds_kernel,
        max(_programs(count, block), _programs(vectors, 4 * block)),
        *(totals, nodes, tree, keys, seeds, address(table), vectors, num_nodes, count, block),
        num_warps=warps,
    )
    for hop, (items, room) in enumerate(zip(plan.items, plan.edges, strict=True)):
        of_rules = (first_nodes, target, fanout, edge_types, hop, items, TYPE_LANES)
        launch(kernels._lay_out_kernel, 1, item_totals, *layout, totals, nodes, *of_rules, num_warps=1)
        launch(
            kernels._count_items_kernel,
            _programs(items, block),
            *(*per_item, item_totals, *layout, shift, stream, fanout, is_timed, nodes, tree, colptr, edge_time),
            *(seed_time, random_seed, hidden_keys, *hiding),
            *(edge_types, hop, int(plan.replace), int(plan.latest), block),
            num_warps=warps,
            **({"maxnreg": 128} if has_ptx else {}),  # Left to itself, ptxas for sm_80 stops at 48 and spills.
        )
        launch(_scan_totals_kernel, 1, item_totals, sums, 4, block, room, room, SCAN_LANES, num_warps=8)
        if draw_table is not None:
            slots = slots_for(room)
            drawing = (draw_keys, item_totals, bound, state, ends, sums, address(draw_table), slots // 4, block)
            launch(kernels._draw_keys_kernel, _programs(room, block), *drawing, num_warps=warps)
            probing = (draw_table, link, draw_keys, item_totals, slots, 0, 0, 0, block, has_ptx)
            launch(_insert_hop_kernel, _programs(room, block), *probing, num_warps=probe_warps)
        launch(
            kernels._pick_items_kernel,
            _programs(room, block),
            *(keys, dst, edges, edge_rule, totals, *per_item, item_totals, draw_table, link),
            *(tree, row, edge_ids, ranks_after, *hiding, num_nodes, count, hop, block),
            num_warps=warps,
        )
        probing = (table, link, keys, totals, table.shape[0], int(hop == 0), count, hop, block, has_ptx)
        launch(_insert_hop_kernel, _programs(room + (hop == 0) * count, block), *probing, num_warps=probe_warps)
        launch(_rank_hop_kernel, _programs(room, wide_block), link, node_sums, table, totals, count, hop, wide_block)
        scanning = (totals, node_sums, 2 * hop + 5, wide_block, room, MOST_IDS, SCAN_LANES)
        launch(_scan_totals_kernel, 1, *scanning, num_warps=8)
        writing = (src, nodes, tree, dst, keys, link, node_sums, totals, num_nodes, count, hop)
        launch(_write_hop_kernel, _programs(room, wide_block // 2), *writing, wide_block, wide_block // 2)
    tallying = (sizes, totals, nodes, edge_rule, first_nodes, kinds, edge_types, hops, TYPE_LANES)
    launch(kernels._tally_kernel, hops + 1, *tallying, num_warps=1)
