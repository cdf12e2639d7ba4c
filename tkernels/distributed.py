"""Rows of a table that is larger than one device, on `torch.distributed`."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tkernels.core import torch_internals
from tkernels.language import ceil_div
from tkernels.ops.gathers.embedding import embedding
from tkernels.ops.gathers.index_select import index_select_op
from tkernels.ops.numbering.factorize import factorize
from tkernels.ops.searches.bucketize import bucketize
from tkernels.shapes.sizes import INDEX_DTYPES

__all__ = ["ShardedEmbedding", "gather_rows"]

# Ranks name a dtype to each other by its place here.
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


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
    _check_mesh(table.device_mesh)


def _check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"the rows must be sharded over a 1-D mesh, not over one of shape {tuple(mesh.shape)}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh of the table")


def _rows_per_rank(rows: int, mesh: DeviceMesh) -> int:
    return max(ceil_div(rows, mesh.size()), 1)


def _own_rows(rows: int, mesh: DeviceMesh) -> range:
    """What `Shard(0)` gives this rank."""
    share = _rows_per_rank(rows, mesh)
    return range(rows)[mesh.get_local_rank() * share :][:share]


def _own_problem(shard: Tensor, expected_rows: int, ids: Any, legal_ids: range) -> tuple[_Problem, int]:
    is_plain = isinstance(ids, Tensor) and not isinstance(ids, DTensor) and ids.layout is torch.strided
    if not is_plain or ids.dtype not in INDEX_DTYPES or ids.device != shard.device:
        return _Problem.ID_TYPE, 0
    if len(shard) != expected_rows:
        return _Problem.SHARD_SIZE, len(shard)
    for extreme in torch.stack(ids.aminmax()).tolist() if ids.numel() else ():
        if extreme not in legal_ids:
            return _Problem.ID_RANGE, extreme
    return _Problem.NONE, 0


def _check_reports(reports: Sequence[Sequence[int]]) -> None:
    """Each rank reports its problem, the value at fault, and its table's rows, width and dtype."""
    tables = [f"[{rows}, {width}] of {_DTYPES[dtype]}" for _, _, rows, width, dtype in reports]
    for rank, table in enumerate(tables):
        if table != tables[0]:
            raise ValueError(
                f"the ranks disagree on the table: it is {tables[0]} on rank 0 of the mesh and {table} on rank {rank}"
                " (DTensor.from_local needs shape= and stride= if the shards are uneven)"
            )
    for rank, (problem, value, rows, _, _) in enumerate(reports):
        where = f"on rank {rank} of the mesh"
        if problem == _Problem.ID_RANGE:
            raise IndexError(f"the id {value} {where} is out of range for a table of {rows} rows")
        if problem == _Problem.ID_TYPE:
            raise TypeError(f"ids must be a plain int32 or int64 tensor on the table's device, but {where} it is not")
        if problem == _Problem.SHARD_SIZE:
            raise ValueError(f"the shard {where} has {value} rows, which is not what Shard(0) gives it of {rows}")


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


