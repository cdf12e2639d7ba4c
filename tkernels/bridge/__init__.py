"""What joins any op to torch. It names no op. These are the names that an op's module uses."""

from tkernels.bridge.declaring import op as op
from tkernels.bridge.gradients import in_dtype as in_dtype
from tkernels.bridge.gradients import needs_gradient as needs_gradient
from tkernels.bridge.gradients import saveable as saveable
from tkernels.bridge.outputs import computed_into as computed_into
from tkernels.bridge.parsing import check_flags as check_flags
from tkernels.bridge.parsing import integer as integer
from tkernels.bridge.parsing import tensor_or_number as tensor_or_number
from tkernels.core.arguments import Declined as Declined
from tkernels.core.arguments import LeftToTorch as LeftToTorch
from tkernels.core.backends import current_backend as current_backend
