"""The launches of one call of the sampler, and their memory.

Memory is padded to each hop's capacity, the most edges that it could have, so the host never waits. Where there is no
useful capacity, the host reads each hop's size after the scan, and the memory grows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.core.space import Config
from tkernels.language.addressing import ceil_div, integer_for
from tkernels.language.definitions import TRITON_DTYPES
from tkernels.language.launching import address, current_device, launch, scratch
from tkernels.ops.sampling.gpu.hop_numbering_kernels import _insert_hop_kernel, _rank_hop_kernel, _write_hop_kernel
from tkernels.ops.sampling.gpu.picking_kernels import (
    _count_edges_kernel,
    _draw_kernel,
    _pick_kernel,
    _scan_totals_kernel,
)
from tkernels.shapes.sampling import EVERY_EDGE

# Seeds and edges together. With two slots for each, and a stride past the end, every index fits in int32.
MOST_IDS = 2**30 - 2**25
# Programs loop over blocks, so that a capacity far above the sample costs few idle ones.
MOST_PROGRAMS = 2**14
# Up to this fanout an edge reads all the draws before its own, which costs less than a hash table and its launch.
LONGEST_LIST = 64
MOST_LISTED_DRAWS = 2**27
SCAN_LANES = 1024


class Columns(NamedTuple):
    """The parts of a `Graph`."""

    colptr: Tensor
    row: Tensor
    edge_ids: Tensor | None
    edge_time: Tensor | None
    node_time: Tensor | None
    num_sources: int


class Plan(NamedTuple):
    """What a call asks for, other than in tensors."""

    fanouts: Sequence[int]
    # For each hop. If the memory grows, these are only guesses at the size of the work.
    capacities: Sequence[int]
    replace: bool
    disjoint: bool
    latest: bool
    # `(stream, first_position)` asks for one hop that is not numbered.
    single_hop: tuple[int, int] | None


class Buffers(NamedTuple):
    """The fields of a `Sample`, padded. A single hop has its counts in `nodes` and its neighbours in `src`."""

    nodes: Any
    tree: Any
    src: Any
    dst: Any
    edges: Any


@dataclass
class Growing:
    """Given to a call whose memory must grow, which leaves its buffers here. It has no hash, so no cache keeps it."""

    buffers: Buffers | None = None


@dataclass
class Call:
    config: Config
    totals: Tensor
    graph: Columns
    seeds: Tensor
    seed_time: Tensor | None
    random_seed: Tensor
    plan: Plan
    buffers: Buffers
    grows: bool
    # Scratch, by name, which a later hop uses again if it is long enough.
    kept: dict[str, Tensor] = field(default_factory=dict)


def most_new_nodes(edges: int, seeds: int, num_nodes: int, disjoint: bool) -> int:
    return min(edges, num_nodes * (seeds if disjoint else 1))


def buffer_lengths(edges: int, seeds: int, num_nodes: int, plan: Plan) -> tuple[int | None, ...]:
    """For each field of `Buffers`; None for one that is not needed."""
    if plan.single_hop is not None:
        return seeds, None, edges, None, edges
    nodes = seeds + most_new_nodes(edges, seeds, num_nodes, plan.disjoint)
    return nodes, nodes if plan.disjoint else None, edges, edges, edges


def _num_nodes(call: Call) -> int:
    return call.graph.colptr.shape[0] - 1


def _new_nodes(call: Call, edges: int) -> int:
    return most_new_nodes(edges, call.seeds.shape[0], _num_nodes(call), call.plan.disjoint)


def _scratch(call: Call, name: str, length: int, dtype: torch.dtype) -> Tensor:
    if name not in call.kept or call.kept[name].shape[0] < length:
        call.kept[name] = scratch(max(length, 1), dtype, call.seeds)
    return call.kept[name]


def _lengthened(vector: Tensor, length: int) -> Tensor:
    if vector.shape[0] >= length:
        return vector
    longer = scratch(max(length, 2 * vector.shape[0]), vector.dtype, vector)
    longer[: vector.shape[0]] = vector
    return longer


def _make_room(call: Call, edges: int) -> None:
    seeds = call.seeds.shape[0]
    pairs = zip(call.buffers, buffer_lengths(max(edges, 1), seeds, _num_nodes(call), call.plan), strict=True)
    call.buffers = Buffers(*[None if length is None else _lengthened(buffer, length) for buffer, length in pairs])
    if "keys" in call.kept:
        call.kept["keys"] = _lengthened(call.kept["keys"], seeds + edges)


def _programs(items: int, block: int) -> int:
    return min(max(ceil_div(items, block), 1), MOST_PROGRAMS)


def _probing(config: Config) -> tuple[int, bool]:
    """The warps of a kernel that claims slots, and whether it may use PTX. See `launch_numbering`."""
    device = current_device()
    if device.arch.startswith("gfx"):
        return config["PROBE_BLOCK"] // (64 if device.arch.startswith("gfx9") else 32), False
    return config["num_warps"], device.is_gpu


def _scan(call: Call, sums: Tensor, at: int, block: int, room: int, room_in_all: int = MOST_IDS) -> None:
    launch(_scan_totals_kernel, 1, call.totals, sums, at, block, room, room_in_all, SCAN_LANES, num_warps=8)


def _node_scratch(call: Call, width: int) -> tuple[Tensor, ...]:
    """For a frontier of up to `width` nodes: each one's start, degree and state, and the two levels of their counts."""
    block = call.config["PROBE_BLOCK"]
    blocks = ceil_div(width, block)
    is_narrow = integer_for(call.graph.row.shape[0]) is TRITON_DTYPES[torch.int32]
    offset = torch.int32 if is_narrow else torch.int64
    per_node = (("start", offset), ("degree", offset), ("state", torch.int64), ("ends", torch.int32))
    vectors = [_scratch(call, name, blocks * block, dtype) for name, dtype in per_node]
    return *vectors, _scratch(call, "edge sums", blocks, torch.int64)


