from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def threads(monkeypatch):
    """`with threads(5):` gives torch that many for the block. However busy the machine is, loops use them."""
    monkeypatch.setattr("tkernels.cpu.threads._GRAINS_WORTH_A_STALL", 0)

    @contextmanager
    def using(count):
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    return using
