"""The usual rule for choosing between the kernels and torch, for calls that no tuning table has measured."""

from tkernels.core.keys import Key
from tkernels.core.routing import LAUNCH_BOUND, LAUNCH_BOUND_BYTES


def prefer_torch(key: Key, bytes_moved: int) -> str | None:
    """Leave a small call to torch, because the slower launch from Python would cost more than the kernel gains."""
    return LAUNCH_BOUND if bytes_moved < LAUNCH_BOUND_BYTES else None
