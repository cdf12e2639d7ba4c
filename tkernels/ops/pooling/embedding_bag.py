"""`tkernels.embedding_bag`, the drop-in for `torch.nn.functional.embedding_bag`, and its gradient.

The parts of the op that it runs on are in `bag_lookup.py`. The overrides for `enable()` are in `embedding_bag_aten.py`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import Declined, LeftToTorch, check_flags, current_backend, integer, needs_gradient
from tkernels.bridge.gradients import Gradient, joined_to_graph
from tkernels.core.arguments import tensors_in
from tkernels.core.context import call_nested, current_context
from tkernels.core.inference import listed
from tkernels.core.private import torch_internals
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, bag_lookup, gradients, random_bags
from tkernels.ops.pooling.bag_lookup import Lookup, made_safe_for_torch
from tkernels.ops.pooling.in_torch import MODES
from tkernels.ops.random_inputs import Draw

_torchs_embedding_bag = torch.nn.functional.embedding_bag


def _on_torch(*args: Any, **kwargs: Any) -> Tensor:
    """The drop-in's fallback. torch computes the result, but the autograd node may still have to be ours."""
    # What torch's node saves depends on its kernel, and a checkpoint may recompute this call on our kernel.
    is_checkpointed = torch_internals.has_saved_tensor_hooks() and not torch_internals.is_under_func_or_forward_ad()
    weight = args[1] if len(args) > 1 else kwargs.get("weight")
    if is_checkpointed or gradients.wants_backward_kernel(weight):
        return _torch_with_our_gradient(*args, **kwargs)
    return _torch_with_safe_offsets(*args, **kwargs)


