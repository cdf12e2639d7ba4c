"""The dtypes that torch itself has few ops for."""

import torch

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, in a dtype that all of torch's ops take."""
    return tensor.view(_SIGNED[tensor.itemsize])


def has_few_torch_ops(dtype: torch.dtype) -> bool:
    """Whether torch lacks most ops for this dtype, as it does for the wide unsigned integers and for float8."""
    return dtype in _WIDE_UNSIGNED or (dtype.itemsize == 1 and dtype.is_floating_point)
