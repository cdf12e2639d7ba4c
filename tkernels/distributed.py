"""Rows of a table that is larger than one device, on `torch.distributed`."""

from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from tkernels.language import ceil_div
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.factorize import factorize
from tkernels.ops.searches.bucketize import bucketize
from tkernels.shapes.sizes import INDEX_DTYPES

__all__ = ["gather_rows"]


class _Problem(IntEnum):
    """What only one rank can see. It travels with the first collective, so that all ranks raise together."""

    NONE = 0
    ID_RANGE = 1
    ID_TYPE = 2
    SHARD_SIZE = 3


def _check_table(table: object) -> None:
    if not isinstance(table, DTensor):
        raise TypeError(f"table must be a DTensor, not {type(table).__name__}")
    if table.ndim != 2:
        raise ValueError(f"table must be 2-D, but has shape {tuple(table.shape)}")
    if [type(placement) for placement in table.placements] != [Shard] or table.placements[0] != Shard(0):
        raise ValueError(f"table must be sharded by rows over a 1-D mesh, as (Shard(0),), not as {table.placements}")
    if table.device_mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh of table")


def _raise_for(problem: int, rank: int, value: int, rows: int) -> None:
    where = f"on rank {rank} of the mesh"
    if problem == _Problem.ID_RANGE:
        raise IndexError(f"the id {value} {where} is out of range for a table of {rows} rows")
    if problem == _Problem.ID_TYPE:
        raise TypeError(f"ids must be a plain int32 or int64 tensor on the device of table, but {where} it is not")
    if problem == _Problem.SHARD_SIZE:
        raise ValueError(f"the shard {where} has {value} rows, which is not what Shard(0) gives it of {rows}")


def _own_problem(shard: Tensor, expected_rows: int, ids: Any, rows: int) -> tuple[_Problem, int]:
    is_plain = isinstance(ids, Tensor) and not isinstance(ids, DTensor) and ids.layout is torch.strided
    if not is_plain or ids.dtype not in INDEX_DTYPES or ids.device != shard.device:
        return _Problem.ID_TYPE, 0
    if len(shard) != expected_rows:
        return _Problem.SHARD_SIZE, len(shard)
    for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if not -rows <= extreme < rows:
            return _Problem.ID_RANGE, extreme
    return _Problem.NONE, 0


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
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather_rows(table: DTensor, ids: Tensor) -> Tensor:
    """`table.full_tensor()[ids]`, without any rank holding the whole table. Negative ids count from the end.

    It is a collective: every rank of the mesh calls it, and every rank runs its backward pass or none does. The
    table's gradient is the sum over all ranks. A bad id on one rank raises `IndexError` on all.

    Args:
        table: A 2-D DTensor that is sharded by rows over a 1-D mesh.
        ids: This rank's own, int32 or int64, of any shape, perhaps none.
    """
    _check_table(table)
    group, shard, rows = table.device_mesh.get_group(), table.to_local(), table.shape[0]
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    shard_rows = max(ceil_div(rows, ranks), 1)
    problem, value = _own_problem(shard, min(max(rows - rank * shard_rows, 0), shard_rows), ids, rows)

    codes, distinct = factorize(shard.new_empty(0, dtype=torch.int64) if problem else ids.reshape(-1))
    distinct = distinct.long().remainder(max(rows, 1))
    owners = distinct // shard_rows
    # In the order of their owners, with this rank's own ids last: those are never sent.
    destinations, order = torch.where(owners == rank, ranks, owners).int().sort(stable=True)
    counts = bucketize(torch.arange(ranks + 1, dtype=torch.int32, device=shard.device), destinations).diff()

    asking = torch.cat([counts[:, None], counts.new_tensor([problem, value]).expand(ranks, 2)], 1)
    asked = torch.empty_like(asking)
    dist.all_to_all_single(asked, asking, group=group)
    wanted, owed, problems, values = torch.cat([counts[None], asked.t()]).tolist()
    for other in range(ranks):
        _raise_for(problems[other], other, values[other], rows)

    offsets = (distinct - owners * shard_rows).to(torch.int32 if shard_rows <= 2**31 else torch.int64)
    requested = _exchange(offsets[order], wanted, owed, group)
    answer = _Exchange.apply(index_select_op(shard, 0, requested, False), owed, wanted, group)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    # The backward pass of this gather sums the repeats, before the exchange sends them.
    result: Tensor = index_select_op(answer, 0, places[codes].view(ids.shape), False)
    return result
