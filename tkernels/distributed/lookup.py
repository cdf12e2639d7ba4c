"""The exchange of ids and rows between the ranks, and `gather_rows`."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tkernels.distributed.reports import DTYPES, Problem, Report, Step, exchange_reports
from tkernels.distributed.shards import check_mesh, is_from_another_rank, own_rows, rows_per_rank
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.factorize import factorize
from tkernels.ops.searches.bucketize import bucketize
from tkernels.shapes.sizes import INDEX_DTYPES

# Tags come from the system, so that they neither repeat after a seed is set nor advance the user's generators.
_tags = random.SystemRandom()
# A DTensor keeps the tag of its first lookup under this name. A weak reference to it would make `Module.to` fail.
_FIRST_LOOKUP = "_tkernels_first_lookup"


def _check_table(table: object) -> None:
    if not isinstance(table, DTensor):
        raise TypeError(f"table must be a DTensor, not {type(table).__name__}")
    if table.ndim != 2:
        raise ValueError(f"table must be 2-D, but has shape {tuple(table.shape)}")
    if [type(placement) for placement in table.placements] != [Shard] or table.placements[0] != Shard(0):
        raise ValueError(f"table must be sharded by rows over a 1-D mesh, as (Shard(0),), not as {table.placements}")
    check_mesh(table.device_mesh)


def _own_problem(shard: Tensor, mesh: DeviceMesh, ids: Any, legal_ids: range) -> tuple[Problem, int]:
    is_plain = isinstance(ids, Tensor) and not isinstance(ids, DTensor) and ids.layout is torch.strided
    if not is_plain or ids.dtype not in INDEX_DTYPES or ids.device != shard.device:
        return Problem.ID_TYPE, 0
    if is_from_another_rank(mesh):
        return Problem.FOREIGN_SHARD, 0
    if len(shard) != len(own_rows(legal_ids.stop, mesh)):
        return Problem.SHARD_SIZE, len(shard)
    for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if extreme not in legal_ids:
            return Problem.ID_RANGE, extreme
    return Problem.NONE, 0


def _as_bytes(rows: Tensor) -> Tensor:
    """Backends differ in the dtypes that they take, and all take bytes."""
    return rows.reshape(-1).view(torch.uint8) if rows.numel() else rows.new_empty(0, dtype=torch.uint8)


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """Send `sent[r]` rows to each rank r, and receive `received[r]`. The rows left over stay, and come last again."""
    leaving, arriving = sum(sent), sum(received)
    rows = rows.resolve_conj().resolve_neg().contiguous()
    result = rows.new_empty((arriving + len(rows) - leaving, *rows.shape[1:]))
    result[arriving:] = rows[leaving:]
    row_bytes = rows.shape[1:].numel() * rows.itemsize
    in_bytes, out_bytes = [[count * row_bytes for count in counts] for counts in (received, sent)]
    dist.all_to_all_single(_as_bytes(result[:arriving]), _as_bytes(rows[:leaving]), in_bytes, out_bytes, group=group)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh, tag: int) -> Tensor:
        ctx.way_back = (received, sent, mesh, tag)
        return _exchange(rows, sent, received, mesh.get_group())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *_, mesh, tag = ctx.way_back
        # Ranks in the backward passes of different lookups would add each other's gradients to the wrong rows.
        exchange_reports(Report(Step.BACKWARD, subject=tag), mesh)
        return _Exchange.apply(grad, *ctx.way_back), None, None, None, None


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
    """The rows of `ids` in a table of `legal_ids.stop` rows, and a tag by which all ranks know this lookup.

    `pick` takes the rows that the ranks ask of this shard. All ranks must give the same `step` and `identity`, and
    no two the same `fingerprint`, unless that is 0.
    """
    group, rank, ranks, rows = mesh.get_group(), mesh.get_local_rank(), mesh.size(), legal_ids.stop
    if group.size() != ranks:
        raise RuntimeError(f"the table was pickled on {ranks} ranks, and cannot be used on {group.size()}")
    problem, value = _own_problem(shard, mesh, ids, legal_ids)

    codes, distinct = factorize(shard.new_empty(0, dtype=torch.int64) if problem else ids.reshape(-1))
    distinct, share = distinct.long().remainder(max(rows, 1)), rows_per_rank(rows, mesh)
    owners = distinct // share
    # In the order of their owners, with this rank's own ids last: those are never sent.
    destinations, order = torch.where(owners == rank, ranks, owners).int().sort(stable=True)
    counts = bucketize(torch.arange(ranks + 1, dtype=torch.int32, device=shard.device), destinations).diff()

    report = Report(
        step,
        problem,
        value,
        rows=rows,
        width=shard.shape[-1],
        dtype=DTYPES.index(shard.dtype),
        subject=identity,
        fingerprint=fingerprint,
        proposed_tag=_tags.randrange(1, 2**63),
    )
    reports, wanted, owed = exchange_reports(report, mesh, counts)
    tag = reports[0].proposed_tag

    offsets = (distinct - owners * share).to(torch.int32 if share <= 2**31 else torch.int64)
    answer = _Exchange.apply(pick(_exchange(offsets[order], wanted, owed, group)), owed, wanted, mesh, tag)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    # The backward pass of this gather sums the repeats, before the exchange sends them.
    result: Tensor = index_select_op(answer, 0, places[codes].view(ids.shape), False)
    return result, tag


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather_rows(table: DTensor, ids: Tensor) -> Tensor:
    """`table.full_tensor()[ids]`, without any rank holding the whole table. Negative ids count from the end.

    It is a collective: every rank of the mesh calls it, and every rank runs its backward pass or none does. The
    table's gradient is dense, and the sum over all ranks. A bad id on one rank raises `IndexError` on all.

    Args:
        table: A 2-D DTensor that is sharded by rows over a 1-D mesh.
        ids: This rank's own, int32 or int64, of any shape, perhaps none.
    """
    _check_table(table)
    shard, first_lookup = table.to_local(), getattr(table, _FIRST_LOOKUP, 0)
    rows, tag = look_up(
        shard,
        table.device_mesh,
        ids,
        legal_ids=range(-len(table), len(table)),
        pick=lambda asked: index_select_op(shard, 0, asked, False),
        step=Step.GATHER_ROWS,
        identity=first_lookup,
    )
    setattr(table, _FIRST_LOOKUP, first_lookup or tag)
    return rows
