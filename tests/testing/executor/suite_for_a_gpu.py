"""A library's tests, written for a GPU with no thought of tkernels. test_run_execute.py runs them."""

import os
import weakref

import triton  # isort: skip

BACKEND = triton.runtime.driver.active.get_current_target().backend
os.environ["TRITON_INTERPRET"] = "1"

import pytest  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=[])
@triton.jit
def double_kernel(out_ptr, x_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < count), at < count)


def double(x, extra=0):
    assert x.is_cuda
    out = torch.empty_like(x, device=x.device)
    with torch.cuda.device(x.device):
        double_kernel[lambda args: (triton.cdiv(len(x), args["BLOCK"]),)](out, x, len(x) + extra)
    torch.cuda.synchronize()
    return out


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: double(x.contiguous()))


def test_each_way_to_the_gpu():
    assert torch.cuda.get_device_capability() == (8, 0)
    x = torch.arange(100.0)
    for moved in (x.cuda(), x.to(BACKEND), x.to(torch.device("cuda", 0)), torch.arange(100.0, device="cuda:0")):
        assert torch.equal(double(moved).cpu(), 2 * x)


def test_training():
    layer = torch.nn.Linear(1, 100).to("cuda")
    optimizer = torch.optim.Adam(layer.parameters())
    Double.apply(layer(torch.ones(1, device="cuda"))).sum().backward()
    optimizer.step()
    assert layer.bias.grad.tolist() == [2] * 100


def test_tensors_are_freed():
    out = weakref.ref(double(torch.ones(100, device="cuda")))
    assert out() is None


def test_a_stray_load():
    double(torch.ones(100, device="cuda"), extra=1)
