"""The fields that the keys of several ops have in common.

A *key* is the coarse description of a call under which a tuned config is stored. Stored tables hold the values that
these functions return, so the values must not change.
"""

import math

from tkernels.core.keys import Key, bucket
from tkernels.language.addressing import WIDEST_ACCESS as WIDEST_ACCESS

# Once a gather's source is far larger than any cache, its size no longer affects the speed.
_LARGEST_SOURCE_BYTES = 2**30


def access_name(*byte_counts: int) -> str:
    """The `access` field, such as "8B": the widest load or store that divides these addresses, widths and strides."""
    return f"{math.gcd(WIDEST_ACCESS, *byte_counts)}B"


def source_rows(rows: int, row_bytes: int) -> int:
    """The `rows` field of a gather. It is capped, so that all very large sources share one key."""
    most_rows = _LARGEST_SOURCE_BYTES // max(row_bytes, 1)
    return bucket(min(rows, most_rows))


def dense_rows(dtype: str) -> Key:
    """The first fields of an example key whose rows are contiguous and aligned to 16 bytes."""
    return {"dtype": dtype, "layout": "dense", "access": "16B"}
