"""A relational database as a typed, temporal graph; its workloads; and torch's composition for them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.ops.sampling.ragged import positions_in, spread
from tkernels.ops.sampling.rules import SHIFT, TARGET, Rules
from tkernels.ops.sampling.sample_typed import sample_typed
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.perf.workloads.cases import Sizer, Workload

SECONDS = 1000 * 86_400
# For each table: its rows, whether they have times, and the tables that its foreign keys point to.
SCHEMA = {
    "user": (50_000, True, ["region"]),
    "item": (20_000, False, ["brand", "category"]),
    "brand": (500, False, []),
    "category": (100, False, []),
    "region": (50, False, []),
    "store": (300, False, ["region"]),
    "order": (400_000, True, ["user", "store"]),
    "line": (800_000, True, ["order", "item"]),
    "review": (200_000, True, ["user", "item"]),
    "click": (800_000, True, ["user", "item"]),
    "ticket": (30_000, True, ["user", "order"]),
    "refund": (30_000, True, ["user", "line"]),
}
SHAPES = "12 node types, 32 edge types, 2.3M nodes, 9.2M edges"
_USERS, _SEEDS, _FANOUTS = 20_000, 512, [128, 64]
# A sweep's database grows with its seeds, and is whole for the last.
_SWEPT_SEEDS = (8, 64, 2048)
_RESULT_BYTES_A_SEED = 6000


class Database(NamedTuple):
    """Each foreign key is skewed, and is an edge type and its reverse. `users` are asked about at `user_times`."""

    rows: dict[str, int]
    times: dict[str, Tensor]
    edges: dict[tuple[str, str, str], Tensor]
    users: Tensor
    user_times: Tensor


def database(draw: Draw, sized: Sizer) -> Database:
    drawn: dict[str, Any] = {"device": draw.device, "generator": draw.generator}
    rows, times, edges = {table: sized(count) for table, (count, _, _) in SCHEMA.items()}, {}, {}
    for table, (_, is_timed, parents) in SCHEMA.items():
        if is_timed:
            times[table] = torch.randperm(rows[table], **drawn) * (SECONDS // rows[table])
        for parent in parents:
            keys = (torch.rand(rows[table], dtype=torch.float64, **drawn) ** 2 * rows[parent]).long()
            edges[table, f"f2p_{parent}", parent] = torch.stack([positions_in(keys), keys])
            edges[parent, f"rev_f2p_{parent}", table] = torch.stack([keys, positions_in(keys)])
    users = draw.indices((_USERS,), rows["user"])
    return Database(rows, times, edges, users, SECONDS // 2 + draw.indices(users.shape, SECONDS // 2))


class _Prepared(NamedTuple):
    """Our index, in which all types share one numbering; and as in `sampling_baseline`, a timeline of its edges."""

    colptr: Tensor
    row: Tensor
    edge_ids: Any
    timeline: Tensor
    first_nodes: Tensor
    targets: Tensor
    shifts: Tensor


def _ours(typed: TypedGraph, rules: Rules, seeds: Tensor, seed_time: Tensor, _: _Prepared) -> list[Tensor]:
    sample = sample_typed(
        typed, rules, {"user": seeds}, random_seed=0, seed_time={"user": seed_time}, temporal_strategy="last"
    )
    return [*sample.nodes.values(), *sample.src.values(), *sample.dst.values(), *sample.edges.values()]


def _torchs(typed: TypedGraph, _: Rules, seeds: Tensor, seed_time: Tensor, prepared: _Prepared) -> list[Tensor]:
    """All types of a hop together, too. It draws nothing, as no type without times has more edges than its fanout."""
    colptr, row, edge_ids, timeline, first_nodes, targets, shifts = prepared
    nodes, tree, begin, hops = seeds, positions_in(seeds), 0, []  # The users are the first type.
    for fanout in _FANOUTS:
        kinds, known = torch.bucketize(nodes[begin:], first_nodes[1:], right=True), len(nodes)
        rule, owner = (targets[:, None] == kinds).nonzero(as_tuple=True)
        owner += begin
        column = nodes[owner] + shifts[rule]
        end = torch.searchsorted(timeline, column * SECONDS + seed_time[tree[owner]], right=True)
        start = torch.maximum(colptr[column], end - fanout)
        item, number = spread(end - start)
        places, owner = start[item] + number, owner[item]
        nodes, tree = torch.cat([nodes, row[places]]), torch.cat([tree, tree[owner]])
        distinct, inverse = (tree * first_nodes[-1] + nodes).unique(return_inverse=True)
        every = positions_in(inverse)
        first = every.new_full(distinct.shape, len(every)).scatter_reduce_(0, inverse, every, "amin")[inverse]
        is_new = first == every
        hops.append((rule[item], (is_new.cumsum(0) - 1)[first[known:]], owner, edge_ids[places].long()))
        new = is_new.nonzero()[:, 0]
        nodes, tree, begin = nodes[new], tree[new], known
    rule, src, dst, edges = map(torch.cat, zip(*hops, strict=True))
    kinds, by_kind = torch.bucketize(nodes, first_nodes[1:], right=True).sort(stable=True)
    rule, by_rule = rule.sort(stable=True)
    node_bounds = torch.searchsorted(kinds, positions_in(first_nodes))
    within_type = torch.empty_like(nodes).scatter_(0, by_kind, positions_in(nodes) - node_bounds[kinds])
    edge_bounds = torch.searchsorted(rule, positions_in(targets)).tolist()[1:]
    by_edge_type = [each[by_rule].tensor_split(edge_bounds) for each in (within_type[src], within_type[dst], edges)]
    by_node_type = (nodes[by_kind] - first_nodes[kinds]).tensor_split(node_bounds.tolist()[1:-1])
    return [*by_node_type, *[parts[at] for parts in by_edge_type for at in typed.edge_types.values()]]


def _build(seeds: int, draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows, times, edges, users, user_times = database(draw, sized)
    relations: dict[Any, Relation] = {}
    for name, edge_index in edges.items():
        source, _, target = name
        graph = tk.Graph(edge_index, (rows[source], rows[target]), node_time=times.get(source))
        relations[name] = Relation(source, target, graph)
    typed, count = TypedGraph(rows, relations), sized(seeds)
    graph, rules = typed.graph, typed.rules(dict.fromkeys(relations, _FANOUTS), len(_FANOUTS))
    assert graph.edge_time is not None
    timeline = torch.repeat_interleave(graph.colptr.diff().long()) * SECONDS + graph.edge_time
    tables = map(users.new_tensor, (rules.first_nodes, rules.table[0, :, TARGET], rules.table[0, :, SHIFT]))
    prepared = _Prepared(graph.colptr, graph.row, graph.edge_ids, timeline, *tables)
    return typed, rules, users[:count].clone(), user_times[:count].clone(), prepared


TYPED_WORKLOAD = Workload(
    "Sampling, typed",
    "sample_typed",
    f"{_SEEDS} seeds x {_FANOUTS}, the latest; {SHAPES}",
    _ours,
    _torchs,
    partial(_build, _SEEDS),
    target=5,
)


def typed_sweep(largest_result_bytes: int) -> Iterator[Workload]:
    def build(seeds: int, draw: Draw, _: Sizer) -> Sequence[Any]:
        return _build(_SWEPT_SEEDS[-1], draw, lambda size: max(size * seeds // _SWEPT_SEEDS[-1], 1))

    for seeds in _SWEPT_SEEDS:
        if seeds * _RESULT_BYTES_A_SEED <= largest_result_bytes:
            name, shapes = f"sample_typed, {seeds:,} seeds x {_FANOUTS}", "the latest; 12 node types, 32 edge types"
            yield Workload(
                name, "sample_typed", shapes, _ours, _torchs, partial(build, seeds), group="sweep", shrinks=False
            )
