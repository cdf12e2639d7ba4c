"""Changes an example's finished arguments: it cuts them to other sizes, and copies them into other layouts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.measuring.agreement import poison

Arguments = tuple[Any, ...]
# Returns the same values with other strides.
Layout = Callable[[Sequence[Any]], Arguments]

# Rows that are padded by a multiple of this keep their alignment, and so they use the same compiled kernel.
_ALIGNED = 16


# Other sizes


def changeable_lengths(args: Sequence[Any]) -> list[int]:
    """The sizes that are worth changing, longest first."""
    tensors = tensors_in(args)
    lengths = {length for tensor in tensors for length in tensor.shape}

    # An ascending vector that ends at another size is taken for a list of offsets. Its last element must not be cut.
    offset_lists = [tensor for tensor in tensors if _is_ascending_vector(tensor) and int(tensor[-1]) in lengths]
    lengths -= {len(offsets) for offsets in offset_lists}
    return sorted((length for length in lengths if length > 2), reverse=True)


def with_lengths(args: Sequence[Any], lengths: Mapping[int, int]) -> Arguments:
    """Cut every dimension whose size is among `lengths` to the size that it maps to.

    An int argument that equals such a size changes with it. So does the largest value of an index tensor, if it is cut
    by one. Raise `UnfitError` if an index tensor may point into a longer part that was cut.
    """

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if _may_be_index(tensor):
            tensor = _index_within(tensor, lengths)
        shape = [lengths.get(length, length) for length in tensor.shape]
        if shape == list(tensor.shape):
            return tensor
        result = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
        result.copy_(tensor.detach()[tuple(map(slice, shape))])
        return result.requires_grad_(tensor.requires_grad)

    return tuple(with_ints_replaced(arg, lengths) for arg in map_tensors(cut, args))


class UnfitError(ValueError):
    """No valid arguments are known at these sizes, or with these values. It says nothing about the op."""


def _index_within(index: torch.Tensor, lengths: Mapping[int, int]) -> torch.Tensor:
    largest = int(index.max())
    for old, new in lengths.items():
        if largest == old and new == old - 1:
            return index.clamp(max=new)
        # These may be lengths or offsets. A reference that slices would take them, and a right kernel would overrun.
        if new < largest <= old:
            raise UnfitError(f"an integer tensor holds {largest}, which may point past the size {new}")
    return index


def with_ints_replaced(arg: Any, lengths: Mapping[int, int]) -> Any:
    if type(arg) in (list, tuple, torch.Size):
        return type(arg)([with_ints_replaced(item, lengths) for item in arg])
    return lengths.get(arg, arg) if type(arg) is int else arg


def try_indices_on_cpu(reference: Callable[..., Any], args: Sequence[Any]) -> None:
    """Let the reference raise if an index points at what was cut. On a GPU it would object by ending the process."""
    if any(_may_be_index(tensor) and not tensor.is_cpu for tensor in tensors_in(args)):
        reference(*map_tensors(lambda tensor: tensor.detach().cpu(), args))


def _may_be_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0


def _is_ascending_vector(tensor: torch.Tensor) -> bool:
    return _may_be_index(tensor) and tensor.dim() == 1 and bool((tensor.diff() >= 0).all())


# Other layouts


def layouts_for(args: Sequence[Any]) -> dict[str, Layout]:
    """The layouts that would change a stride of these arguments, by name."""
    tensors = [tensor for tensor in tensors_in(args) if tensor.numel() > 1]
    layouts: dict[str, Layout] = {}
    if tensors:
        layouts["transposed"] = transposed
    if any(tensor.numel() > tensor.shape[-1] for tensor in tensors):  # Some tensor has several rows.
        layouts["padded"] = padded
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
