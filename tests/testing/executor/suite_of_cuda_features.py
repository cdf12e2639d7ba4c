"""Tests that pass on a GPU, each of a feature of CUDA. test_run_execute.py runs them without one."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tkernels as tk


@triton.jit
def add_kernel(out_ptr, x_ptr, amount):
    at = tl.arange(0, 32)
    tl.store(out_ptr + at, tl.load(x_ptr + at) + amount)


def add(x, amount=100.0):
    assert x.is_cuda
    assert x.device.type == "cuda"
    out = torch.empty(32, device=x.device)
    add_kernel[(1,)](out, x, amount)
    return out


def ones():
    return torch.ones(32, device="cuda")


def test_guards():
    x = ones()
    assert torch.version.cuda
    assert torch.backends.cuda.is_built()
    assert torch.accelerator.current_accelerator().type == torch.device("cuda").type == "cuda"
    assert x.device == torch.device("cuda", torch.cuda.current_device())
    assert x.device == triton.runtime.driver.active.get_active_torch_device()
    assert (x.get_device(), x.is_cpu) == (0, False)
    with torch.accelerator.device_index(0), torch.cuda.device_of(x):
        assert torch.cuda.current_device() == 0
    assert torch.cuda.get_device_properties(x.device).L2_cache_size == 50 * 2**20


def test_a_tensor_is_where_it_was_put():
    host, gpu = torch.ones(32), ones()
    for tensor in (host, host[1:] + 1, gpu.cpu(), gpu.to("cpu"), gpu.to(host), gpu.new_ones(1, device="cpu")):
        assert (tensor.is_cuda, tensor.device.type) == (False, "cpu")
    layer = torch.nn.Linear(32, 1).to(gpu.device)
    for tensor in (gpu, gpu * host[0], host.cuda(), host.to(gpu), host.to(gpu.device), layer.weight, layer(gpu)):
        assert (tensor.is_cuda, tensor.device.type) == (True, "cuda")
    gpu.cpu().zero_()
    host.cuda().zero_()
    assert gpu.sum() == host.sum() == 32
    assert host.type(torch.cuda.FloatTensor).is_cuda
    assert torch.nested.nested_tensor([gpu[:3], gpu[:5]], device="cuda").is_nested
    assert not torch.empty(8, dtype=torch.bool, device="cuda").all()


def test_the_default_device():
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda
        assert not torch.ones(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert torch.ones(1).is_cuda
        assert torch.get_default_device().type == "cuda"
    finally:
        torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


def test_streams_events_and_pinned_memory():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    pinned = torch.ones(32).pin_memory()
    assert pinned.is_pinned()
    assert torch.ones(1, pin_memory=True).is_pinned()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("add"):
        assert torch.cuda.current_stream() == stream
        start.record()
        out = add(pinned.to("cuda", non_blocking=True))
        out.record_stream(stream)
        end.record()
    end.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != stream
    assert start.elapsed_time(end) >= 0
    assert len(triton.testing.do_bench(lambda: add(out), quantiles=[0.5, 0.2])) == 2


def test_generators():
    for generator in (torch.Generator(device="cuda"), torch.cuda.default_generators[0]):
        assert isinstance(generator, torch.Generator)
        assert generator.manual_seed(7).get_state().view(torch.int64).tolist() == [7, 0]
        given = None if generator is torch.cuda.default_generators[0] else generator
        first = torch.rand(4, device="cuda", generator=given)
        state = generator.get_state()
        second = torch.rand(4, device="cuda", generator=given)
        generator.set_state(state)
        assert torch.equal(torch.rand(4, device="cuda", generator=given), second)
        generator.manual_seed(7)
        assert torch.equal(torch.rand(4, device="cuda", generator=given), first)
    torch.manual_seed(3)
    assert torch.cuda.initial_seed() == 3
    with torch.random.fork_rng(devices=[0]):
        inside = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), inside)


def test_loading_onto_the_gpu():
    file = io.BytesIO()
    torch.save(ones(), file)
    file.seek(0)
    assert add(torch.load(file, map_location="cuda"))[0] == 101


class Add(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        assert x.dtype == torch.float32
        return add(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return add(grad * ones())


def test_a_backward_pass_and_a_thread():
    x = ones().requires_grad_()
    checkpoint(Add.apply, x, use_reentrant=False).sum().backward()
    assert x.grad[0] == torch.autograd.grad(Add.apply(x).sum(), x)[0][0] == 101
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: add(ones())).result()[0] == 101


def test_autocast():
    x = torch.ones(32, 32, device="cuda")
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled()
        assert (x @ x).dtype == torch.float16
        assert (x @ x).softmax(0).dtype == Add.apply((x @ x)[0]).dtype == torch.float32
        with torch.autocast(x.device.type, torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float32
    assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_an_override_of_aten_serves_only_the_gpu_while_its_library_lives():
    library = torch.library.Library("aten", "IMPL", "CUDA")
    library.impl("relu", add)
    library.impl("mul.Tensor", add)
    assert (torch.relu(ones()).tolist()[0], (ones() * 5).tolist()[0]) == (101, 6)
    assert (torch.relu(ones().cpu()).tolist()[0], (torch.ones(1).half() * 5).tolist()[0]) == (1, 5)
    del library
    assert torch.relu(ones())[0] == 1


def test_a_custom_op_has_a_kernel_for_each_device():
    @torch.library.custom_op("suite::add", mutates_args=(), device_types="cuda")
    def op(x: torch.Tensor) -> torch.Tensor:
        return add(x)

    with pytest.raises(NotImplementedError):
        op(torch.ones(32))
    op.register_kernel("cpu", lambda x: -x)
    assert (op(ones())[0], op(torch.ones(32))[0]) == (101, -1)


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return add(*tree_map_only(Boxed, lambda boxed: boxed.inner, args))


def test_a_tensor_subclass():
    assert Boxed(ones()).neg()[0] == 101


class Movable(torch.Tensor):
    """Like torchao's optimizer states, it passes each call on to torch, and implements only the op behind a move."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        assert func is torch.ops.aten._to_copy.default
        return cls(args[0].inner.to(device=kwargs.get("device"), dtype=kwargs.get("dtype"), copy=True))


