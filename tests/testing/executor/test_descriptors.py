"""Tensor descriptors, made on the host and in a kernel: their results, and planted faults beside their right twins."""

import contextvars
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tkernels.testing import SimulationError, assert_same, execute
from tkernels.testing.executor import device, ptx

slow = pytest.mark.ecosystem


def draw(*shape, dtype=torch.float32):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def with_allocator(launch, *args):
    """Launch with an allocator that does not outlast the launch."""

    def run():
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        launch(*args)

    contextvars.copy_context().run(run)


@triton.jit
def read_box(out_ptr, source, row, column):
    box = source.load([row, column])
    tl.store(out_ptr + tl.arange(0, box.numel), box.reshape(box.numel))


# The rows of a box are 16, 32, 64, 128 and 256 bytes. Each is swizzled in its own way.
@pytest.mark.parametrize(
    ("target", "dtype", "width"),
    [
        ("sm_90", torch.int8, 16),
        ("sm_90", torch.bfloat16, 16),
        ("sm_90", torch.float32, 16),
        ("sm_90", torch.float64, 16),
        ("sm_90", torch.float16, 128),
        ("sm_80", torch.float16, 16),
    ],
)
def test_a_load_fills_in_what_lies_outside(target, dtype, width):
    x = draw(21, 144, dtype=dtype)[:, :131]
    padding = "nan" if dtype.is_floating_point else "zero"
    padded = torch.nn.functional.pad(x, (16, 128, 16, 16), value=torch.nan if padding == "nan" else 0)
    for row, column in [(0, 0), (-3, -16), (11, 128)]:
        with execute(target) as run:
            out = run.output(torch.empty(16, width, dtype=dtype))
            read_box[(1,)](out, TensorDescriptor.from_tensor(x, [16, width], padding), row, column)
        expected = padded[16 + row :, 16 + column :][:16, :width]
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
    assert ("cp.async.bulk.tensor" in run.launches[0].compiled.asm["ptx"]) == (target == "sm_90")


def test_a_descriptor_that_claims_too_much_and_a_misaligned_offset():
    x, out = draw(15, 32), torch.empty(16, 16)
    with execute():
        read_box[(1,)](out, TensorDescriptor(x, [15, 32], [32, 1], [16, 16]), 0, 4)
        with pytest.raises(SimulationError, match="bulk load out of bounds"):
            read_box[(1,)](out, TensorDescriptor(x, [16, 32], [32, 1], [16, 16]), 0, 4)
        with pytest.raises(SimulationError, match="misaligned bulk load"):
            read_box[(1,)](out, TensorDescriptor(x, [15, 32], [32, 1], [16, 16]), 0, 3)


@triton.jit
def sum_planes(out_ptr, x_ptr, planes, rows, columns, stride, ATOMIC: tl.constexpr):
    x = tl.make_tensor_descriptor(x_ptr, [planes, rows, columns], [rows * stride, stride, 1], [1, 8, 32])
    out = tl.make_tensor_descriptor(out_ptr, [rows, columns], [stride, 1], [8, 32])
    box = x.load([tl.program_id(0), 0, 0]).reshape(8, 32)
    if ATOMIC:
        out.atomic_add([0, 0], box)
    else:
        out.store([0, 0], box)


def summed(atomic=True, stride=32):
    x, out = draw(12, 7, 32), torch.zeros(7, 32)
    with execute():
        with_allocator(sum_planes[(12,)], out, x, 12, 7, 28, stride, atomic)
    return out, x.sum(0).index_fill(1, torch.arange(28, 32), 0)


def test_descriptors_that_a_kernel_makes():
    assert_same(*summed())


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"atomic": False}, "race in global memory.*bulk store"),
        ({"stride": 30}, "invalid tensor descriptor"),
    ],
)
def test_faults_of_descriptors_that_a_kernel_makes(fault, expected):
    with pytest.raises(SimulationError, match=expected):
        summed(**fault)


def test_a_kernel_that_makes_descriptors_needs_an_allocator_as_on_a_gpu():
    with execute(), pytest.raises(RuntimeError, match="no allocator was set"):
        contextvars.Context().run(sum_planes[(1,)], torch.zeros(7, 32), draw(12, 7, 32), 12, 7, 28, 32, True)


