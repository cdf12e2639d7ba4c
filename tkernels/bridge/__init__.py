"""What joins an op to torch: autograd, autocast, tracing, `torch.ops` and `enable()`. Nothing here names an op.

Start at `op.py` for the call of an op, and at `drop_ins.py` for that of a function such as `tkernels.index_select`.
The names below are those that an op's module uses.
"""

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
