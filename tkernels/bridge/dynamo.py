"""What Dynamo records for a call of an op. It is imported only while Dynamo traces, since loading Dynamo takes seconds.

Dynamo does not look inside. The tracers that follow it do, and find the op's entry in `torch.ops`, or its reference.
"""

from typing import Any

import torch

from tkernels.bridge.entries import by_handle


def call_op(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    return by_handle[handle](*args, **kwargs)


torch.compiler.allow_in_graph(call_op)
