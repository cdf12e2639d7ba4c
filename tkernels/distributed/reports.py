"""The first collective of every step. Each rank reports what only it can see, so that all ranks raise together."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# Ranks name a dtype to each other by its place here.
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


class Step(IntEnum):
    EMBEDDING = 0
    GATHER_ROWS = 1
    BACKWARD = 2
    LOAD = 3


_DOING = {
    Step.EMBEDDING: "calls a ShardedEmbedding",
    Step.GATHER_ROWS: "calls gather_rows",
    Step.BACKWARD: "runs the backward pass of a lookup",
    Step.LOAD: "loads a sharded state",
}
_ORDER_RULES = {
    Step.EMBEDDING: (
        "every rank must call its tables in the same order. Tables of one shape are told apart by their keys in the"
        " modules that hold them, and then by the order of their creation, so those must agree too"
    ),
    Step.GATHER_ROWS: "every rank must gather from its tables in the same order, and replace them together",
    Step.BACKWARD: "every rank must run the backward passes of its lookups in the same order",
}


class Problem(IntEnum):
    NONE = 0
    ID_RANGE = 1
    ID_TYPE = 2
    SHARD_SIZE = 3
    FOREIGN_SHARD = 4


class Report(NamedTuple):
    step: int
    problem: int = Problem.NONE
    value: int = 0  # The one at fault.
    rows: int = 0
    width: int = 0
    dtype: int = 0
    subject: int = 0  # Which table, or in a backward pass which lookup.
    fingerprint: int = 0  # Of the shard of a new table.
    proposed_tag: int = 0  # Rank 0's becomes the name of this lookup on all ranks.


class OrderError(RuntimeError):
    """The ranks met in one collective with different tables or lookups."""


def exchange_reports(
    report: Report, mesh: DeviceMesh, counts: Tensor | None = None
) -> tuple[list[Report], list[int], list[int]]:
    """Send `report` to all ranks and `counts[r]` to rank r, and raise on all if any rank has a problem.

    Returns every rank's report, the counts sent and the counts received. All steps send the same number of bytes, so
    ranks that are at different steps still understand each other.
    """
    if counts is None:
        counts = torch.zeros(mesh.size(), dtype=torch.int64, device=mesh.device_type)
    outgoing = torch.cat([counts[:, None], counts.new_tensor(report).expand(mesh.size(), -1)], 1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=mesh.get_group())
    sent, received, *fields = torch.cat([counts[None], incoming.t()]).tolist()
    reports = [Report(*each) for each in zip(*fields, strict=True)]
    _check_same_step_and_shape(reports)
    _check_problems(reports)
    _check_same_subject(reports)
    _check_distinct_shards(reports)
    return reports, sent, received


def _check_same_step_and_shape(reports: Sequence[Report]) -> None:
    steps = [_DOING[Step(report.step)] for report in reports]
    tables = [f"[{report.rows}, {report.width}] of {DTYPES[report.dtype]}" for report in reports]
    for rank, (step, table) in enumerate(zip(steps, tables, strict=True)):
        if step != steps[0]:
            raise RuntimeError(f"the ranks are out of step: rank 0 of the mesh {steps[0]} while rank {rank} {step}")
        if table != tables[0]:
            raise ValueError(
                f"the ranks disagree on the table: it is {tables[0]} on rank 0 of the mesh and {table} on rank {rank}"
                " (all must call their tables in the same order, and DTensor.from_local needs shape= and stride= if"
                " the shards are uneven)"
            )


def _check_problems(reports: Sequence[Report]) -> None:
    for rank, report in enumerate(reports):
        where, value, rows = f"on rank {rank} of the mesh", report.value, report.rows
        if report.problem == Problem.ID_RANGE:
            raise IndexError(f"the id {value} {where} is out of range for a table of {rows} rows")
        if report.problem == Problem.ID_TYPE:
            raise TypeError(f"ids must be a plain int32 or int64 tensor on the table's device, but {where} it is not")
        if report.problem == Problem.SHARD_SIZE:
            raise ValueError(f"the shard {where} has {value} rows, which is not what Shard(0) gives it of {rows}")
        if report.problem == Problem.FOREIGN_SHARD:
            raise RuntimeError(
                f"the shard {where} was saved by another rank or on another mesh: torch.save writes only the rows of"
                " the rank that calls it. Save with torch.distributed.checkpoint, save full_tensor(), or have each"
                " rank load the file that it saved"
            )


def _check_same_subject(reports: Sequence[Report]) -> None:
    for rank, report in enumerate(reports):
        if report.subject != reports[0].subject:
            rule = _ORDER_RULES[Step(report.step)]
            raise OrderError(f"ranks 0 and {rank} of the mesh are not at the same table or lookup: {rule}")


def _check_distinct_shards(reports: Sequence[Report]) -> None:
    fingerprints = [report.fingerprint for report in reports if report.fingerprint]
    if len(set(fingerprints)) < len(fingerprints):
        raise RuntimeError(
            "two ranks have the same rows in their shards of a new table, as after torch.nn.init with one seed, so "
            "different ids would share a vector. Seed each rank differently, or call reset_parameters() and scale the "
            "weight. To set given rows, pass the whole table to load_state_dict"
        )
