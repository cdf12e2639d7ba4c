"""Optimizer checkpoints in which the state of a sharded embedding is a DTensor, as its weight is.

A checkpoint takes a plain tensor to be equal on all ranks, and keeps one rank's. torch has hooks for the state dict of
one optimizer, but none that tells a parameter which optimizers hold it. So the first table of a process wraps
`Optimizer.state_dict` and `Optimizer.load_state_dict`. The state of every other parameter passes through unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tkernels.distributed import registry
from tkernels.distributed.shards import as_whole, own_part

StateDict = dict[str, Any]


def install() -> None:
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> StateDict:
        return _convert(self, save(self), _to_checkpoint)

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: StateDict) -> None:
        load(self, _convert(self, state_dict, _from_checkpoint))

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_before_step)


def _convert(
    optimizer: Optimizer, state_dict: StateDict, convert: Callable[[Tensor, Tensor, registry.Entry], Tensor]
) -> StateDict:
    """`state_dict` with `convert` applied to each tensor in the state of a shard. The original is not changed."""
    shards = registry.shards()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(parameter in shards for parameter in parameters):
        return state_dict
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters):  # torch refuses this, and says why.
        return state_dict

    states = dict(state_dict["state"])
    for key, parameter in dict(zip(keys, parameters, strict=True)).items():
        if parameter in shards and key in states:
            states[key] = {
                name: convert(value, parameter, shards[parameter]) if isinstance(value, Tensor) else value
                for name, value in states[key].items()
            }
    return state_dict | {"state": states}


def _to_checkpoint(value: Tensor, shard: Tensor, table: registry.Entry) -> Tensor:
    if value.shape[:1] != shard.shape[:1]:
        return value
    # SGD's momentum is as sparse as the gradient, and a DTensor cannot be sparse.
    return as_whole(value.to_dense(), table.family.rows, table.mesh)


def _from_checkpoint(value: Tensor, shard: Tensor, table: registry.Entry) -> Tensor:
    rows = table.family.rows
    if isinstance(value, DTensor):
        if value.shape[:1] != (rows,):
            raise RuntimeError(f"size mismatch: the table has {rows} rows, but its state is {list(value.shape)}")
    elif value.shape != (rows, *shard.shape[1:]) or value.shape == shard.shape:
        return value
    own = own_part(value.to_dense() if value.is_sparse else value, table.mesh)
    is_view_of_more = own.untyped_storage().nbytes() > own.nbytes
    return own.clone() if is_view_of_more else own


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, SGD | SparseAdam) or torch.compiler.is_compiling():
        return
    for shard in registry.shards():
        if shard.grad is None:
            continue
        if isinstance(optimizer, SparseAdam):
            _start_sparse_adam(optimizer, shard)
        elif shard.grad.is_sparse:
            _restore_sparse_momentum(optimizer.state.get(shard, {}))


def _start_sparse_adam(optimizer: SparseAdam, shard: Tensor) -> None:
    """`get_state_dict` creates missing state by a step with lr=0 on dense zeros, which SparseAdam would refuse."""
    if shard.grad is None or shard.grad.is_sparse or optimizer.state.get(shard):
        return
    idle = {parameter for group in optimizer.param_groups if group["lr"] == 0 for parameter in group["params"]}
    if shard in idle and not shard.grad.any():
        shard.grad = None
        optimizer.state[shard] = {"step": 0, "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}


def _restore_sparse_momentum(state: StateDict) -> None:
    """A checkpoint leaves the momentum dense, which Nesterov's update cannot add to a sparse gradient."""
    momentum = state.get("momentum_buffer")
    if momentum is not None and not momentum.is_sparse:
        state["momentum_buffer"] = momentum.to_sparse(sparse_dim=1)
