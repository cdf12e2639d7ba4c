"""What joins any op to torch. It names no op. These are the names that an op's module uses."""

from tkernels.bridge.declaring import declare_built_in as declare_built_in
from tkernels.bridge.drop_ins import drop_in as drop_in
from tkernels.bridge.gradients import Gradient as Gradient
from tkernels.bridge.gradients import in_dtype as in_dtype
from tkernels.bridge.gradients import needs_gradient as needs_gradient
from tkernels.bridge.gradients import saveable as saveable
from tkernels.bridge.outputs import computed_into as computed_into
from tkernels.bridge.parsing import check_flags as check_flags
from tkernels.bridge.parsing import integer as integer
from tkernels.bridge.parsing import tensor_or_number as tensor_or_number
from tkernels.bridge.public import TorchOp as TorchOp
from tkernels.bridge.public import traced_as_torch_op as traced_as_torch_op
from tkernels.core.arguments import Declined as Declined
from tkernels.core.arguments import LeftToTorch as LeftToTorch
from tkernels.core.context import current_backend as current_backend
from tkernels.core.declaration import Declaration as Declaration
