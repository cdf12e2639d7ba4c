import contextlib

import pytest
import torch

import tkernels as tk


@pytest.fixture(params=["kernels", "auto", "torch"])
def route(request, device, kernels):
    """A block's route, and the device of its tensors as `route.device`."""

    def enter(must_launch=True):
        if request.param == "kernels":
            return kernels(must_launch=must_launch)
        return tk.backend("torch") if request.param == "torch" else contextlib.nullcontext()

    enter.name, enter.device = request.param, device if request.param == "kernels" else torch.device("cpu")
    return enter


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
