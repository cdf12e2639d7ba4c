"""Derives further calls from an example's arguments: with an odd size, which needs a mask, and in other layouts."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.measuring.agreement import poison

Arguments = tuple[Any, ...]

# Rows that are padded by a multiple of this keep their alignment, and so they use the same compiled kernel.
_ALIGNED = 16


# Odd sizes


def even_lengths(args: Sequence[Any]) -> list[int]:
    """The sizes that are worth making odd, longest first."""
    tensors = tensors_in(args)
    lengths = {length for tensor in tensors for length in tensor.shape}

    # An ascending vector that ends at another size is taken for a list of offsets. Its last element must not be cut.
    offset_lists = [tensor for tensor in tensors if _is_ascending_vector(tensor) and int(tensor[-1]) in lengths]
    lengths -= {len(offsets) for offsets in offset_lists}
    return sorted((length for length in lengths if length > 2 and length % 2 == 0), reverse=True)


def with_length(args: Sequence[Any], old: int, new: int) -> Arguments:
    """Cut every dimension of size `old` to `new`, or pad it with zeros.

    An int argument that equals `old` becomes `new` too. So does the largest value of an index tensor, if it is `old`.
    """

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if _may_be_index(tensor) and tensor.max() == old:
            tensor = tensor.masked_fill(tensor == old, new)
        if old not in tensor.shape:
            return tensor

        shape = [new if length == old else length for length in tensor.shape]
        overlap = tuple(slice(min(lengths)) for lengths in zip(shape, tensor.shape, strict=True))
        result = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device).zero_()
        result[overlap] = tensor.detach()[overlap]
        return result.requires_grad_(tensor.requires_grad)

    def with_ints_replaced(arg: Any) -> Any:
        if type(arg) in (list, tuple, torch.Size):
            return type(arg)([with_ints_replaced(item) for item in arg])
        return new if type(arg) is int and arg == old else arg

    return tuple(with_ints_replaced(arg) for arg in map_tensors(resized, args))


def cut_by_one(reference: Callable[..., Any], length: int, args: Sequence[Any]) -> Arguments:
    """The arguments with every dimension of size `length` shortened by one."""
    args = with_length(args, length, length - 1)
    # An index may now point at what was cut. On a GPU the reference would object by ending the process, so it is given
    # the chance to raise on the CPU first.
    if any(_may_be_index(tensor) and not tensor.is_cpu for tensor in tensors_in(args)):
        reference(*map_tensors(lambda tensor: tensor.detach().cpu(), args))
    return args


def _may_be_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0


def _is_ascending_vector(tensor: torch.Tensor) -> bool:
    return _may_be_index(tensor) and tensor.dim() == 1 and bool((tensor.diff() >= 0).all())


# Other layouts


def layouts_for(args: Sequence[Any]) -> dict[str, Callable[[Sequence[Any]], Arguments]]:
    """The layouts that would change a stride of these arguments, by name."""
    tensors = [tensor for tensor in tensors_in(args) if tensor.numel() > 1]
    layouts: dict[str, Callable[[Sequence[Any]], Arguments]] = {}
    if tensors:
        layouts["transposed inputs"] = transposed
    if any(tensor.numel() > tensor.shape[-1] for tensor in tensors):  # Some tensor has several rows.
        layouts["padded rows"] = padded
    return layouts


def transposed(args: Sequence[Any]) -> Arguments:
    """The same values, with the order of the strides reversed. A vector gets a gap after each element instead."""

    def new_view(tensor: torch.Tensor) -> torch.Tensor:
        is_vector = tensor.numel() in tensor.shape
        if is_vector:
            return _new_buffer(tensor, [*tensor.shape, 2])[..., 0]
        return _new_buffer(tensor, tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))

    return _copied_into_views(args, new_view)


def padded(args: Sequence[Any]) -> Arguments:
    """The same values, as slices of larger tensors. Each row stays dense."""
    # Neighbouring tensors get different strides, which exposes a kernel that uses the stride of one for the other.
    gap_factors = cycle((1, 2))

    def new_view(tensor: torch.Tensor) -> torch.Tensor:
        *outer, width = tensor.shape
        gap = next(gap_factors) * (_ALIGNED if width >= _ALIGNED else 1)
        larger_outer = [length + 1 if dim > 0 and length > 1 else length for dim, length in enumerate(outer)]
        buffer = _new_buffer(tensor, [*larger_outer, width + gap])
        return buffer[tuple(slice(length) for length in tensor.shape)]

    return _copied_into_views(args, new_view)


def _copied_into_views(args: Sequence[Any], new_view: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    """Copy each tensor that has several elements into the view that `new_view` makes for it."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() < 2:
            return tensor
        view = new_view(tensor).copy_(tensor.detach())
        return view.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(copied, args)


def _new_buffer(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Memory for a view. Only floats get poison in the gaps: as an index it would send a GPU out of bounds."""
    return poison(like.new_empty(shape)) if like.is_floating_point() else like.new_zeros(shape)