def test_a_tensor_subclass_moves_with_what_it_holds():
    gpu = Movable(ones())
    assert gpu.to("cuda") is gpu.to(device=gpu.device) is gpu.cuda() is gpu
    host = gpu.cpu()
    for moved in (host, gpu.to("cpu"), host.to(torch.float64)):
        assert (moved.is_cuda, moved.inner.is_cuda) == (False, False)
    for moved in (host.cuda(), host.to("cuda"), gpu.to(torch.float64), gpu.to("cuda", torch.float64)):
        assert moved.is_cuda
        assert add(moved.inner)[0] == 101


def test_a_drop_in_takes_its_kernel_and_leaves_the_rest_to_torch():
    x = torch.arange(6.0, device="cuda").view(3, 2)
    assert tk.index_select(x, 0, torch.tensor([2], device="cuda")).tolist() == [[4, 5]]

    sparse = x.to_sparse()
    assert tk.cat([sparse, sparse]).shape == (6, 2)
    with tk.backend("triton"), pytest.raises(RuntimeError, match="cannot serve"):
        tk.cat([sparse, sparse])


def test_a_kernel_cannot_reach_a_host_tensor_unless_it_is_pinned():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        add_kernel[(1,)](ones(), torch.ones(32), 1.0)
    add_kernel[(1,)](ones(), torch.ones(32).pin_memory(), 1.0)


def test_the_autotuners_trials_repeat_an_update_at_the_first_call():
    def after_two_calls(**options):
        kernel = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 1)], [], **options)(add_kernel)
        x = ones()
        kernel[(1,)](x, x, 1.0)
        first = x[0].item()
        kernel[(1,)](x, x, 1.0)
        return first, x[0].item()

    first, second = after_two_calls()
    assert 2 < first == second - 1
    assert after_two_calls(restore_value=["out_ptr"]) == (2, 3)


def test_compile():
    def function(x):
        return add(x) + ones() if torch.cuda.is_available() else x

    assert torch.compile(function, fullgraph=True, backend="aot_eager")(ones())[0] == 102


def test_inductor():
    x = ones().requires_grad_()
    torch.compile(lambda x: x.sin().sum())(x).backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_inductor_with_a_kernel_of_ours():
    def add_by_keyword(x):
        out = torch.empty_like(x)
        add_kernel[(1,)](out, x, amount=5.0, num_warps=1)
        return out

    assert torch.compile(add_by_keyword, fullgraph=True)(ones())[0] == 6
    assert torch.compile(lambda x: add(2 * x) + 1, fullgraph=True)(ones())[0] == 103
