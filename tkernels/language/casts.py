"""Dtype promotion inside a kernel, rounded as torch rounds.

bfloat16 goes through its bits, because Triton's interpreter truncates it and compares it wrongly.
"""

from __future__ import annotations

from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function


@device_function
def widened(values: Value) -> Value:
    """The same numbers, in a dtype that is safe to compare and to convert."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@device_function
def promoted(values: Value, DTYPE: tl.constexpr) -> Value:
    """`values` as DTYPE, rounded as torch rounds."""
    if values.dtype != DTYPE:
        values = widened(values)
        if tl.bfloat16 == DTYPE:
            single = values.to(tl.float32)
            bits = single.to(tl.uint32, bitcast=True)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            values = tl.where(single == single, nearest_even, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        elif tl.float16 == DTYPE:
            values = values.to(tl.float32).to(tl.float16)
        else:
            values = values.to(DTYPE)
    return values
