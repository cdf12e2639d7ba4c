"""Pooled rows: `out[b] = reduce(input[index[offsets[b]:offsets[b + 1]]])`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import saveable
from tkernels.core.keys import Key, dtype_named
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, gradients, in_torch, random_bags
from tkernels.ops.pooling.bag_kernel import Bags
from tkernels.ops.pooling.embedding_bag import Lookup, embedding_bag_op
from tkernels.ops.random_inputs import Draw


def _key(input: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None) -> Key:
    return random_bags.key_of([input], index.shape[0], offsets.shape[0] - 1, reduce, weights)


def _bytes_moved(input: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None) -> int:
    written = (offsets.shape[0] - 1) * input.shape[1] * input.itemsize
    return random_bags.bytes_read(input, index, offsets, weights) + written


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, index, offsets, ctx.reduce, weights = inputs
    ctx.rows = input.shape[0]
    kept = (input if ctx.reduce == "max" or ctx.needs_input_grad[4] else None, index, offsets, weights)
    ctx.save_for_backward(*[None if each is None else saveable(each) for each in kept])


def _winners(table: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """The row that each maximum comes from, or -1 in an empty bag."""
    # `embedding_bag` wants every index in a bag, so the unused ones get a bag at each end.
    picks = gradients.places_of(index, offsets).rows.clamp(min=0).long()
    starts = torch.nn.functional.pad(offsets.long(), (1, 0))
    winners: Tensor = embedding_bag_op.apply(*Lookup(table.detach(), picks, starts, "max"))[1]
    return winners[1:-1]


def table_gradient(
    grad: Tensor, rows: int, table: Any, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None
) -> Tensor:
    """The dense gradient. Only `max` needs the table."""
    if 0 in (*grad.shape, index.shape[0]):
        return grad.new_zeros((rows, grad.shape[1]))
    if reduce == "max":
        return gradients.of_maxima(grad, _winners(table, index, offsets), rows)
    places = gradients.places_of(index, offsets)
    if reduce == "mean":
        weights = gradients.mean_weights(places, offsets[1:] - offsets[:-1], grad.dtype)
    return gradients.of_sums(grad, places, rows, weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, index, offsets, weights = ctx.saved_tensors
    of_input = of_weights = None
    if ctx.needs_input_grad[0]:
        of_input = table_gradient(grad, ctx.rows, input, index, offsets, ctx.reduce, weights)
    if ctx.needs_input_grad[4] and 0 in (*grad.shape, index.shape[0]):
        of_weights = torch.zeros_like(weights)
    elif ctx.needs_input_grad[4]:
        of_weights = gradients.of_weights(grad, input, gradients.places_of(index, offsets), offsets).to(weights.dtype)
    return of_input, None, None, None, of_weights


def gather_reduce(
    input: Tensor, index: Tensor, offsets: Tensor, reduce: str = "sum", *, weights: Tensor | None = None
) -> Tensor:
    """Row b is the `sum`, `mean` or `max` of `input[index[offsets[b]:offsets[b + 1]]]`, and 0 if that is empty.

    `input` is 2-D. `weights`, one for each index, scale the rows of a `sum`.
    """
    result: Tensor = gather_reduce_op(input, index, offsets, reduce, weights=weights)
    return result


def _launch(
    config: Config,
    out: Tensor,
    input: Tensor,
    index: Tensor,
    offsets: Tensor,
    reduce: str = "sum",
    *,
    weights: Tensor | None = None,
) -> None:
    bag_kernel.launch_bags(config, out, [Bags(input, index, offsets)], reduce, weights=weights)


gather_reduce_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_reduce",
        meta=shapes.gather_reduce,
        reference=in_torch.reference,
        cpu=in_torch.on_cpu,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=lambda key, device, seed: random_bags.bags_for(key, Draw(device, seed), dtype_named(key["dtype"])),
        bytes_moved=_bytes_moved,
        rtol=random_bags.RTOL,
        backward=_backward,
        setup_context=_save,
        examples=[
            random_bags.example("bfloat16", "mean", rows=2**18, bags=2**15, picks=2**18, width=256),
            random_bags.example("float32", "max", rows=2**18, bags=2**8, picks=2**18, width=32),
        ],
        sweep=sweeps.by_size(
            gather_reduce,
            "bags of 1..10 rows of 32 float32",
            128,
            lambda n, draw: (
                random_bags.whole_numbers(draw, (n, 32), torch.float32),
                *random_bags.bags(draw, n, 10, n),
            ),
        ),
    ),
)
gather_reduce_op.publish(gather_reduce)
