"""Helpers for an op's `inputs` function, which turns a key into random arguments for tuning and checking."""

from collections.abc import Sequence

import torch

from tkernels.core.dtypes import as_signed, has_few_torch_ops
from tkernels.core.keys import Key, dtype_named
from tkernels.language.addressing import WIDEST_ACCESS


def size_in(key: Key, name: str) -> int:
    """A size in the bucket `key[name]`.

    From 32 on it is a little less than the bucket's power of two. The last block is then only partly full, so that
    checks exercise the kernel's masks.
    """
    size = int(key[name])
    if size < 32:
        return size
    return size - size // 16 - 1


def width_in(width: int, access: object, dtype: torch.dtype) -> int:
    """A row width near `width` that allows loads of the size `access`, such as "8B", and no wider ones."""
    access_bytes = int(str(access).removesuffix("B"))
    elements_per_access = max(access_bytes // dtype.itemsize, 1)
    accesses = max(round(width / elements_per_access), 1)

    # An even number of accesses would allow half as many of twice the size.
    could_be_wider = elements_per_access * dtype.itemsize < WIDEST_ACCESS
    if could_be_wider and accesses % 2 == 0:
        accesses -= 1
    return accesses * elements_per_access


def dtypes_in(key: Key) -> list[torch.dtype]:
    """The dtypes of a key. Several are joined by plus signs, as in "bfloat16+float32"."""
    return [dtype_named(name) for name in str(key["dtype"]).split("+")]


class Draw:
    """Makes random tensors on one device. The same seed gives the same tensors."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def values(self, shape: Sequence[int], dtype: torch.dtype, *, strided: bool = False) -> torch.Tensor:
        """Normally distributed floats, or random bits for integers and 8-bit floats.

        With `strided`, there is a gap in memory after each row.
        """
        if strided:
            width = shape[-1]
            padded = self.values((*shape[:-1], width + WIDEST_ACCESS), dtype)
            return padded[..., :width]

        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if dtype == torch.bool:
            return tensor.random_(generator=self.generator)
        if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1):
            return tensor.normal_(generator=self.generator)

        bits = as_signed(tensor)
        bits.random_(torch.iinfo(bits.dtype).min, None, generator=self.generator)
        return tensor

    def indices(self, shape: Sequence[int], below: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Uniformly distributed indices in `[0, below)`."""
        return torch.randint(max(below, 1), tuple(shape), dtype=dtype, device=self.device, generator=self.generator)

    def skewed_indices(self, count: int, below: int) -> torch.Tensor:
        """Indices in `[0, below)` that follow Zipf's law: the chance of index i falls off like 1 / (i + 1)."""
        uniform = torch.rand(count, dtype=torch.float64, device=self.device, generator=self.generator)
        log_uniform = float(below + 1) ** uniform
        return log_uniform.long().sub_(1).clamp_(0, max(below - 1, 0))

    def ascending(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Random values, sorted along the last dimension."""
        values = self.values(shape, dtype)
        if has_few_torch_ops(dtype):
            values = values.long()
        return values.sort().values.to(dtype)
