"""The collective that starts every step, in which the ranks check that they agree.

If one rank raised an error by itself, the others would hang in their next collective. So each rank sends all the
others a report of what only it can see. All ranks then make the same checks on the same reports, and raise together.
"""

import hashlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# A report holds only integers, so it names a dtype by its place in this list.
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


class Step(IntEnum):
    """What a rank is about to do."""

    EMBEDDING = 0
    GATHER_ROWS = 1
    BACKWARD = 2
    LOAD = 3


class Problem(IntEnum):
    """What a rank has found wrong with its own arguments. `_check_problems` has the message for each."""

    NONE = 0
    ID_RANGE = 1
    ID_TYPE = 2
    SHARD_SIZE = 3
    FOREIGN_SHARD = 4


class RankReport(NamedTuple):
    """What one rank tells all the others. Each field travels as an int64."""

    step: int
    problem: int = Problem.NONE
    culprit: int = 0  # The id or the shard size that causes the problem.
    # The shape and the dtype of the whole table.
    rows: int = 0
    width: int = 0
    dtype: int = 0
    subject: int = 0  # The table's identity. In a backward pass, the tag of the lookup.
    fingerprint: int = 0  # A digest of the shard if the table is new, or else 0.
    proposed_tag: int = 0  # Rank 0's becomes the tag of this lookup on all ranks.


class OrderError(RuntimeError):
    """The ranks met in one collective with different tables or lookups."""


def digest_of(data: bytes) -> int:
    """A hash that is the same in every process, and small enough for a field of a report."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def exchange_reports(
    report: RankReport, mesh: DeviceMesh, counts: Tensor | None = None
) -> tuple[list[RankReport], list[int], list[int]]:
    """Send `report` to all ranks and `counts[r]` to rank r. Raise on all ranks if anything is wrong on any.

    Every step sends the same number of bytes, so ranks that are at different steps still understand each other.

    Returns:
        Every rank's report, the count that was sent to each rank, and the count that was received from each.
    """
    ranks = mesh.size()
    if counts is None:
        counts = torch.zeros(ranks, dtype=torch.int64, device=mesh.device_type)

    # Row r goes to rank r. It holds the count for that rank, and then the report.
    outgoing = torch.cat([counts[:, None], counts.new_tensor(report).expand(ranks, -1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=mesh.get_group())

    # One `tolist` fetches everything, so the host waits for the device only once.
    sent, received, *fields = torch.cat([counts[None], incoming.t()]).tolist()
    reports = [RankReport(*values) for values in zip(*fields, strict=True)]

    _check_same_step_and_shape(reports)
    _check_problems(reports)
    _check_same_subject(reports)
    _check_distinct_shards(reports)
    return reports, sent, received


# The checks

_STEP_DESCRIPTIONS = {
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


def _check_same_step_and_shape(reports: Sequence[RankReport]) -> None:
    steps = [_STEP_DESCRIPTIONS[Step(report.step)] for report in reports]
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


def _check_problems(reports: Sequence[RankReport]) -> None:
    for rank, report in enumerate(reports):
        where = f"on rank {rank} of the mesh"
        if report.problem == Problem.ID_RANGE:
            raise IndexError(f"the id {report.culprit} {where} is out of range for a table of {report.rows} rows")
        if report.problem == Problem.ID_TYPE:
            raise TypeError(f"ids must be a plain int32 or int64 tensor on the table's device, but {where} it is not")
        if report.problem == Problem.SHARD_SIZE:
            raise ValueError(
                f"the shard {where} has {report.culprit} rows, but Shard(0) divides a table of {report.rows} rows"
                " differently"
            )
        if report.problem == Problem.FOREIGN_SHARD:
            raise RuntimeError(
                f"the shard {where} was saved by another rank or on another mesh: torch.save writes only the rows of"
                " the rank that calls it. Save with torch.distributed.checkpoint, save full_tensor(), or have each"
                " rank load the file that it saved"
            )


def _check_same_subject(reports: Sequence[RankReport]) -> None:
    for rank, report in enumerate(reports):
        if report.subject != reports[0].subject:
            rule = _ORDER_RULES[Step(report.step)]
            raise OrderError(f"ranks 0 and {rank} of the mesh are not at the same table or lookup: {rule}")


def _check_distinct_shards(reports: Sequence[RankReport]) -> None:
    fingerprints = [report.fingerprint for report in reports if report.fingerprint]
    if len(set(fingerprints)) < len(fingerprints):
        raise RuntimeError(
            "two ranks have the same rows in their shards of a new table, as after torch.nn.init with one seed, so "
            "different ids would share a vector. Seed each rank differently, or call reset_parameters() and scale the "
            "weight. To set given rows, pass the whole table to load_state_dict"
        )