def _edge_scratch(call: Call, edges: int) -> tuple[Tensor, Tensor]:
    sums = _scratch(call, "node sums", ceil_div(edges, call.config["BLOCK"]), torch.int64)
    return _scratch(call, "link", edges, torch.int32), sums


def _node_table(call: Call, edges: int) -> tuple[Tensor, bool]:
    """A table with room for a sample of so many edges, and whether it is new, and so still to be emptied."""
    slots = call.config["SLOTS_PER_ID"] * (call.seeds.shape[0] + _new_nodes(call, edges))
    table = call.kept.get("table")
    if table is not None and table.shape[0] >= min(slots, 2 * MOST_IDS):
        return table, False
    # Doubling keeps the keys that are inserted again in proportion to the new ones.
    slots = min(max(slots, 0 if table is None else 2 * table.shape[0]), 2 * MOST_IDS)
    return _scratch(call, "table", 4 * ceil_div(slots, 4), torch.int32), True


def _launch_hop(call: Call, hop: int, width: int, edges_before: int) -> int:
    """Launch a hop from a frontier of up to `width` nodes, and return how many edges it can have."""
    graph, plan, totals, seeds = call.graph, call.plan, call.totals, call.seeds.shape[0]
    block, warps = call.config["PROBE_BLOCK"], call.config["num_warps"]
    takes_all, is_numbered = plan.fanouts[hop] == EVERY_EDGE, plan.single_hop is None
    fanout = 2**31 - 1 if takes_all else plan.fanouts[hop]
    replace, latest = int(plan.replace and not takes_all), int(plan.latest and not takes_all)
    is_floyd = not (takes_all or replace or latest)
    edges = MOST_IDS - seeds - edges_before if call.grows else plan.capacities[hop]
    # Every node has room in the lists, so in a sparse graph they could dwarf the sample.
    lists_fit = width * fanout <= min(MOST_LISTED_DRAWS, 4 * edges + 2**20)
    listed = fanout if is_floyd and fanout <= LONGEST_LIST and lists_fit else 0
    is_hashed = is_floyd and not listed

    per_node = _node_scratch(call, width)
    draws = scratch(max(width * listed, 1), per_node[0].dtype, call.seeds)
    draw_vectors = ceil_div(edges, 2) if is_hashed and not call.grows else 0
    draw_table = _scratch(call, "draw table", 4 * draw_vectors, torch.int32)
    nodes, tree = call.buffers.nodes, call.buffers.tree
    launch(
        _count_edges_kernel,
        max(_programs(width, block), _programs(draw_vectors, 16 * block)),
        *(totals, *per_node, draws),
        *((None, nodes, tree, call.kept["keys"]) if is_numbered else (nodes, None, None, None)),
        *(nodes if hop else call.seeds, graph.colptr, None if graph.node_time is None else graph.row),
        *(graph.edge_time if graph.node_time is None else graph.node_time, call.seed_time, call.random_seed),
        *(address(draw_table), draw_vectors, _num_nodes(call), graph.num_sources, graph.row.shape[0]),
        *(seeds, hop, *(plan.single_hop or (hop, 0)), fanout, replace, latest, listed, width),
        *(graph.node_time is not None, TRITON_DTYPES[draws.dtype], block),
        num_warps=warps,
    )
    _scan(call, per_node[-1], 2 * hop + 4, block, edges, MOST_IDS if call.grows else call.buffers.edges.shape[0])
    if call.grows:
        edges = int(totals[2 * hop + 4]) - edges_before
        _make_room(call, edges_before + edges)
        if is_hashed:
            draw_table = _scratch(call, "draw table", 2 * edges, torch.int32).fill_(-1)

    link, _ = _edge_scratch(call, edges if is_hashed or is_numbered else 0)
    if is_hashed:
        probe_warps, has_ptx = _probing(call.config)
        arguments = (draw_table, link, totals, *per_node[1:], hop, fanout, block, has_ptx)
        launch(_draw_kernel, _programs(edges, block), *arguments, num_warps=probe_warps)
    all_edges = edges_before + edges if call.grows else call.buffers.edges.shape[0]
    table, is_table_new = _node_table(call, all_edges) if is_numbered else (link, False)
    table_vectors = table.shape[0] // 4 if is_table_new else 0
    launch(
        _pick_kernel,
        max(_programs(edges, block), _programs(table_vectors, 4 * block)),
        *(call.kept["keys"] if is_numbered else call.buffers.src, call.buffers.dst, call.buffers.edges),
        *(totals, *per_node, draws, draw_table if is_hashed else None, link),
        *(call.buffers.tree, graph.row, graph.edge_ids, address(table), table_vectors),
        *(graph.num_sources, seeds if is_numbered else 0, hop, fanout, replace, listed, width, block),
        num_warps=warps,
    )
    if is_numbered:
        _launch_numbering(call, hop, edges, seeds + edges_before if is_table_new else 0)
    return edges


