"""The memory and the salt of the CPU's hash tables. They are apart from `loops/hashing.py`, which needs numba."""

import secrets

import numpy as np
from numpy.typing import NDArray

# It is mixed into every hash, so that nobody can choose ids that collide. No result depends on it.
SALT = secrets.randbits(63)
# A table up to this size stays in the cache, so it may as well be sparse enough to make collisions rare.
_SPARSE_SLOTS = 2**20


def new_table(ids: int) -> NDArray[np.uint32]:
    """An empty table with room for `ids` distinct ids, which fill at most half of it."""
    slots = max(2 * ids, min(4 * ids, _SPARSE_SLOTS))
    return np.zeros(slots, np.uint32)
