"""Which rows of a table a rank owns, and the conversions between its shard and the whole table."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tkernels.distributed.reports import Problem, RankReport, Step, digest_of, exchange_reports
from tkernels.language import ceil_div

_FINGERPRINT_ROWS = 4


# Meshes


def check_mesh(mesh: object) -> None:
    """Raise unless `mesh` is a 1-D mesh that includes this rank."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"the rows must be sharded over a 1-D mesh, not over one of shape {tuple(mesh.shape)}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh of the table")


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    """The global ranks in a 1-D mesh."""
    with torch.device("cpu"):  # The mesh builds this tensor on demand, which must not happen on the meta device.
        return tuple(mesh.mesh.tolist())


def is_from_another_rank(mesh: DeviceMesh) -> bool:
    """Whether another rank pickled this 1-D mesh. A mesh keeps the coordinate of the process that made it."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return True
    # A mesh that lists its ranks out of order may number them differently from its process group.
    return coordinate[0] != mesh.get_local_rank() and ranks_of(mesh)[coordinate[0]] != dist.get_rank()


# Shards


def rows_per_rank(rows: int, mesh: DeviceMesh) -> int:
    """The length of a full shard. The last ranks may have fewer rows, or none. It is never 0, so it can divide."""
    return max(ceil_div(rows, mesh.size()), 1)


def own_rows(rows: int, mesh: DeviceMesh) -> range:
    """The rows that `Shard(0)` gives this rank, of a table that has `rows` rows."""
    shard_rows = rows_per_rank(rows, mesh)
    start = mesh.get_local_rank() * shard_rows
    return range(rows)[start : start + shard_rows]


def fingerprint_of(shard: Tensor) -> int:
    """A digest of a shard's first rows. Two ranks that drew their rows with the same seed get the same digest.

    It is 0 if there are too few rows, or if some are equal. Equal rows, such as zeros, were not drawn at random.
    """
    first_rows = shard.detach()[:_FINGERPRINT_ROWS].cpu().contiguous()
    if not first_rows.numel():
        return 0
    as_bytes = first_rows.view(torch.uint8)
    if len(as_bytes.unique(dim=0)) < _FINGERPRINT_ROWS:
        return 0
    return digest_of(as_bytes.numpy().tobytes())


def as_whole(shard: Tensor, rows: int, mesh: DeviceMesh) -> DTensor:
    """A DTensor of `rows` rows, of which `shard` is this rank's part. Nothing is copied."""
    shape = torch.Size((rows, *shard.shape[1:]))
    contiguous_strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return DTensor.from_local(shard, mesh, [Shard(0)], shape=shape, stride=contiguous_strides)


def own_part(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's rows of a saved tensor. The result may be a view. For a DTensor, the call is a collective."""
    own = own_rows(len(whole), mesh)
    if not isinstance(whole, DTensor):
        return whole[own.start : own.stop]

    # An unpickled DTensor claims the whole shape, but holds only the part of the rank that saved it. That part is of
    # use if it is the whole table, or if it was saved at this rank's place in a mesh of the same shape.
    local = whole.to_local()
    saved_on = whole.device_mesh
    is_by_rows = whole.placements == (Shard(0),)
    has_same_shape = saved_on.shape == mesh.shape
    is_complete = local.shape == whole.shape and not any(placement.is_partial() for placement in whole.placements)
    is_own = has_same_shape and saved_on.get_coordinate() == mesh.get_coordinate()
    if is_by_rows and len(local) != len(own):
        is_own = False

    problem = Problem.NONE if is_complete or is_own else Problem.FOREIGN_SHARD
    exchange_reports(RankReport(Step.LOAD, problem), mesh)

    if has_same_shape and not is_by_rows:
        on_mesh = DTensor.from_local(local, mesh, whole.placements, shape=whole.shape, stride=whole.stride())
        return on_mesh.redistribute(mesh, [Shard(0)]).to_local()
    return local[own.start : own.stop] if is_complete else local
