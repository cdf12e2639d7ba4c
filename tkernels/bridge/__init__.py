"""What joins any op to torch. It names no op. These are the names that an op's module uses."""

from tkernels.bridge.declaring import op
from tkernels.bridge.gradients import in_dtype, needs_gradient, saveable
from tkernels.bridge.outputs import computed_into
from tkernels.bridge.parsing import check_flags, integer, tensor_or_number
from tkernels.core.arguments import Declined, LeftToTorch
from tkernels.core.backends import current_backend

__all__ = [
    "Declined",
    "LeftToTorch",
    "check_flags",
    "computed_into",
    "current_backend",
    "in_dtype",
    "integer",
    "needs_gradient",
    "op",
    "saveable",
    "tensor_or_number",
]
