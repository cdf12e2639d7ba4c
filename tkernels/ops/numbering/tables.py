"""Hash tables for `loops.hashing`."""

import secrets

import numpy as np
from numpy.typing import NDArray

SALT = secrets.randbits(63)
# A table up to this size stays in the cache, so it may as well be sparse enough to make collisions rare.
_SPARSE_SLOTS = 2**17


def new_table(ids: int) -> NDArray[np.uint32]:
    """An empty table that `ids` distinct ids fill to a half at most."""
    return np.zeros(max(2 * ids, min(4 * ids, _SPARSE_SLOTS)), np.uint32)
