"""The workload and the sweep of typed sampling, on a generated relational database.

Each table of the database is a node type. Each foreign key is an edge type, and so is its reverse.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.random_inputs import Draw
from tkernels.ops.sampling.ragged import positions_in
from tkernels.ops.sampling.rules import Rules
from tkernels.ops.sampling.sample_typed import sample_typed
from tkernels.ops.sampling.typed_graph import Relation, TypedGraph
from tkernels.perf.rivals import typed_baseline
from tkernels.perf.rivals.typed_baseline import SECONDS, PreparedTypes
from tkernels.perf.workloads.cases import Sizer, Workload


class TableSchema(NamedTuple):
    rows: int
    has_times: bool = False
    # The tables that its foreign keys point to.
    parents: tuple[str, ...] = ()


# The seeds are users, and the baseline needs their table to come first.
SCHEMA = {
    "user": TableSchema(50_000, has_times=True, parents=("region",)),
    "item": TableSchema(20_000, parents=("brand", "category")),
    "brand": TableSchema(500),
    "category": TableSchema(100),
    "region": TableSchema(50),
    "store": TableSchema(300, parents=("region",)),
    "order": TableSchema(400_000, has_times=True, parents=("user", "store")),
    "line": TableSchema(800_000, has_times=True, parents=("order", "item")),
    "review": TableSchema(200_000, has_times=True, parents=("user", "item")),
    "click": TableSchema(800_000, has_times=True, parents=("user", "item")),
    "ticket": TableSchema(30_000, has_times=True, parents=("user", "order")),
    "refund": TableSchema(30_000, has_times=True, parents=("user", "line")),
}
SHAPES = "12 node types, 32 edge types, 2.3M nodes, 9.2M edges"

_USERS = 20_000
_SEEDS = 512
_FANOUTS = [128, 64]
# In the sweep the database grows with the number of seeds, and has its full size for the last.
_SWEPT_SEEDS = (8, 64, 2048)
_RESULT_BYTES_A_SEED = 6000


class Database(NamedTuple):
    # For each table, its number of rows, and the time of each row if it has times.
    rows: dict[str, int]
    times: dict[str, Tensor]
    edges: dict[tuple[str, str, str], Tensor]
    # The users to take as seeds, and the time at which to sample each.
    users: Tensor
    user_times: Tensor


def database(draw: Draw, sized: Sizer) -> Database:
    rows = {table: sized(schema.rows) for table, schema in SCHEMA.items()}
    times = {}
    edges = {}
    for table, schema in SCHEMA.items():
        count = rows[table]
        if schema.has_times:
            times[table] = torch.randperm(count, device=draw.device, generator=draw.generator) * (SECONDS // count)
        for parent in schema.parents:
            uniform = torch.rand(count, dtype=torch.float64, device=draw.device, generator=draw.generator)
            keys = (uniform**2 * rows[parent]).long()  # The square makes the parent's first rows the popular ones.
            edges[table, f"f2p_{parent}", parent] = torch.stack([positions_in(keys), keys])
            edges[parent, f"rev_f2p_{parent}", table] = torch.stack([keys, positions_in(keys)])

    users = draw.indices((_USERS,), rows["user"])
    user_times = SECONDS // 2 + draw.indices(users.shape, SECONDS // 2)
    return Database(rows, times, edges, users, user_times)


def _build(seeds: int, draw: Draw, sized: Sizer) -> Sequence[Any]:
    rows, times, edges, users, user_times = database(draw, sized)
    relations: dict[Any, Relation] = {}
    for edge_type, edge_index in edges.items():
        source, _, target = edge_type
        graph = tk.Graph(edge_index, (rows[source], rows[target]), node_time=times.get(source))
        relations[edge_type] = Relation(source, target, graph)

    typed = TypedGraph(rows, relations)
    rules = typed.rules(dict.fromkeys(relations, _FANOUTS), len(_FANOUTS))
    prepared = typed_baseline.prepare(typed, rules, users.device)
    count = sized(seeds)
    return typed, rules, users[:count].clone(), user_times[:count].clone(), prepared


def _ours(typed: TypedGraph, rules: Rules, seeds: Tensor, seed_time: Tensor, _: PreparedTypes) -> list[Tensor]:
    sample = sample_typed(
        typed, rules, {"user": seeds}, random_seed=0, seed_time={"user": seed_time}, temporal_strategy="last"
    )
    return [*sample.nodes.values(), *sample.src.values(), *sample.dst.values(), *sample.edges.values()]


def _torchs(typed: TypedGraph, _: Rules, seeds: Tensor, seed_time: Tensor, prepared: PreparedTypes) -> list[Tensor]:
    return typed_baseline.sample_latest(typed, prepared, seeds, seed_time, _FANOUTS)


TYPED_WORKLOAD = Workload(
    name="Sampling, typed",
    op="sample_typed",
    shapes=f"{_SEEDS} seeds x {_FANOUTS}, the latest; {SHAPES}",
    function=_ours,
    baseline=_torchs,
    build=partial(_build, _SEEDS),
    target=5,
)


def typed_sweep(largest_result_bytes: int) -> Iterator[Workload]:
    most_seeds = _SWEPT_SEEDS[-1]

    def build(seeds: int, draw: Draw, _: Sizer) -> Sequence[Any]:
        return _build(most_seeds, draw, lambda size: max(size * seeds // most_seeds, 1))

    for seeds in _SWEPT_SEEDS:
        if seeds * _RESULT_BYTES_A_SEED <= largest_result_bytes:
            yield Workload(
                name=f"sample_typed, {seeds:,} seeds x {_FANOUTS}",
                op="sample_typed",
                shapes="the latest; 12 node types, 32 edge types",
                function=_ours,
                baseline=_torchs,
                build=partial(build, seeds),
                group="sweep",
                shrinks=False,
            )
