"""The memory and the salt of the CPU's hash tables. They are apart from `loops/hashing.py`, which needs numba."""

import secrets

import numpy as np
from numpy.typing import NDArray

# It is mixed into every hash, so that nobody can choose ids that collide. No result depends on it.
SALT = secrets.randbits(63)
# A table up to this size stays in the cache, so it may as well be sparse enough to make collisions rare.
_SPARSE_SLOTS = 2**20
# glibc maps a block of this size or more by itself, whatever has been freed before.
_HEAP_BYTES = 31 * 2**20
# The memory of so few ids is kept anyway.
_FEW_IDS = 2**11
# A little more than the three int64 outputs of `reindex`.
_BLOCK_BYTES_AN_ID = 28


def new_table(ids: int) -> NDArray[np.uint32]:
    """An empty table with room for `ids` distinct ids, which fill at most half of it.

    glibc gives its heap back to the system once twice its largest freed block is free. If the table and the outputs
    were of like size, that would happen after every call, and the next call's page faults would triple its time. So the
    table is the start of a block that is larger than the outputs. The rest of that block is never touched.
    """
    slots = max(2 * ids, min(4 * ids, _SPARSE_SLOTS))
    block_slots = min(_BLOCK_BYTES_AN_ID * ids, _HEAP_BYTES) // 4
    if ids <= _FEW_IDS or block_slots <= slots:
        return np.zeros(slots, np.uint32)
    table = np.empty(block_slots, np.uint32)[:slots]
    table.view(np.uint8).fill(0)  # NumPy fills bytes with `memset`, and wider numbers more slowly.
    return table