def _look_up(
    shard: Tensor, mesh: DeviceMesh, ids: Tensor, legal_ids: range, pick: Callable[[Tensor], Tensor]
) -> Tensor:
    """The rows of `ids`, in a table of `legal_ids.stop` rows. `pick` takes those that the ranks ask of this shard."""
    group, rank, ranks, rows = mesh.get_group(), mesh.get_local_rank(), mesh.size(), legal_ids.stop
    problem, value = _own_problem(shard, len(_own_rows(rows, mesh)), ids, legal_ids)

    codes, distinct = factorize(shard.new_empty(0, dtype=torch.int64) if problem else ids.reshape(-1))
    distinct, share = distinct.long().remainder(max(rows, 1)), _rows_per_rank(rows, mesh)
    owners = distinct // share
    # In the order of their owners, with this rank's own ids last: those are never sent.
    destinations, order = torch.where(owners == rank, ranks, owners).int().sort(stable=True)
    counts = bucketize(torch.arange(ranks + 1, dtype=torch.int32, device=shard.device), destinations).diff()

    report = counts.new_tensor([problem, value, rows, shard.shape[-1], _DTYPES.index(shard.dtype)])
    asking = torch.cat([counts[:, None], report.expand(ranks, -1)], 1)
    asked = torch.empty_like(asking)
    dist.all_to_all_single(asked, asking, group=group)
    wanted, owed, *reports = torch.cat([counts[None], asked.t()]).tolist()
    _check_reports(list(zip(*reports, strict=True)))

    offsets = (distinct - owners * share).to(torch.int32 if share <= 2**31 else torch.int64)
    answer = _Exchange.apply(pick(_exchange(offsets[order], wanted, owed, group)), owed, wanted, group)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    # The backward pass of this gather sums the repeats, before the exchange sends them.
    result: Tensor = index_select_op(answer, 0, places[codes].view(ids.shape), False)
    return result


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
    shard, legal_ids = table.to_local(), range(-len(table), len(table))
    return _look_up(shard, table.device_mesh, ids, legal_ids, lambda asked: index_select_op(shard, 0, asked, False))


class ShardedEmbedding(torch.nn.Module):
    """`nn.Embedding(num_embeddings, embedding_dim, sparse=True)`, with its rows sharded over a 1-D mesh.

    A call is a collective, as one of `gather_rows` is. `weight` is this rank's rows, as a plain tensor whose sparse
    gradient is the sum over the ranks, so keep it outside DDP. `state_dict()["weight"]` is the whole table as a
    `DTensor`, and `load_state_dict` takes that or the whole table as a plain tensor.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, mesh: DeviceMesh, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        _check_mesh(mesh)
        if min(num_embeddings, embedding_dim) < 0:
            raise ValueError(f"a table cannot have the shape [{num_embeddings}, {embedding_dim}]")
        self.num_embeddings, self.embedding_dim, self.mesh = num_embeddings, embedding_dim, mesh
        shape = len(_own_rows(num_embeddings, mesh)), embedding_dim
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=mesh.device_type))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the rows from N(0, 1). Ranks that share a seed get different rows, and their generators stay in step."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.mesh.get_local_rank()
        self.weight.detach().normal_(generator=torch.Generator(self.weight.device).manual_seed(seed))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Tensor) -> Tensor:
        if torch_internals.is_replicated_by_ddp(self.weight):
            raise RuntimeError("DDP has copied rank 0's shard over the others; keep a ShardedEmbedding outside it")
        shard, legal_ids = self.weight, range(self.num_embeddings)
        return _look_up(shard, self.mesh, ids, legal_ids, lambda asked: embedding(asked, shard, sparse=True))

    def as_dtensor(self, shard: Tensor) -> DTensor:
        """A tensor of the shape of `weight`, such as an optimizer's state, as this rank's part of a whole. No copy."""
        if shard.shape != self.weight.shape:
            raise ValueError(f"shard must have the shape of weight, {list(self.weight.shape)}, not {list(shard.shape)}")
        shape = torch.Size((self.num_embeddings, self.embedding_dim))
        return DTensor.from_local(shard, self.mesh, [Shard(0)], shape=shape, stride=(self.embedding_dim, 1))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, ranks={self.mesh.size()}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.as_dtensor(self.weight if keep_vars else self.weight.detach())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key, shape = f"{prefix}weight", [self.num_embeddings, self.embedding_dim]
        if isinstance(table := state_dict.get(key), Tensor):
            if list(table.shape) != shape:
                raise RuntimeError(f"size mismatch for {key}: the whole table is {shape}, not {list(table.shape)}")
            if isinstance(table, DTensor):
                state_dict[key] = table.redistribute(self.mesh, [Shard(0)]).to_local()
            else:
                own = _own_rows(self.num_embeddings, self.mesh)
                state_dict[key] = table[own.start : own.stop]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
