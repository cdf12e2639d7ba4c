"""Triton's language where it is installed. Kernel modules must also import where it is not."""

from importlib.util import find_spec
from typing import Any

HAS_TRITON = find_spec("triton") is not None

tl: Any = None
if HAS_TRITON:
    import triton.language

    tl = triton.language