@bridge.drop_in(_on_torch)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.embedding_bag`."""
    arguments = _TorchArguments(**locals())
    lookup = _checked_lookup(arguments)
    if not (lookup.bags and input.numel() and weight.numel()):
        raise LeftToTorch("there is nothing to gather")

    # `max_norm` rescales rows in place, and doing so twice can round differently. So a call that may still be passed
    # on to torch must not start here.
    if max_norm is not None and current_backend() != "triton":
        embedding_bag_op.kernels.decline(lookup, "with max_norm, torch's rescaling of the rows is most of the work")
    return _run(arguments, lookup, compute=embedding_bag_op.serve)


# From torch's arguments to the op's


class _TorchArguments(NamedTuple):
    """The arguments of `embedding_bag`."""

    input: Tensor
    weight: Tensor
    offsets: Tensor | None = None
    max_norm: float | None = None
    norm_type: float = 2
    scale_grad_by_freq: bool = False
    mode: str = "mean"
    sparse: bool = False
    per_sample_weights: Tensor | None = None
    include_last_offset: bool = False
    padding_idx: int | None = None


def _checked_lookup(arguments: _TorchArguments) -> Lookup:
    """Check the arguments, and turn them into the op's."""
    check_flags(arguments.scale_grad_by_freq, arguments.sparse)
    check_flags(arguments.include_last_offset)
    if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors_in(arguments)):
        raise Declined("a tensor is sparse or nested")
    padding = None if arguments.padding_idx is None else integer(arguments.padding_idx)
    shapes.embedding_bag(*arguments._replace(padding_idx=padding))

    index, offsets, weights = arguments.input, arguments.offsets, arguments.per_sample_weights
    has_last_offset = arguments.include_last_offset
    if offsets is None:  # The index is 2-D, and each of its rows is a bag.
        offsets = torch.arange(0, index.numel(), index.shape[1], dtype=index.dtype, device=index.device)
        has_last_offset = False
        index = index.reshape(-1)
        weights = None if weights is None else weights.reshape(-1)

    if index.dtype != offsets.dtype:
        index, offsets = index.long(), offsets.long()
    if padding is not None and padding < 0:
        padding += arguments.weight.shape[0]
    return Lookup(arguments.weight, index, offsets, arguments.mode, weights, has_last_offset, padding)


def _run(arguments: _TorchArguments, lookup: Lookup, compute: Callable[..., Any]) -> Tensor:
    """Apply `max_norm`, run `compute`, which is the op's kernel or its reference, and attach our gradient."""
    if arguments.max_norm is not None and not current_context().explains:
        rows = lookup.index.contiguous()
        call_nested(torch.embedding_renorm_, arguments.weight.detach(), rows, arguments.max_norm, arguments.norm_type)

    with torch.no_grad():
        outputs: list[Tensor] = [*listed(compute(*lookup))]
    winners = outputs[1] if arguments.mode == "max" else None
    return joined_to_graph(outputs[0], _GRADIENT, (*lookup, winners, arguments.scale_grad_by_freq, arguments.sparse))


# The calls that torch computes


def _torch_with_safe_offsets(*args: Any, **kwargs: Any) -> Tensor:
    """torch's own function. Its offsets are checked first, because bad ones make it read and write out of bounds."""
    arguments = _TorchArguments(*args, **kwargs)
    index, offsets, has_last_offset = arguments.input, arguments.offsets, arguments.include_last_offset
    if not (isinstance(offsets, Tensor) and isinstance(index, Tensor) and offsets.ndim == index.ndim == 1):
        return _torchs_embedding_bag(*arguments)

    index, weights, include_last_offset = made_safe_for_torch(
        index, offsets, arguments.per_sample_weights, has_last_offset
    )
    result = _torchs_embedding_bag(
        index,
        arguments.weight,
        offsets,
        max_norm=arguments.max_norm,
        norm_type=arguments.norm_type,
        scale_grad_by_freq=arguments.scale_grad_by_freq,
        mode=arguments.mode,
        sparse=arguments.sparse,
        per_sample_weights=weights,
        include_last_offset=include_last_offset,
        padding_idx=arguments.padding_idx,
    )
    if include_last_offset != has_last_offset:
        return result[:-1].clone()  # Drop the spare bag.
    return result


def _torch_with_our_gradient(*args: Any, **kwargs: Any) -> Tensor:
    """The op's reference, with the autograd node that the same call would get on the kernel."""
    lookup = None
    with suppress(Exception):  # If the call is wrong, torch will say how.
        arguments = _TorchArguments(*args, **kwargs)
        if needs_gradient(arguments) and _may_reach_the_kernel(arguments):
            lookup = _checked_lookup(arguments)

    if lookup is None:
        return _torch_with_safe_offsets(*args, **kwargs)
    return _run(arguments, lookup, compute=embedding_bag_op.run_reference)


def _may_reach_the_kernel(arguments: _TorchArguments) -> bool:
    """False for a call that torch computes on every backend. Such a call always has torch's autograd node."""
    are_plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors_in(arguments))
    has_bags = arguments.offsets is None or arguments.offsets.shape[0] > int(arguments.include_last_offset)
    return bool(are_plain and has_bags and arguments.input.numel() and arguments.weight.numel())


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """`inputs` are what `_run` passes: the op's arguments, the rows of the maxima, and two of torch's flags."""
    table, index, offsets, mode, weights, has_last_offset, padding, winners, scale_grad_by_freq, sparse = inputs
    ctx.rows = table.shape[0]
    ctx.mode = mode
    ctx.has_last_offset = has_last_offset
    ctx.padding = padding
    ctx.scale_grad_by_freq = scale_grad_by_freq
    ctx.sparse = sparse

    weights_need_grad = ctx.needs_input_grad[4]
    ctx.save_for_backward(table if weights_need_grad else None, index, offsets, weights, winners)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, index, offsets, weights, winners = ctx.saved_tensors
    lookup = Lookup(table, index, offsets, ctx.mode, weights, ctx.has_last_offset, ctx.padding)
    picks = gradients.picks_of(index, lookup.closed_offsets(), lookup.padding)

    table_grad = weights_grad = None
    if ctx.needs_input_grad[0]:
        table_grad = _table_gradient(ctx, grad, lookup, picks, winners)
    if ctx.needs_input_grad[4]:
        weights_grad = gradients.of_weights(grad, table, picks, offsets)
    return table_grad, None, None, None, weights_grad


def _table_gradient(ctx: Any, grad: Tensor, lookup: Lookup, picks: gradients.Picks, winners: Tensor | None) -> Tensor:
    if ctx.sparse or ctx.scale_grad_by_freq:  # The backward kernel does neither of these.
        return torch_internals.bag_backward(
            grad,
            lookup.index,
            lookup.offsets,
            picks.bags.to(lookup.index.dtype),
            lookup.bag_sizes(),
            ctx.rows,
            ctx.scale_grad_by_freq,
            MODES[lookup.mode],
            ctx.sparse,
            lookup.weights,
            lookup.padding,
        )
    if winners is not None:
        return gradients.through_maxima(grad, winners, ctx.rows)

    weights = lookup.weights
    if lookup.mode == "mean":
        weights = gradients.mean_weights(picks, lookup.bag_sizes(), grad.dtype)
    return gradients.through_sums(grad, picks, ctx.rows, weights)


_GRADIENT = Gradient(_backward, _save)


# The declaration


def _call_with_op_arguments(function: Any, *args: Any) -> Any:
    """How `check` calls `embedding_bag`, given the op's arguments."""
    lookup = bag_lookup.Lookup(*args)
    return function(
        lookup.index,
        lookup.table,
        lookup.offsets,
        mode=lookup.mode,
        per_sample_weights=lookup.weights,
        include_last_offset=lookup.has_last_offset,
        padding_idx=lookup.padding,
    )


def _swept_arguments(bags: int, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    index, offsets = random_bags.bags(draw, count=bags, longest=10, rows=bags)
    table = random_bags.whole_numbers(draw, (bags, 32), torch.float32)
    return index, table, offsets[:-1]


embedding_bag_op = bridge.declare_built_in(
    bag_lookup.launch,
    bridge.Declaration(
        name="embedding_bag",
        meta=bag_lookup.meta,
        reference=bag_lookup.reference,
        rtol=random_bags.RTOL,
        fusable=True,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=bag_lookup.key_of_call,
        inputs=bag_lookup.inputs,
        bytes_moved=bag_lookup.bytes_moved,
        examples=[random_bags.example("bfloat16", "sum", rows=2**18, bags=2**15, picks=2**18, width=128)],
        sweep=sweeps.by_size(
            embedding_bag, unit="means of 1..10 rows of 32 float32", unit_bytes=128, arguments=_swept_arguments
        ),
    ),
)
embedding_bag_op.serves(embedding_bag, checked_as=_call_with_op_arguments, when_compiling=_torch_with_safe_offsets)
