"""The parts of keys that several ops share."""

import math

from tkernels.core.keys import Key, bucket
from tkernels.language.addressing import WIDEST_ACCESS as WIDEST_ACCESS

# A gather's source stops mattering to its speed once it is far larger than any cache.
_LARGEST_SOURCE_BYTES = 2**30


def access_name(*byte_counts: int) -> str:
    """The widest access that divides all these addresses, widths and strides."""
    return f"{math.gcd(WIDEST_ACCESS, *byte_counts)}B"


def source_rows(rows: int, row_bytes: int) -> int:
    return bucket(min(rows, _LARGEST_SOURCE_BYTES // max(row_bytes, 1)))


def dense_rows(dtype: str) -> Key:
    return {"dtype": dtype, "layout": "dense", "access": "16B"}
