"""`gather_rows`, and the lookup that it shares with `ShardedEmbedding`.

A lookup has three collectives. The ranks first exchange reports, which also say how many rows each wants from each.
Then they send the ids to the ranks that own them, and the owners send the rows back. A repeated id is sent only once.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tkernels.distributed.exchange import exchange, exchange_with_gradient
from tkernels.distributed.reports import DTYPES, Problem, RankReport, Step, exchange_reports
from tkernels.distributed.shards import check_mesh, is_from_another_rank, own_rows, rows_per_rank
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.factorize import factorize
from tkernels.ops.searches.bucketize import bucketize
from tkernels.shapes.sizes import INDEX_DTYPES

# A *tag* is a random number by which all ranks know one lookup. Tags come from the operating system, so that they do
# not repeat after a seed is set, and do not advance the user's generators.
_tags = random.SystemRandom()
# A DTensor is identified by the tag of its first lookup, which it keeps in an attribute of this name. It cannot be kept
# in a weak dictionary, because a weak reference to the tensor would make `Module.to` fail.
_FIRST_LOOKUP = "_tkernels_first_lookup"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather_rows(table: DTensor, ids: Tensor) -> Tensor:
    """`table.full_tensor()[ids]`, without any rank holding the whole table. Negative ids count from the end.

    It is a collective: every rank of the mesh calls it, and every rank runs its backward pass or none does. The
    table's gradient is dense, and the sum over all ranks. A bad id on one rank raises `IndexError` on all.

    Args:
        table: A 2-D DTensor that is sharded by rows over a 1-D mesh.
        ids: The ids that this rank wants. They are int32 or int64, of any shape, and may be empty.
    """
    _check_table(table)
    shard = table.to_local()
    first_tag = getattr(table, _FIRST_LOOKUP, 0)
    rows, tag = look_up(
        shard,
        table.device_mesh,
        ids,
        legal_ids=range(-len(table), len(table)),
        pick=lambda own_ids: _select_rows(shard, own_ids),
        step=Step.GATHER_ROWS,
        identity=first_tag,
    )
    setattr(table, _FIRST_LOOKUP, first_tag or tag)
    return rows


def _check_table(table: object) -> None:
    if not isinstance(table, DTensor):
        raise TypeError(f"table must be a DTensor, not {type(table).__name__}")
    if table.ndim != 2:
        raise ValueError(f"table must be 2-D, but has shape {tuple(table.shape)}")
    # Subclasses of `Shard` may lay the rows out differently, so the type must be exact.
    if [type(placement) for placement in table.placements] != [Shard] or table.placements[0] != Shard(0):
        raise ValueError(f"table must be sharded by rows over a 1-D mesh, as (Shard(0),), not as {table.placements}")
    check_mesh(table.device_mesh)


def look_up(
    shard: Tensor,
    mesh: DeviceMesh,
    ids: Tensor,
    *,
    legal_ids: range,
    pick: Callable[[Tensor], Tensor],
    step: Step,
    identity: int,
    fingerprint: int = 0,
) -> tuple[Tensor, int]:
    """Fetch the rows of `ids` from the ranks that own them. Return those rows, and the tag of this lookup.

    Args:
        legal_ids: Its `stop` is the number of rows in the whole table. It starts below 0 if negative ids are allowed.
        pick: Gathers rows of `shard`, given their numbers within it.
        step: What the caller is doing. All ranks must give the same.
        identity: Which table this is. All ranks must give the same.
        fingerprint: The `fingerprint_of` the shard, which no two ranks may share. 0 skips that check.
    """
    group = mesh.get_group()
    if group.size() != mesh.size():
        raise RuntimeError(f"the table was pickled on {mesh.size()} ranks, and cannot be used on {group.size()}")
    table_rows = legal_ids.stop

    # A rank with a problem must still reach the exchange of reports, or the others would hang. It asks for no rows.
    problem, culprit = _find_own_problem(shard, mesh, ids, legal_ids)
    flat_ids = shard.new_empty(0, dtype=torch.int64) if problem else ids.reshape(-1)
    codes, distinct_ids = factorize(flat_ids)
    requests = _sort_by_owner(distinct_ids, table_rows, mesh)

    report = RankReport(
        step,
        problem,
        culprit,
        rows=table_rows,
        width=shard.shape[-1],
        dtype=DTYPES.index(shard.dtype),
        subject=identity,
        fingerprint=fingerprint,
        proposed_tag=_tags.randrange(1, 2**63),
    )
    reports, wanted, owed = exchange_reports(report, mesh, requests.counts)
    tag = reports[0].proposed_tag

    # Send the ids to their owners, and get the rows back.
    asked_of_us = exchange(requests.rows_in_shard, sent=wanted, received=owed, group=group)
    answers = exchange_with_gradient(pick(asked_of_us), sent=owed, received=wanted, mesh=mesh, tag=tag)

    # Undo the sort and restore the repeats. The backward pass of this gather sums the repeats before they are sent.
    order = requests.order
    answer_of_code = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return _select_rows(answers, answer_of_code[codes].view(ids.shape)), tag


def _find_own_problem(shard: Tensor, mesh: DeviceMesh, ids: Any, legal_ids: range) -> tuple[Problem, int]:
    """What is wrong with this rank's arguments, and the id or the size that is at fault, if there is one."""
    is_plain = isinstance(ids, Tensor) and not isinstance(ids, DTensor) and ids.layout is torch.strided
    if not is_plain or ids.dtype not in INDEX_DTYPES or ids.device != shard.device:
        return Problem.ID_TYPE, 0
    if is_from_another_rank(mesh):
        return Problem.FOREIGN_SHARD, 0
    if len(shard) != len(own_rows(legal_ids.stop, mesh)):
        return Problem.SHARD_SIZE, len(shard)

    if ids.numel():
        for extreme in torch.stack(ids.aminmax()).tolist():
            if extreme not in legal_ids:
                return Problem.ID_RANGE, extreme
    return Problem.NONE, 0


class _Requests(NamedTuple):
    """This rank's distinct ids, sorted by the rank that owns them. Its own ids come last, and are never sent."""

    rows_in_shard: Tensor  # For each sorted id, its row within its owner's shard.
    order: Tensor  # For each sorted id, where it was before the sort.
    counts: Tensor  # For each rank, how many ids are sent to it.


def _sort_by_owner(distinct_ids: Tensor, table_rows: int, mesh: DeviceMesh) -> _Requests:
    ranks = mesh.size()
    shard_rows = rows_per_rank(table_rows, mesh)
    rows = distinct_ids.long().remainder(max(table_rows, 1))  # A negative id counts from the end.
    owners = rows // shard_rows

    # This rank's own ids get the destination `ranks`, which sorts them after all the others.
    destinations, order = torch.where(owners == mesh.get_local_rank(), ranks, owners).int().sort(stable=True)
    starts = bucketize(torch.arange(ranks + 1, dtype=torch.int32, device=rows.device), destinations)

    row_dtype = torch.int32 if shard_rows <= 2**31 else torch.int64
    rows_in_shard = (rows - owners * shard_rows).to(row_dtype)
    return _Requests(rows_in_shard[order], order, counts=starts.diff())


def _select_rows(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[index]`, for an index of any shape."""
    dim, wraps = 0, False
    rows: Tensor = index_select_op(matrix, dim, index, wraps)
    return rows
