"""The gradient of a table whose rows were gathered. Repeated rows add up in float32, in the order of the index."""

from collections.abc import Sequence
from typing import Any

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
from tkernels.ops.random_inputs import Draw, size_in, width_in
from tkernels.shapes import reductions

# Below this many bytes of picked rows, a CPU adds them up faster than it sorts them.
_SORTED_FROM_BYTES = 2**20


def _reference(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor:
    # What belongs to no row goes to a spare one.
    index = torch.where((index < 0) | (index > rows), rows, index.long())
    dtype, grad = grad.dtype, grad.to(sum_dtype(grad.dtype))
    weights = None if weights is None else weights.to(grad.dtype)
    if sources is not None and grad.is_cuda and not (lacks_data(grad) or needs_gradient((grad, weights))):
        return by_embedding_bag(grad, index, rows, sources, weights).to(dtype)
    parts = grad if sources is None else grad.index_select(0, sources)
    if weights is not None:
        parts = parts * weights[:, None]
    sums = parts.new_zeros((rows + 1, grad.shape[1]))
    sums = sums.index_add(0, index, parts) if torch_internals.is_transforming() else sums.index_add_(0, index, parts)
    return sums[:-1].to(dtype)


def by_embedding_bag(grad: Tensor, index: Tensor, rows: int, sources: Tensor, weights: Tensor | None) -> Tensor:
    """torch's backward of a pooled sum, which adds in a fixed order and holds no row for each index."""
    bags = sources.long()
    return torch_internals.bag_backward(grad, index, bags, bags, bags, rows + 1, False, 0, False, weights, rows)[:-1]


def _grouped(index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """The bags of the transposed gather, one for each row: what to pick from the gradient, offsets and weights."""
    # A radix sort makes half as many passes over int32.
    narrow = torch.int32 if max(rows, index.shape[0]) < 2**31 - 1 else torch.int64
    ordered, order = index.long().clamp(-1, rows).to(narrow).sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(rows + 1, dtype=narrow, device=index.device))
    picks = order if sources is None else sources.index_select(0, order)
    return picks, offsets, None if weights is None else weights.index_select(0, order)


def _on_cpu(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor | None:
    wide = sum_dtype(grad.dtype)
    if sources is None:  # Plain rows need no spare one, unless an index is out of range.
        if weights is not None or not index.shape[0] or not all(0 <= int(each) < rows for each in index.aminmax()):
            return None
        return grad.new_zeros((rows, grad.shape[1]), dtype=wide).index_add_(0, index, grad.to(wide)).to(grad.dtype)
    if index.shape[0] * grad.shape[1] * grad.itemsize < _SORTED_FROM_BYTES or not rows:
        return None
    picks, offsets, weights = _grouped(index, rows, sources, weights)
    used = slice(int(offsets[0]), int(offsets[-1]))
    weights = None if weights is None else weights[used].to(wide)
    sums = torch_internals.pooled_rows(grad.to(wide).contiguous(), picks[used].long(), offsets - used.start, 0, weights)
    return sums.to(grad.dtype)


def _key(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Key:
    """The gradient's rows are the kernel's table, and the table's rows are its bags."""
    key = random_bags.key_of([grad], index.shape[0], rows, "sum", weights)
    if sources is None:
        key |= {"reduce": "rows" if weights is None else "weighted rows", "rows": 0}
    return key


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Any, ...]:
    draw, dtype, count, rows = (
        Draw(device, seed),
        dtype_named(key["dtype"]),
        size_in(key, "picks"),
        size_in(key, "bags"),
    )
    is_pooled = not str(key["reduce"]).endswith("rows")
    shape = (size_in(key, "rows") if is_pooled else count, width_in(int(key["width"]), key["access"], dtype))
    grad = random_bags.whole_numbers(draw, shape, dtype, strided=key["layout"] == "strided")
    sources = draw.indices((count,), shape[0]).sort().values if is_pooled else None
    weights = random_bags.whole_numbers(draw, (count,), torch.float32) if "weighted" in str(key["reduce"]) else None
    return grad, draw.skewed_indices(count, rows), rows, sources, weights


def _bytes_moved(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> int:
    lists = sum([each.nbytes for each in (index, sources, weights) if each is not None])
    return (index.shape[0] + rows) * grad.shape[1] * grad.itemsize + lists


def row_dots(first: Tensor, first_picks: Tensor, second: Tensor, second_picks: Tensor) -> Tensor:
    """`(first[first_picks] * second[second_picks]).sum(1)`: the gradient of weights."""
    wide = sum_dtype(first.dtype)
    return (first.index_select(0, first_picks).to(wide) * second.index_select(0, second_picks).to(wide)).sum(1)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    grad, index, _, sources, weights = inputs
    ctx.grad_rows = grad.shape[0]
    kept = (grad if ctx.needs_input_grad[4] else None, index, sources, weights)
    ctx.save_for_backward(*[None if each is None else saveable(each) for each in kept])


def _backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    """The same sum, with the index and the sources swapped. Higher orders are left to torch."""
    grad, index, sources, weights = ctx.saved_tensors
    if sources is None:
        sources = torch.arange(index.shape[0], device=index.device)
    is_row = (index >= 0) & (index < outer.shape[0])
    picks = torch.where(is_row, index, 0)
    of_grad = of_weights = None
    if ctx.needs_input_grad[0]:
        of_grad = call_nested(_reference, outer, torch.where(is_row, sources, -1), ctx.grad_rows, picks, weights)
    if ctx.needs_input_grad[4]:
        of_weights = torch.where(is_row, row_dots(outer, picks, grad, sources), 0).to(weights.dtype)
    return of_grad, None, None, None, of_weights


GRADIENT = Gradient(_backward, _save)


def gather_backward(
    grad: Tensor, index: Tensor, rows: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Row r is the sum of `weights[p] * grad[sources[p]]` over the places p where `index[p]` is r.

    By default `sources[p]` is p. An index outside `[0, rows)` adds to no row.
    """
    result: Tensor = gather_backward_op(grad, index, rows, sources, weights)
    return result


def _launch(
    config: Config,
    out: Tensor,
    grad: Tensor,
    index: Tensor,
    rows: int,
    sources: Tensor | None = None,
    weights: Tensor | None = None,
) -> None:
    picks, offsets, weights = call_nested(_grouped, index, rows, sources, weights)
    bags = Bags(grad, temporary(picks), temporary(offsets))
    bag_kernel.launch_bags(config, out, [bags], "sum", weights=None if weights is None else temporary(weights))


def _rival(grad: Tensor, index: Tensor, rows: int, sources: Tensor | None, weights: Tensor | None) -> Tensor:
    """For plain rows `auto` falls back on torch's own backward, which adds in the gradient's dtype."""
    if sources is None and weights is None:
        return grad.new_zeros((rows, grad.shape[1])).index_add_(0, index, grad)
    return _reference(grad, index, rows, sources, weights)


gather_backward_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="gather_backward",
        meta=reductions.gather_backward,
        reference=_reference,
        cpu=_on_cpu,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        prefer_torch=lambda key, bytes_moved: "no table says that sorting the index beats torch's backward",
        backward=_backward,
        setup_context=_save,
        examples=[random_bags.example("bfloat16", "rows", rows=0, bags=2**18, picks=2**18, width=128)],
        rival=_rival,
        replaces_atomics=True,
        sweep=sweeps.by_size(
            gather_backward,
            "rows of 32 float32, summed from as many Zipf picks",
            128,
            lambda n, draw: (random_bags.whole_numbers(draw, (n, 32), torch.float32), draw.skewed_indices(n, n), n),
        ),
    ),
)
gather_backward_op.publish(gather_backward)
