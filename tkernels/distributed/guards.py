"""Keeping torch's training tools right beside a sharded table. They take a plain parameter to be equal on all ranks.

Gradient clipping and `GradScaler` are made to consider all shards. DDP and `ZeroRedundancyOptimizer` would copy one
rank's shard over the others, so they are refused before they do.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tkernels.core.private import torch_internals
from tkernels.distributed import registry


def install() -> None:
    register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_refuse_zero_redundancy)
    torch_internals.wrap_total_norm(_over_all_shards)
    torch_internals.wrap_unscaling(_overflowing_together)


def _meshes_of_shards_in(optimizer: Optimizer) -> list[DeviceMesh]:
    shards = registry.shards()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [shards[parameter].mesh for parameter in parameters if parameter in shards]


def _refuse_ddp(parent: torch.nn.Module, key: str, child: torch.nn.Module | None) -> None:
    """DDP takes its module as a child before it broadcasts rank 0's parameters."""
    if not isinstance(parent, DistributedDataParallel):
        return
    shards = registry.shards()
    if any(parameter in shards for parameter in torch_internals.replicated_by(parent)):
        raise RuntimeError("DDP would copy rank 0's shard over the others; keep a ShardedEmbedding outside it")


def _refuse_zero_redundancy(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    package = sys.modules.get("torch.distributed.optim")  # It is slow to import.
    if package and isinstance(optimizer, package.ZeroRedundancyOptimizer) and _meshes_of_shards_in(optimizer):
        raise RuntimeError(
            "ZeroRedundancyOptimizer would copy one rank's shard over the others; give a ShardedEmbedding an ordinary "
            "optimizer, whose state is already sharded"
        )


def _norms_of_all_ranks(gradient: Tensor, mesh: DeviceMesh, norm_type: float) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    own = torch.linalg.vector_norm(values, norm_type) if values.numel() else values.new_zeros(())
    norms = own.new_empty(mesh.size())
    dist.all_gather(list(norms.split(1)), own.view(1), group=mesh.get_group())
    return norms


def _over_all_shards(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The norm of the ranks' norms is that of the whole, so they stand in for a shard's gradient."""

    @functools.wraps(total_norm)
    def wrapper(tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        meshes = {shard.grad: table.mesh for shard, table in registry.shards().items() if shard.grad is not None}
        with torch.no_grad():
            wholes = [
                _norms_of_all_ranks(tensor, meshes[tensor], float(norm_type)) if tensor in meshes else tensor
                for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors)
            ]
        return total_norm(wholes, norm_type, *args, **kwargs)

    return wrapper


def _overflowing_together(unscale: Callable[..., dict[torch.device, Tensor]]) -> Callable[..., Any]:
    """If one shard's gradient overflows, every rank must skip the step and lower its scale."""

    @functools.wraps(unscale)
    def wrapper(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        for mesh in dict.fromkeys(_meshes_of_shards_in(optimizer)):
            for device, has_overflowed in overflows.items():
                if device.type == mesh.device_type:
                    dist.all_reduce(has_overflowed, dist.ReduceOp.MAX, group=mesh.get_group())
        return overflows

    return wrapper
