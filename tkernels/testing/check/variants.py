"""Calls derived from an example's arguments: with an odd size, which needs a mask, and in other layouts."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.measuring.agreement import poison

Arguments = tuple[Any, ...]

# Rows that are padded by a multiple of this keep their alignment, and so the same compiled kernel.
_ALIGNED = 16


def _may_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0


def even_lengths(args: Sequence[Any]) -> list[int]:
    """The sizes to make odd, longest first. That of a list of offsets is not among them: its last one is needed."""
    tensors = tensors_in(args)
    lengths = {length for tensor in tensors for length in tensor.shape}
    ascending = [each for each in tensors if _may_index(each) and each.dim() == 1 and (each.diff() >= 0).all()]
    lengths -= {len(each) for each in ascending if int(each[-1]) in lengths}
    return sorted((length for length in lengths if length > 2 and length % 2 == 0), reverse=True)


def with_length(args: Sequence[Any], old: int, new: int) -> Arguments:
    """Every dimension of size `old` cut, or padded with zeros, to `new`. Ints and offsets that name it follow."""

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if _may_index(tensor) and tensor.max() == old:
            tensor = tensor.masked_fill(tensor == old, new)
        if old not in tensor.shape:
            return tensor
        shape = [new if length == old else length for length in tensor.shape]
        shared = tuple(map(slice, map(min, shape, tensor.shape)))
        result = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device).zero_()
        result[shared] = tensor.detach()[shared]
        return result.requires_grad_(tensor.requires_grad)

    def followed(arg: Any) -> Any:
        if type(arg) in (list, tuple, torch.Size):
            return type(arg)([followed(item) for item in arg])
        return new if type(arg) is int and arg == old else arg

    return tuple(map(followed, map_tensors(resized, args)))


def cut_by_one(reference: Callable[..., Any], length: int, args: Sequence[Any]) -> Arguments:
    args = with_length(args, length, length - 1)
    # An index may point at what was cut. The reference objects to that, but on a GPU only by ending the process.
    if any(_may_index(tensor) and not tensor.is_cpu for tensor in tensors_in(args)):
        reference(*map_tensors(lambda tensor: tensor.detach().cpu(), args))
    return args


def _laid_out(args: Sequence[Any], view: Callable[[torch.Tensor, Callable[..., torch.Tensor]], Any]) -> Arguments:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        def memory(*shape: int) -> torch.Tensor:
            # Poison in the gaps of an index would make a GPU stray.
            return poison(tensor.new_empty(shape)) if tensor.is_floating_point() else tensor.new_zeros(shape)

        if tensor.numel() < 2:
            return tensor
        result: torch.Tensor = view(tensor, memory).copy_(tensor.detach())
        return result.detach().requires_grad_(tensor.requires_grad)

    return map_tensors(moved, args)


def transposed(args: Sequence[Any]) -> Arguments:
    """The same values with the order of the strides reversed. A vector gets a gap after each element."""

    def view(tensor: torch.Tensor, memory: Callable[..., torch.Tensor]) -> torch.Tensor:
        if tensor.numel() in tensor.shape:
            return memory(*tensor.shape, 2)[..., 0]
        return memory(*tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))

    return _laid_out(args, view)


def padded(args: Sequence[Any]) -> Arguments:
    """The same values as slices of larger tensors: rows stay dense, and neighbouring tensors get different strides."""
    places = count()

    def view(tensor: torch.Tensor, memory: Callable[..., torch.Tensor]) -> torch.Tensor:
        *outer, width = tensor.shape
        gap = (1 + next(places) % 2) * (_ALIGNED if width >= _ALIGNED else 1)
        larger = [length + (dim > 0 and length > 1) for dim, length in enumerate(outer)]
        return memory(*larger, width + gap)[tuple(map(slice, tensor.shape))]

    return _laid_out(args, view)


def layouts_for(args: Sequence[Any]) -> dict[str, Callable[[Sequence[Any]], Arguments]]:
    """Those that change a stride of these arguments, by name."""
    tensors = [tensor for tensor in tensors_in(args) if tensor.numel() > 1]
    layouts = {"transposed inputs": transposed} if tensors else {}
    return layouts | ({"padded rows": padded} if any(each.numel() > each.shape[-1] for each in tensors) else {})
