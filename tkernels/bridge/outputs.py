"""`out=`, as torch understands it. The kernels fill a new tensor, which is then copied."""

from collections.abc import Callable, Iterable

import torch

from tkernels.core.arguments import Declined, overlaps_itself
from tkernels.core.context import current_backend

Tensor = torch.Tensor


def _has_gaps(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return True
        expected *= size
    return False


def _overlaps(out: Tensor, written_bytes: int, tensor: Tensor) -> bool:
    """Like torch, this does not look for overlap among tensors with gaps."""
    if out.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr() or _has_gaps(out) or _has_gaps(tensor):
        return False
    written, read = int(out.storage_offset()) * out.itemsize, int(tensor.storage_offset()) * tensor.itemsize
    return max(read, written) < min(read + tensor.nbytes, written + written_bytes)


def computed_into(out: Tensor, apart_from: Iterable[Tensor], compute: Callable[[], Tensor]) -> Tensor:
    """Copy the result of `compute` into `out`, which must not overlap the tensors in `apart_from`."""
    if current_backend() != "triton":
        raise Declined("torch writes to out= in place, where the kernels would need a copy")
    result = compute()
    if out.dtype != result.dtype:
        raise RuntimeError(f"out must be {result.dtype}, not {out.dtype}")
    if torch.is_grad_enabled() and (out.requires_grad or result.requires_grad):
        raise RuntimeError("out= cannot carry a gradient")
    if overlaps_itself(out):
        raise RuntimeError("several elements of out share one place in memory")
    # Resizing may stretch it over an input.
    if any(tensor is out or _overlaps(out, max(out.nbytes, result.nbytes), tensor) for tensor in apart_from):
        raise RuntimeError("out shares memory with an input")
    # These two resize and warn as every `out=` does. `cat` also keeps channels-last.
    return torch.cat([result], out=out) if result.ndim else torch.alias_copy(result, out=out)
