from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def threads():
    """`with threads(5):` gives torch that many for the block."""

    @contextmanager
    def using(count):
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    return using
