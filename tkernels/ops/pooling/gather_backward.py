"""The op that computes the gradient of a table whose rows were gathered.

torch adds each gathered row's gradient to the table with atomics. This op sorts the index instead, so that the
gradients of one table row form a bag, and sums the bags with the bag kernel. Repeated rows therefore add up in the
order of the index, and in at least float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import bridge
from tkernels.bridge import needs_gradient, saveable
from tkernels.bridge.gradients import Gradient
from tkernels.core.context import call_nested
from tkernels.core.keys import Key, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import lacks_data
from tkernels.core.space import Config
from tkernels.language.launching import temporary
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, random_bags
from tkernels.ops.pooling.bag_kernel import Bags, sum_dtype
from tkernels.ops.pooling.in_torch import MODES
from tkernels.ops.random_inputs import Draw, size_in, width_in
from tkernels.shapes import reductions

# Below this many bytes of picked rows, a CPU adds them up faster than it sorts them.
_SORTED_FROM_BYTES = 2**20


def gather_backward(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Row r is the sum of `weights[p] * grad[sources[p]]` over the positions p where `index[p]` is r.

    By default `sources[p]` is p, as after a plain gather. After pooling it is the bag of position p. An index outside
    `[0, rows)` adds to no row.
    """
    result: Tensor = gather_backward_op(grad, index, rows, sources, weights)
    return result


# What the op computes


def _reference(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor:
    # An index out of range adds to a spare row, which is dropped at the end.
    index = torch.where((index < 0) | (index > rows), rows, index.long())
    dtype = grad.dtype
    grad = grad.to(sum_dtype(dtype))
    if weights is not None:
        weights = weights.to(grad.dtype)

    if sources is not None and grad.is_cuda and not (lacks_data(grad) or needs_gradient((grad, weights))):
        return by_embedding_bag(grad, index, rows, sources, weights).to(dtype)

    terms = grad if sources is None else grad.index_select(0, sources)
    if weights is not None:
        terms = terms * weights[:, None]
    zeros = terms.new_zeros((rows + 1, grad.shape[1]))
    sums = zeros.index_add(0, index, terms) if torch_internals.is_transforming() else zeros.index_add_(0, index, terms)
    return sums[:-1].to(dtype)


def by_embedding_bag(grad: Tensor, index: Tensor, rows: int, sources: Tensor, weights: Tensor | None) -> Tensor:
    """The result by torch's backward of a pooled sum, which adds in a fixed order and never stores the picked rows.

    `index` may hold `rows`, the spare row. It is passed as the padding row, and dropped from the result.
    """
    bags = sources.long()
    offsets = sizes = bags  # Stand-ins: the dense backward of a sum needs only the bag of each index.
    scale_grad_by_freq = sparse = False
    sums = torch_internals.bag_backward(
        grad, index, offsets, bags, sizes, rows + 1, scale_grad_by_freq, MODES["sum"], sparse, weights, rows
    )
    return sums[:-1]


class _Grouped(NamedTuple):
    """The same sum as a pooling of `grad`, with one bag for each row of the table."""

    picks: Tensor  # Rows of `grad`.
    offsets: Tensor
    weights: Tensor | None


def group_by_row(index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None) -> _Grouped:
    # A radix sort makes half as many passes over int32.
    sort_dtype = torch.int32 if max(rows, index.shape[0]) < 2**31 - 1 else torch.int64
    # Indices out of range sort to the two ends, where they lie in no bag.
    ordered, order = index.long().clamp(-1, rows).to(sort_dtype).sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(rows + 1, dtype=sort_dtype, device=index.device))

    picks = order if sources is None else sources.index_select(0, order)
    if weights is not None:
        weights = weights.index_select(0, order)
    return _Grouped(picks, offsets, weights)


