"""Hooks that make an optimizer's checkpoint hold the state of a `ShardedEmbedding` as DTensors, like its weight.

A checkpoint takes a plain tensor to be equal on all ranks, and keeps only one rank's. torch has hooks for the state
dict of a given optimizer, but a parameter cannot find out which optimizers hold it. So `Optimizer.state_dict` and
`Optimizer.load_state_dict` are wrapped for the whole process. The state of other parameters passes through unchanged.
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
from tkernels.distributed.registry import Registration
from tkernels.distributed.shards import as_whole, own_part

StateDict = dict[str, Any]
# From one tensor of a shard's state, the shard and its table, to the tensor that replaces the first.
_Conversion = Callable[[Tensor, Tensor, Registration], Tensor]


def install() -> None:
    """Install the hooks for the whole process. Call it only once."""
    save = Optimizer.state_dict
    load = Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> StateDict:
        return _convert_shard_states(self, save(self), _to_checkpoint)

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: StateDict) -> None:
        load(self, _convert_shard_states(self, state_dict, _from_checkpoint))

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_before_step)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


# Saving and loading


def _convert_shard_states(optimizer: Optimizer, state_dict: StateDict, convert: _Conversion) -> StateDict:
    """`state_dict` with `convert` applied to each tensor in the state of a shard. The original is not changed."""
    shards = registry.shards()
    parameters = parameters_of(optimizer)
    if not any(parameter in shards for parameter in parameters):
        return state_dict

    # A state dict names its parameters by keys, which it lists in the optimizer's own order.
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters):  # torch will refuse this, and say why.
        return state_dict
    parameter_by_key = dict(zip(keys, parameters, strict=True))

    states = dict(state_dict["state"])
    for key, parameter in parameter_by_key.items():
        if parameter not in shards or key not in states:
            continue
        state = dict(states[key])
        for name, value in states[key].items():
            if isinstance(value, Tensor):
                state[name] = convert(value, parameter, shards[parameter])
        states[key] = state
    return state_dict | {"state": states}


def _to_checkpoint(value: Tensor, shard: Tensor, table: Registration) -> Tensor:
    """A state that has an entry for each row of the shard becomes a DTensor. Others, such as a step count, stay."""
    if value.shape[:1] != shard.shape[:1]:
        return value
    # SGD's momentum is as sparse as the gradient, and a DTensor cannot be sparse.
    return as_whole(value.to_dense(), table.family.rows, table.mesh)


def _from_checkpoint(value: Tensor, shard: Tensor, table: Registration) -> Tensor:
    """A state of the whole table, as a DTensor or a plain tensor, is cut down to this rank's rows. Others stay."""
    rows = table.family.rows
    if isinstance(value, DTensor):
        if value.shape[:1] != (rows,):
            raise RuntimeError(f"size mismatch: the table has {rows} rows, but its state is {list(value.shape)}")
    else:
        is_of_whole_table = value.shape == (rows, *shard.shape[1:])
        if not is_of_whole_table or value.shape == shard.shape:
            return value

    own = own_part(value.to_dense() if value.is_sparse else value, table.mesh)
    # A view would keep the other ranks' rows in memory.
    is_view_of_more = own.untyped_storage().nbytes() > own.nbytes
    return own.clone() if is_view_of_more else own


# Two repairs that checkpoints make necessary before a step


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
    """Create a shard's state directly, if this step is only meant to create it.

    torch's `get_state_dict` creates missing state by a step with `lr=0` and a dense gradient of zeros. SparseAdam would
    refuse that gradient.
    """
    if shard.grad is None or shard.grad.is_sparse or optimizer.state.get(shard):
        return

    with_zero_lr = set()
    for group in optimizer.param_groups:
        if group["lr"] == 0:
            with_zero_lr.update(group["params"])

    if shard in with_zero_lr and not shard.grad.any():
        shard.grad = None
        optimizer.state[shard] = {"step": 0, "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}


def _restore_sparse_momentum(state: StateDict) -> None:
    """A checkpoint makes SGD's momentum dense, and Nesterov's update cannot add that to a sparse gradient."""
    momentum = state.get("momentum_buffer")
    if momentum is not None and not momentum.is_sparse:
        state["momentum_buffer"] = momentum.to_sparse(sparse_dim=1)
