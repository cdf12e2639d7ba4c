"""The gradients of a table whose rows were gathered, and which backward computes them: the kernels' or torch's."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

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


def may_take_kernels(tensor: Tensor) -> bool:
    """Whether a backward for this table, or from this gradient, is worth routing. It is cheap, and mostly says no."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    if tensor.dtype not in FLOAT_DTYPES or tensor.layout is not torch.strided or is_traced():
        return False
    if observers:
        return True
    device, backend = device_of(tensor), current_context().backend
    if device is None or backend != "auto":
        return device is not None and backend == "triton"
    if device.not_for_auto is not None:
        return False
    return torch.are_deterministic_algorithms_enabled() or bool(lookup.fresh_entries(gather_backward_op, device.model))


def is_ours(table: object) -> bool:
    """Whether a drop-in that torch computes should get our autograd node all the same, for the kernels' backward."""
    return isinstance(table, Tensor) and table.requires_grad and torch.is_grad_enabled() and may_take_kernels(table)


def on_kernels(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`gather_backward`, or `Declined`."""
    args = (grad, index, rows, sources, weights)
    with torch.no_grad():
        result: Tensor = gather_backward_op.kernels.run(*args)
    return joined_to_graph(result, GRADIENT, args)


def routed(grad: Tensor, with_kernels: Callable[[], Tensor], with_torch: Callable[[], Tensor]) -> Tensor:
    """A backward is never refused: what the kernels decline goes to torch, on the `triton` backend too."""
    if may_take_kernels(grad) and grad.numel():
        with suppress(Declined):
            return with_kernels()
    return call_nested(with_torch)  # type: ignore[no-any-return]


def _summed(*args: Any) -> Tensor:
    if is_traced():  # The graph gets the op, which is routed when it runs.
        traced: Tensor = gather_backward(*args)
        return traced
    if needs_gradient(args):
        return routed(args[0], lambda: on_kernels(*args), lambda: gather_backward_op.run_reference(*args))
    return routed(args[0], lambda: on_kernels(*args), lambda: gather_backward_op.routes.without_kernels(args))


class Places(NamedTuple):
    """For each place of an index: its row, or -1 if it adds nothing to the result, and a valid bag."""

    rows: Tensor
    bags: Tensor


def places_of(index: Tensor, offsets: Tensor, padding: int | None = None) -> Places:
    bag = call_nested(bag_offsets.bag_of_each, offsets, index.shape[0])
    is_used = bag_offsets.in_a_bag(bag, offsets)
    adds = is_used if padding is None else is_used & (index != padding)
    return Places(torch.where(adds, index, -1), torch.where(is_used, bag, 0))


def mean_weights(places: Places, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    shares = lengths.clamp(min=1).to(sum_dtype(dtype)).reciprocal()
    weights: Tensor = call_nested(shares.index_select, 0, places.bags)
    return weights


def of_sums(grad: Tensor, places: Places, rows: int, weights: Tensor | None) -> Tensor:
    return _summed(grad, places.rows, rows, places.bags, weights)


def of_maxima(grad: Tensor, winners: Tensor, rows: int) -> Tensor:
    """Each element goes to the row in `winners`, so the table is taken as one column of all its elements."""
    width = grad.shape[1]
    elements = winners.long() * width + torch.arange(width, device=grad.device)
    return _summed(grad.reshape(-1, 1), elements.reshape(-1), rows * width, None, None).view(rows, width)


def of_weights(grad: Tensor, table: Tensor, places: Places, offsets: Tensor) -> Tensor:
    picks, bags = places.rows.clamp(min=0), places.bags
    if torch.is_grad_enabled() or is_traced():
        dots = row_dots(grad, bags, table, picks)
    else:  # It holds no row for each index, but has no gradient of its own.
        dots = torch_internals.bag_weights_backward(grad.contiguous(), table, picks.long(), offsets.long(), bags)
    return torch.where(places.rows < 0, 0, dots)


def as_sparse(picked_grad: Tensor, index: Tensor, rows: int) -> Tensor:
    """The gradient of the picked rows as that of their table, made as a sparse `embedding` makes it."""
    sparse: Tensor = torch.ops.aten.embedding_sparse_backward.default(picked_grad, index, rows, -1, False)
    return sparse