def _on_cpu(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor | None:
    """The result on a CPU, or None if this has no faster way than the reference."""
    wide = sum_dtype(grad.dtype)
    width = grad.shape[1]

    if sources is None:  # After a plain gather whose indices are all in range, no spare row is needed.
        if weights is not None or not index.shape[0]:
            return None
        if not all(0 <= int(extreme) < rows for extreme in index.aminmax()):
            return None
        sums = grad.new_zeros((rows, width), dtype=wide)
        return sums.index_add_(0, index, grad.to(wide)).to(grad.dtype)

    if index.shape[0] * width * grad.itemsize < _SORTED_FROM_BYTES or not rows:
        return None

    # torch's pooling wants every pick in a bag, so those at the two ends are cut off.
    picks, offsets, weights = group_by_row(index, rows, sources, weights)
    used = slice(int(offsets[0]), int(offsets[-1]))
    if weights is not None:
        weights = weights[used].to(wide)
    table = grad.to(wide).contiguous()
    sums = torch_internals.pooled_rows(table, picks[used].long(), offsets - used.start, MODES["sum"], weights)
    return sums.to(grad.dtype)


# The launch


def _launch(
    config: Config,
    out: Tensor,
    grad: Tensor,
    index: Tensor,
    rows: int,
    sources: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    picks, offsets, weights = call_nested(group_by_row, index, rows, sources, weights)
    bags = Bags(table=grad, index=temporary(picks), offsets=temporary(offsets))
    if weights is not None:
        weights = temporary(weights)
    bag_kernel.launch_bags(config, out, [bags], "sum", weights=weights)


# The gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    grad, index, _, sources, weights = inputs
    ctx.grad_rows = grad.shape[0]
    weights_need_grad = ctx.needs_input_grad[4]
    kept = (grad if weights_need_grad else None, index, sources, weights)
    ctx.save_for_backward(*[None if tensor is None else saveable(tensor) for tensor in kept])


def _backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    """The same sum, with the index and the sources swapped. It is in plain torch, which provides higher orders."""
    grad, index, sources, weights = ctx.saved_tensors
    if sources is None:
        sources = torch.arange(index.shape[0], device=index.device)
    is_in_range = (index >= 0) & (index < out_grad.shape[0])
    safe_index = torch.where(is_in_range, index, 0)

    grad_grad = weights_grad = None
    if ctx.needs_input_grad[0]:
        targets = torch.where(is_in_range, sources, -1)
        grad_grad = call_nested(_reference, out_grad, targets, ctx.grad_rows, safe_index, weights)
    if ctx.needs_input_grad[4]:
        dots = row_dots(out_grad, safe_index, grad, sources)
        weights_grad = torch.where(is_in_range, dots, 0).to(weights.dtype)
    return grad_grad, None, None, None, weights_grad


def row_dots(first: Tensor, first_picks: Tensor, second: Tensor, second_picks: Tensor) -> Tensor:
    """`(first[first_picks] * second[second_picks]).sum(1)`, which is the form that the gradient of weights takes."""
    wide = sum_dtype(first.dtype)
    first_rows = first.index_select(0, first_picks).to(wide)
    second_rows = second.index_select(0, second_picks).to(wide)
    return (first_rows * second_rows).sum(1)


GRADIENT = Gradient(_backward, _save)


# Routing and tuning


def _key(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Key:
    """The key is in the bag kernel's terms: `grad` is its table, and each of the `rows` is a bag."""
    key = random_bags.key_of([grad], picks=index.shape[0], bags=rows, reduce="sum", weights=weights)
    if sources is None:  # `grad` then has a row for each pick, so its length adds nothing to the key.
        key |= {"reduce": "rows" if weights is None else "weighted rows", "rows": 0}
    return key


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random arguments that have this key, for tuning and checking."""
    draw = Draw(device, seed)
    dtype = dtype_named(key["dtype"])
    picks = size_in(key, "picks")
    rows = size_in(key, "bags")
    has_sources = not str(key["reduce"]).endswith("rows")
    has_weights = "weighted" in str(key["reduce"])

    grad_rows = size_in(key, "rows") if has_sources else picks
    width = width_in(int(key["width"]), key["access"], dtype)
    grad = random_bags.whole_numbers(draw, (grad_rows, width), dtype, strided=key["layout"] == "strided")
    sources = draw.indices((picks,), grad_rows).sort().values if has_sources else None
    weights = random_bags.whole_numbers(draw, (picks,), torch.float32) if has_weights else None
    return grad, draw.skewed_indices(picks, rows), rows, sources, weights


def _bytes_moved(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> int:
    """A row is read for each index, and each row of the result is written."""
    row_bytes = grad.shape[1] * grad.itemsize
    vector_bytes = sum([vector.nbytes for vector in (index, sources, weights) if vector is not None])
    return (index.shape[0] + rows) * row_bytes + vector_bytes


def _prefer_torch(key: Key, bytes_moved: int) -> str:
    """`auto` leaves every call to torch, unless a table has measured the kernel to be faster."""
    return "no table says that sorting the index beats torch's backward"


def _rival(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor:
    """What runs if the kernel does not. After a plain gather that is torch's backward, which adds in `grad`'s dtype."""
    if sources is None and weights is None:
        return grad.new_zeros((rows, grad.shape[1])).index_add_(0, index, grad)
    return _reference(grad, index, rows, sources, weights)


def _swept_arguments(rows: int, draw: Draw) -> tuple[Tensor, Tensor, int]:
    grad = random_bags.whole_numbers(draw, (rows, 32), torch.float32)
    return grad, draw.skewed_indices(rows, rows), rows


# The declaration


gather_backward_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_backward",
        meta=reductions.gather_backward,
        reference=_reference,
        cpu=_on_cpu,
        backward=_backward,
        setup_context=_save,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        prefer_torch=_prefer_torch,
        rival=_rival,
        replaces_atomics=True,
        examples=[random_bags.example("bfloat16", "rows", rows=0, bags=2**18, picks=2**18, width=128)],
        sweep=sweeps.by_size(
            gather_backward,
            unit="rows of 32 float32, summed from as many Zipf picks",
            unit_bytes=128,
            arguments=_swept_arguments,
        ),
    ),
)
gather_backward_op.publish(gather_backward)
