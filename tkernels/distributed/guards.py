"""Hooks that keep torch's training tools right beside a `ShardedEmbedding`.

These tools take a plain parameter to be equal on all ranks, and a shard is not. Gradient clipping and `GradScaler` are
made to consider all shards. DDP and `ZeroRedundancyOptimizer` would copy one rank's shard over the others, so they are
refused before they do.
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
from tkernels.distributed.optimizers import parameters_of


def install() -> None:
    """Install the hooks for the whole process. Call it only once."""
    register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_refuse_zero_redundancy)
    torch_internals.wrap_total_norm(_with_norms_of_all_shards)
    torch_internals.wrap_unscaling(_with_shared_overflows)


def _meshes_of_shards_in(optimizer: Optimizer) -> list[DeviceMesh]:
    shards = registry.shards()
    return [shards[parameter].mesh for parameter in parameters_of(optimizer) if parameter in shards]


# Tools that are refused


def _refuse_ddp(parent: torch.nn.Module, key: str, child: torch.nn.Module | None) -> None:
    """DDP makes the model its child before it broadcasts rank 0's parameters, so this hook is in time."""
    if not isinstance(parent, DistributedDataParallel):
        return
    shards = registry.shards()
    if any(parameter in shards for parameter in torch_internals.replicated_by(parent)):
        raise RuntimeError("DDP would copy rank 0's shard over the others; keep a ShardedEmbedding outside it")


def _refuse_zero_redundancy(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # The package is slow to import. If nobody has imported it, the optimizer cannot come from it.
    package = sys.modules.get("torch.distributed.optim")
    if package and isinstance(optimizer, package.ZeroRedundancyOptimizer) and _meshes_of_shards_in(optimizer):
        raise RuntimeError(
            "ZeroRedundancyOptimizer would copy one rank's shard over the others; give a ShardedEmbedding an ordinary "
            "optimizer, whose state is already sharded"
        )


# Gradient clipping


def _with_norms_of_all_shards(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap torch's `get_total_norm`, so that a shard's gradient counts as the gradient of its whole table.

    The gradient is replaced by the vector of all the ranks' norms, whose own norm is that of the whole gradient.
    """

    @functools.wraps(total_norm)
    def wrapper(tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(tensors, Tensor):
            tensors = [tensors]
        mesh_by_gradient = {
            shard.grad: registration.mesh for shard, registration in registry.shards().items() if shard.grad is not None
        }

        terms = []
        with torch.no_grad():
            for tensor in tensors:
                if tensor in mesh_by_gradient:
                    terms.append(_norms_of_all_ranks(tensor, mesh_by_gradient[tensor], float(norm_type)))
                else:
                    terms.append(tensor)
        return total_norm(terms, norm_type, *args, **kwargs)

    return wrapper


def _norms_of_all_ranks(gradient: Tensor, mesh: DeviceMesh, norm_type: float) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    own_norm = torch.linalg.vector_norm(values, norm_type) if values.numel() else values.new_zeros(())
    norms = own_norm.new_empty(mesh.size())
    dist.all_gather(list(norms.split(1)), own_norm.view(1), group=mesh.get_group())
    return norms


# `GradScaler`


def _with_shared_overflows(unscale: Callable[..., dict[torch.device, Tensor]]) -> Callable[..., Any]:
    """Wrap the unscaling step, so that if one shard's gradient overflows, every rank skips the step."""

    @functools.wraps(unscale)
    def wrapper(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        # Unlike a set, a dict keeps the meshes in the same order on all ranks.
        for mesh in dict.fromkeys(_meshes_of_shards_in(optimizer)):
            for device, has_overflowed in overflows.items():
                if device.type == mesh.device_type:
                    dist.all_reduce(has_overflowed, dist.ReduceOp.MAX, group=mesh.get_group())
        return overflows

    return wrapper
