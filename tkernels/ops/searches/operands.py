"""How the searches treat their two operands: the *values* to look up, and the sorted *table* to look them up in.

A table's elements are called *boundaries*. The kernels, the CPU loop and the references all follow the rules here.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels import bridge
from tkernels.core.context import observers
from tkernels.core.keys import dtype_name
from tkernels.core.routing import LAUNCH_BOUND
from tkernels.language.definitions import TRITON_DTYPES

# torch cannot search these dtypes. Where it has to, they are converted to int64, which holds them exactly.
UNKNOWN_TO_TORCH = (torch.uint16, torch.uint32)


def values_as_tensor(values: Tensor | float, table: Tensor) -> Tensor:
    """For the drop-ins: their `input`, which may be a number, as a tensor. It raises `Declined` for torch's calls."""
    parsed: Any = bridge.tensor_or_number(values)
    if isinstance(parsed, (int, float)):
        return _number_as_tensor(parsed, table)

    # On a CPU, torch gets the small calls and raises for these dtypes. A large call must not behave differently.
    is_unknown = parsed.dtype in UNKNOWN_TO_TORCH or table.dtype in UNKNOWN_TO_TORCH
    if is_unknown and table.is_cpu and bridge.current_backend() == "auto":
        raise bridge.Declined("torch gets small calls and refuses this dtype, so it gets large ones too")
    return parsed  # type: ignore[no-any-return]


def _number_as_tensor(number: float, table: Tensor) -> Tensor:
    """A 0-D tensor in the dtype in which torch would compare `number` with the table."""
    # One value is never worth a launch. Go on only if the kernels are forced, or if a tool is recording the calls.
    if bridge.current_backend() != "triton" and not observers:
        raise bridge.Declined(LAUNCH_BOUND)
    exact_dtype = torch.float64 if isinstance(number, float) else torch.int64
    exact = torch.full((), number, dtype=exact_dtype, device=table.device)
    return exact.to(torch.result_type(table, number))


def searchable(tensor: Tensor) -> Tensor:
    """For the references: `tensor` as torch's searches want it, which is contiguous and in a dtype that they know."""
    if tensor.dtype in UNKNOWN_TO_TORCH:
        tensor = tensor.long()
    return tensor.contiguous()


def common_dtype(values: Tensor, table: Tensor) -> torch.dtype:
    """The dtype in which the kernels compare the values with the boundaries."""
    if values.dtype == table.dtype:
        return values.dtype
    return torch.result_type(values, table)


def unsupported_dtypes(values: Tensor, table: Tensor) -> str | None:
    """Why the kernels cannot search these dtypes, or None if they can."""
    are_loadable = values.dtype in TRITON_DTYPES and table.dtype in TRITON_DTYPES
    if are_loadable and common_dtype(values, table) != torch.bool:
        return None
    return "only real numbers can be searched"


def dtype_pair(values: Tensor, table: Tensor) -> str:
    """The `dtype` field of a search's key. If the two differ, the values' comes first, as in "bfloat16+int8"."""
    if values.dtype == table.dtype:
        return dtype_name(values.dtype)
    return f"{dtype_name(values.dtype)}+{dtype_name(table.dtype)}"
