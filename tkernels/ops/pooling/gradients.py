"""The gradients of a table whose rows were gathered, and the choice between the backward kernel and torch's backward.

The backward kernel is the op in `gather_backward.py`. The gathers, the concats and the pooling ops all reach it
through this module.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.bridge.gradients import joined_to_graph, needs_gradient
from tkernels.core.arguments import Declined
from tkernels.core.context import call_nested, current_context, observers
from tkernels.core.devices import device_of
from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import is_traced
from tkernels.core.tables import lookup
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import sum_dtype
from tkernels.ops.pooling.gather_backward import GRADIENT, gather_backward, gather_backward_op, row_dots
from tkernels.shapes.reductions import FLOAT_DTYPES

# Choosing the backward


def may_take_kernels(tensor: Tensor) -> bool:
    """A cheap test of whether the backward kernel might be chosen for this table or gradient. It is mostly false."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    if tensor.dtype not in FLOAT_DTYPES or tensor.layout is not torch.strided or is_traced():
        return False
    if observers:  # A tool such as `tkernels record` must see the call, whichever route it then takes.
        return True

    device = device_of(tensor)
    if device is None:
        return False
    backend = current_context().backend
    if backend != "auto":
        return backend == "triton"
    if device.not_for_auto is not None:
        return False

    # `auto` takes the kernel only for determinism, or where a tuning table has measured it to be faster.
    return torch.are_deterministic_algorithms_enabled() or bool(lookup.fresh_entries(gather_backward_op, device.model))


def wants_backward_kernel(table: object) -> bool:
    """Whether a gather from `table` should get our autograd node, even if torch computes the forward pass.

    Only our node can run the backward kernel.
    """
    return isinstance(table, Tensor) and table.requires_grad and torch.is_grad_enabled() and may_take_kernels(table)


def on_kernels(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`gather_backward` on the kernel. It raises `Declined` if the call is routed to torch."""
    args = (grad, index, rows, sources, weights)
    with torch.no_grad():
        result: Tensor = gather_backward_op.kernels.run(*args)
    return joined_to_graph(result, GRADIENT, args)


def routed(grad: Tensor, with_kernels: Callable[[], Tensor], with_torch: Callable[[], Tensor]) -> Tensor:
    """The result of `with_kernels`, or of `with_torch` if the kernels decline.

    A backward pass is never refused, so it falls back to torch even on the `triton` backend.
    """
    if may_take_kernels(grad) and grad.numel():
        with suppress(Declined):
            return with_kernels()
    return call_nested(with_torch)  # type: ignore[no-any-return]


def _gather_backward(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`gather_backward` as a backward pass calls it: it is never refused."""
    args = (grad, index, rows, sources, weights)
    if is_traced():  # The graph records the op, which is routed when the graph runs.
        return gather_backward(*args)

    if needs_gradient(args):  # A higher-order gradient is wanted, and autograd can follow the reference.
        return routed(grad, lambda: on_kernels(*args), with_torch=lambda: gather_backward_op.run_reference(*args))
    return routed(grad, lambda: on_kernels(*args), with_torch=lambda: gather_backward_op.routes.without_kernels(args))


# The gradients of pooled rows


class Picks(NamedTuple):
    """Two vectors that say, for each position of an index, which row it picks and for which bag."""

    rows: Tensor  # -1 if the position adds nothing to the result: it is padding, or it lies in no bag.
    bags: Tensor  # 0 if the position lies in no bag, so that it is always safe to index with.


def picks_of(index: Tensor, offsets: Tensor, padding: int | None = None) -> Picks:
    bag = call_nested(bag_offsets.bag_of_each, offsets, index.shape[0])
    is_in_a_bag = bag_offsets.in_a_bag(bag, offsets)
    contributes = is_in_a_bag if padding is None else is_in_a_bag & (index != padding)
    return Picks(rows=torch.where(contributes, index, -1), bags=torch.where(is_in_a_bag, bag, 0))


def mean_weights(picks: Picks, bag_sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """The weights that turn a sum into a mean: for each pick, one over the size of its bag."""
    shares = bag_sizes.clamp(min=1).to(sum_dtype(dtype)).reciprocal()
    weights: Tensor = call_nested(shares.index_select, 0, picks.bags)
    return weights


def through_sums(grad: Tensor, picks: Picks, rows: int, weights: Tensor | None) -> Tensor:
    """The gradient of a table of `rows` rows, given that of its bags' weighted sums."""
    return _gather_backward(grad, picks.rows, rows, sources=picks.bags, weights=weights)


def through_maxima(grad: Tensor, winners: Tensor, rows: int) -> Tensor:
    """The gradient of a table of `rows` rows, given that of its bags' maxima and the rows that they come from."""
    # Each element of a bag may come from a different row. So the table is treated as one column of all its elements.
    width = grad.shape[1]
    elements = winners.long() * width + torch.arange(width, device=grad.device)
    column = _gather_backward(grad.reshape(-1, 1), elements.reshape(-1), rows * width)
    return column.view(rows, width)


def of_weights(grad: Tensor, table: Tensor, picks: Picks, offsets: Tensor) -> Tensor:
    """The gradient of the weights: for each pick, the dot product of its row with its bag's gradient."""
    rows = picks.rows.clamp(min=0)
    if torch.is_grad_enabled() or is_traced():
        dots = row_dots(grad, picks.bags, table, rows)
    else:  # torch's op never stores the gathered rows, but it cannot be differentiated again.
        dots = torch_internals.bag_weights_backward(grad.contiguous(), table, rows.long(), offsets.long(), picks.bags)
    return torch.where(picks.rows < 0, 0, dots)


def as_sparse(picked_grad: Tensor, index: Tensor, rows: int) -> Tensor:
    """The sparse gradient of a table of `rows` rows, given that of `table[index]`, as `embedding` makes it."""
    no_padding, scale_grad_by_freq = -1, False
    backward = torch.ops.aten.embedding_sparse_backward.default
    sparse: Tensor = backward(picked_grad, index, rows, no_padding, scale_grad_by_freq)
    return sparse