def _launch_numbering(call: Call, hop: int, edges: int, earlier_keys: int) -> None:
    """`earlier_keys` is how many keys a new table lacks; else 0."""
    totals, seeds, keys, table = call.totals, call.seeds.shape[0], call.kept["keys"], call.kept["table"]
    probe_block, block = call.config["PROBE_BLOCK"], call.config["BLOCK"]
    (link, sums), (probe_warps, has_ptx) = _edge_scratch(call, edges), _probing(call.config)
    launch(
        _insert_hop_kernel,
        _programs(earlier_keys + edges, probe_block),
        *(table, link, keys, totals, table.shape[0], int(earlier_keys > 0), seeds, hop, probe_block, has_ptx),
        num_warps=probe_warps,
    )
    launch(_rank_hop_kernel, _programs(edges, block), link, sums, table, totals, seeds, hop, block, num_warps=4)
    _scan(call, sums, 2 * hop + 5, block, edges)
    nodes, tree, src, dst, _ = call.buffers
    launch(
        _write_hop_kernel,
        _programs(edges, block // 2),
        *(src, nodes, tree, dst, keys, link, sums, totals, _num_nodes(call), seeds, hop, block, block // 2),
        num_warps=4,
    )


def launch_sampling(call: Call) -> None:
    """Fill `call.totals` and the start of each buffer. If the memory grows, the buffers begin as None."""
    seeds, capacities = call.seeds.shape[0], call.plan.capacities
    if call.grows:
        lengths = buffer_lengths(1, seeds, _num_nodes(call), call.plan)
        call.buffers = Buffers(*[length and scratch(length, torch.int64, call.seeds) for length in lengths])
    else:  # The largest hop's scratch serves them all.
        _node_scratch(call, max([seeds, *[_new_nodes(call, edges) for edges in capacities[:-1]]]))
        if call.plan.single_hop is None:
            _edge_scratch(call, max(capacities))
    if call.plan.single_hop is None:
        is_narrow = not call.plan.disjoint and _num_nodes(call) < 2**31
        _scratch(call, "keys", seeds + call.buffers.edges.shape[0], torch.int32 if is_narrow else torch.int64)
    width, edges_before = seeds, 0
    for hop in range(len(capacities)):
        edges = _launch_hop(call, hop, width, edges_before)
        width, edges_before = _new_nodes(call, edges), edges_before + edges
