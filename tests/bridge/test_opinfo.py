"""torch's own inputs for its ops: a seeded sample by default, and all of them with the ecosystem tests."""

import random
import warnings

import pytest
import torch
from helpers.against_torch import assert_indistinguishable, assert_refused_alike, moved, torchs

import tkernels as tk
from tkernels.testing import simulate

NAMES = ["cat", "stack", "index_select", "gather", "take_along_dim", "embedding", "bucketize", "searchsorted"]
SAMPLED = 20

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(scope="module")
def opinfo():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name.removeprefix("nn.functional."): info for info in op_db if not info.variant_test_name}


def call_of(name, sample):
    first = (sample.args[0], sample.input) if name == "embedding" else (sample.input, *sample.args)
    return first, sample.kwargs


def calls_of(info, name, dtype):
    torch.manual_seed(0)
    wants_grad = dtype in (torch.float32, torch.complex64) and info.supports_autograd
    return [call_of(name, sample) for sample in info.reference_inputs("cpu", dtype, requires_grad=wants_grad)]


def outcome(function, call, device):
    """The result, then each tensor argument as the call left it, then their gradients."""
    args, kwargs = moved(call, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-contiguous")
        result = function(*args, **kwargs)
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    # Whole numbers add up exactly in any order.
    weights = (torch.arange(result.numel(), device=device) % 7).view(result.shape).to(result.dtype)
    return result, tensors, torch.autograd.grad(result, wanted, weights) if wanted else ()


def check(name, call, device, kernels):
    expected, expected_arguments, expected_grads = outcome(torchs(name), call, device)
    with kernels(must_launch=expected.numel() > 0):
        actual, arguments, grads = outcome(getattr(tk, name), call, device)
    assert_indistinguishable(actual, expected)
    tk.testing.assert_same(arguments, expected_arguments)
    torch.testing.assert_close(grads, expected_grads)


def dtypes_of(info, device):
    return sorted(info.supported_dtypes("cpu") & info.supported_dtypes(device.type), key=str)


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_of_the_reference_inputs(name, opinfo, device, kernels):
    draw = random.Random(0)
    for dtype in (torch.float32, draw.choice(dtypes_of(opinfo[name], device))):
        calls = calls_of(opinfo[name], name, dtype)
        for call in draw.sample(calls, min(len(calls), SAMPLED)):
            check(name, call, device, kernels)


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", NAMES)
def test_every_reference_input(name, opinfo, device, kernels):
    for dtype in dtypes_of(opinfo[name], device):
        for call in calls_of(opinfo[name], name, dtype):
            check(name, call, device, kernels)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("name", ["cat", "index_select", "gather", "embedding", "bucketize"])
def test_every_error_input(name, opinfo):
    with simulate():
        for error in opinfo[name].error_inputs("cpu"):
            args, kwargs = call_of(name, error.sample_input)
            assert_refused_alike(name, *args, **kwargs)
