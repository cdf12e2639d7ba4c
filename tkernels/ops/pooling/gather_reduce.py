"""`tkernels.gather_reduce`, which gathers rows of a table and reduces each bag of them to one row.

Bag b is `index[offsets[b]:offsets[b + 1]]`. The reference and the CPU path are in `in_torch.py`, because
`pooled_gather_cat` shares them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import saveable
from tkernels.core.context import call_nested
from tkernels.core.keys import Key, dtype_named
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, gradients, in_torch, random_bags
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import Bags
from tkernels.ops.pooling.bag_lookup import Lookup
from tkernels.ops.pooling.embedding_bag import embedding_bag_op
from tkernels.ops.random_inputs import Draw


def gather_reduce(
    input: Tensor, index: Tensor, offsets: Tensor, reduce: str = "sum", *, weights: Tensor | None = None
) -> Tensor:
    """Row b is the `sum`, `mean` or `max` of `input[index[offsets[b]:offsets[b + 1]]]`, and 0 if that is empty.

    `input` is 2-D. `weights`, one for each index, scale the rows of a `sum`.
    """
    result: Tensor = gather_reduce_op(input, index, offsets, reduce, weights=weights)
    return result


# The launch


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


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, index, offsets, reduce, weights = inputs
    ctx.reduce = reduce
    ctx.rows = input.shape[0]

    # The table's values are needed only to find the maxima again, or for the gradient of the weights.
    needs_table = reduce == "max" or ctx.needs_input_grad[4]
    kept = (input if needs_table else None, index, offsets, weights)
    ctx.save_for_backward(*[None if tensor is None else saveable(tensor) for tensor in kept])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, index, offsets, weights = ctx.saved_tensors
    input_grad = weights_grad = None
    if ctx.needs_input_grad[0]:
        input_grad = table_gradient(grad, ctx.rows, input, index, offsets, ctx.reduce, weights)

    if ctx.needs_input_grad[4]:
        if 0 in (*grad.shape, index.shape[0]):
            weights_grad = torch.zeros_like(weights)
        else:
            picks = gradients.picks_of(index, offsets)
            weights_grad = gradients.of_weights(grad, input, picks, offsets).to(weights.dtype)
    return input_grad, None, None, None, weights_grad


def table_gradient(
    grad: Tensor,
    rows: int,
    table: Any,
    index: Tensor,
    offsets: Tensor,
    reduce: str,
    weights: Tensor | None = None,
    padding: int | None = None,
) -> Tensor:
    """The dense gradient of a pooled table of `rows` rows. `table` may be None unless `reduce` is `max`."""
    if 0 in (*grad.shape, index.shape[0]):
        return grad.new_zeros((rows, grad.shape[1]))
    if reduce == "max":
        return gradients.through_maxima(grad, _winners(table, index, offsets, padding), rows)

    picks = gradients.picks_of(index, offsets, padding)
    if reduce == "mean":
        bag_sizes = call_nested(bag_offsets.bag_sizes, index, offsets, padding)
        weights = gradients.mean_weights(picks, bag_sizes, grad.dtype)
    return gradients.through_sums(grad, picks, rows, weights)


def _winners(table: Tensor, index: Tensor, offsets: Tensor, padding: int | None) -> Tensor:
    """The row that each maximum comes from, or -1 in an empty bag. The op of `embedding_bag` finds them."""
    # That op wants every index in a bag. So the unused positions pick row 0, and form an extra bag at each end.
    safe_index = gradients.picks_of(index, offsets).rows.clamp(min=0).long()
    starts = torch.nn.functional.pad(offsets.long(), (1, 0))
    winners: Tensor = embedding_bag_op.apply(*Lookup(table.detach(), safe_index, starts, mode="max", padding=padding))[
        1
    ]
    return winners[1:-1]


# Routing and tuning


def _key(input: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None) -> Key:
    return random_bags.key_of([input], picks=index.shape[0], bags=offsets.shape[0] - 1, reduce=reduce, weights=weights)


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random arguments that have this key, for tuning and checking."""
    return tuple(random_bags.bags_for(key, Draw(device, seed), dtype_named(key["dtype"])))


def _bytes_moved(input: Tensor, index: Tensor, offsets: Tensor, reduce: str, weights: Tensor | None) -> int:
    bags = offsets.shape[0] - 1
    written = bags * input.shape[1] * input.itemsize
    return random_bags.bytes_read(input, index, offsets, weights) + written


def _swept_arguments(bags: int, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    table = random_bags.whole_numbers(draw, (bags, 32), torch.float32)
    index, offsets = random_bags.bags(draw, count=bags, longest=10, rows=bags)
    return table, index, offsets


# The declaration


gather_reduce_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_reduce",
        meta=shapes.gather_reduce,
        reference=in_torch.reference,
        cpu=in_torch.on_cpu,
        rtol=random_bags.RTOL,
        backward=_backward,
        setup_context=_save,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[
            random_bags.example("bfloat16", "mean", rows=2**18, bags=2**15, picks=2**18, width=256),
            random_bags.example("float32", "max", rows=2**18, bags=2**8, picks=2**18, width=32),
        ],
        sweep=sweeps.by_size(
            gather_reduce, unit="bags of 1..10 rows of 32 float32", unit_bytes=128, arguments=_swept_arguments
        ),
    ),
)
gather_reduce_op.publish(gather_reduce)