@triton.jit
def persistent_matmul(c, a, b, M, N, K, IN_KERNEL: tl.constexpr, FLATTEN: tl.constexpr):
    if IN_KERNEL:
        c = tl.make_tensor_descriptor(c, [M, N], [N, 1], [64, 64])
        a = tl.make_tensor_descriptor(a, [M, K], [K, 1], [64, 32])
        b = tl.make_tensor_descriptor(b, [N, K], [K, 1], [64, 32])
    across = tl.cdiv(N, 64)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, 64) * across, tl.num_programs(0), flatten=FLATTEN):
        row, column = tile // across * 64, tile % across * 64
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, K, 32):
            total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
        c.store([row, column], total.to(tl.float16))


def multiply(target="sm_90", in_kernel=False, flatten=False, **options):
    a, b = draw(130, 136, dtype=torch.float16), draw(72, 136, dtype=torch.float16)
    with execute(target, **options) as run:
        arguments = c, _, _ = run.output(torch.empty(130, 72, dtype=torch.float16)), a, b
        if not in_kernel:
            arguments = map(TensorDescriptor.from_tensor, arguments, ([64, 64], [64, 32], [64, 32]))
        with_allocator(persistent_matmul[(2,)], *arguments, 130, 72, 136, in_kernel, flatten)
    assert_same(c, (a.float() @ b.float().T).half())


@pytest.mark.parametrize(
    ("target", "in_kernel", "flatten"),
    [
        ("sm_90", False, False),
        ("sm_90", True, True),
        pytest.param("sm_90", False, True, marks=slow),
        pytest.param("sm_90", True, False, marks=slow),
        pytest.param("sm_80", False, False, marks=slow),
        pytest.param("sm_80", True, True, marks=slow),
    ],
)
def test_a_persistent_matmul(target, in_kernel, flatten):
    for seed in range(4):
        multiply(target, in_kernel, flatten, seed=seed)


# Each is a pattern in the PTX, what replaces it, and the fault.
CUTS = {
    "no wait for a load": (r"mbarrier\.try_wait[^;]*;", "setp.eq.u32 complete, 0, 0;", "missing wait.*in flight"),
    "too few bytes expected": (r"(expect_tx[^;]*), 8192;", r"\1, 4096;", "missing wait.*in flight"),
    "too many bytes expected": (r"(expect_tx[^;]*), 8192;", r"\1, 16384;", "livelock"),
    "no wait for a store": (r"cp\.async\.bulk\.wait_group[^;]*;", "", "missing wait"),
}


def plant(monkeypatch, pattern, replacement):
    def planted(text, *rest):
        text, count = re.subn(pattern, replacement, text)
        assert count
        return ptx.assemble(text, *rest)

    monkeypatch.setattr(device, "_assemble", planted)


@pytest.mark.parametrize(("pattern", "replacement", "expected"), CUTS.values(), ids=CUTS)
def test_a_fault_planted_in_the_matmuls_waits(pattern, replacement, expected, monkeypatch):
    plant(monkeypatch, pattern, replacement)
    for seed in range(2):
        with pytest.raises(SimulationError, match=expected):
            multiply(seed=seed, max_steps=100_000)


@triton.jit
def use_stored_box(out_ptr, target, target_ptr, flag_ptr, USE: tl.constexpr):
    at = tl.arange(0, 256)
    if tl.program_id(0) == 0:
        target.store([0, 0], tl.full((16, 16), 1, tl.float32))
        tl.debug_barrier()
        if USE == "read":
            tl.store(out_ptr + at, tl.load(target_ptr + at))
        elif USE == "overwrite":
            tl.store(target_ptr + at, 2)
        tl.atomic_xchg(flag_ptr, 1)
    elif USE == "read in another program":
        while tl.atomic_add(flag_ptr, 0) == 0:
            pass
        tl.store(out_ptr + at, tl.load(target_ptr + at))


@pytest.mark.parametrize("use", ["read", "overwrite", "read in another program"])
def test_the_target_of_a_store_may_be_used_only_after_the_wait(use, monkeypatch):
    def launch(seed):
        target, flag = torch.zeros(16, 16), torch.zeros(1, dtype=torch.int32)
        with execute(seed=seed):
            use_stored_box[(2,)](torch.zeros(256), TensorDescriptor.from_tensor(target, [16, 16]), target, flag, use)

    for seed in range(4):
        launch(seed)
    plant(monkeypatch, *CUTS["no wait for a store"][:2])
    for seed in range(4):
        with pytest.raises(SimulationError, match=r"(missing wait|race).*the (copy|bulk store) at"):
            launch(seed)
