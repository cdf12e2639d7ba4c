"""Which rows a rank owns, and the conversions between those rows and the whole table."""

import hashlib

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tkernels.distributed.reports import Problem, Report, Step, exchange_reports
from tkernels.language import ceil_div


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"the rows must be sharded over a 1-D mesh, not over one of shape {tuple(mesh.shape)}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh of the table")


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    with torch.device("cpu"):  # The mesh builds this tensor on demand, which must not happen on the meta device.
        return tuple(mesh.mesh.tolist())


def is_from_another_rank(mesh: DeviceMesh) -> bool:
    """Whether another rank pickled this 1-D mesh. A mesh keeps the coordinate of the process that made it."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return True
    # A mesh that lists its ranks out of order may number them differently from its process group.
    return coordinate[0] != mesh.get_local_rank() and ranks_of(mesh)[coordinate[0]] != dist.get_rank()


def rows_per_rank(rows: int, mesh: DeviceMesh) -> int:
    return max(ceil_div(rows, mesh.size()), 1)


def own_rows(rows: int, mesh: DeviceMesh) -> range:
    """What `Shard(0)` gives this rank."""
    share = rows_per_rank(rows, mesh)
    return range(rows)[mesh.get_local_rank() * share :][:share]


def fingerprint_of(shard: Tensor) -> int:
    """A digest of the first rows, or 0 if they repeat, as zeros do. Ranks that drew with one seed get the same."""
    first = shard.detach()[:4].cpu().contiguous()
    if not first.numel() or len(first.view(torch.uint8).unique(dim=0)) < 4:
        return 0
    digest = hashlib.blake2b(first.view(torch.uint8).numpy().tobytes(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def as_whole(shard: Tensor, rows: int, mesh: DeviceMesh) -> DTensor:
    """`shard` as this rank's part of a tensor of `rows` rows. No copy."""
    shape = torch.Size((rows, *shard.shape[1:]))
    stride = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return DTensor.from_local(shard, mesh, [Shard(0)], shape=shape, stride=stride)


def own_part(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's rows of a saved tensor, perhaps as a view. For a DTensor it is a collective."""
    own = own_rows(len(whole), mesh)
    if not isinstance(whole, DTensor):
        return whole[own.start : own.stop]

    # An unpickled DTensor claims the whole shape, but has only the part of the rank that saved it.
    local, saved_on = whole.to_local(), whole.device_mesh
    is_complete = local.shape == whole.shape and not any(each.is_partial() for each in whole.placements)
    is_own = saved_on.shape == mesh.shape and saved_on.get_coordinate() == mesh.get_coordinate()
    if whole.placements == (Shard(0),) and len(local) != len(own):
        is_own = False
    exchange_reports(Report(Step.LOAD, Problem.NONE if is_complete or is_own else Problem.FOREIGN_SHARD), mesh)

    if whole.placements != (Shard(0),) and saved_on.shape == mesh.shape:
        on_mesh = DTensor.from_local(local, mesh, whole.placements, shape=whole.shape, stride=whole.stride())
        return on_mesh.redistribute(mesh, [Shard(0)]).to_local()
    return local[own.start : own.stop] if is_complete else local
