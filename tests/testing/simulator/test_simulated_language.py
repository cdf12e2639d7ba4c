"""A right kernel gets the right result from the simulator, or is told that it cannot be checked."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import log1p
from triton.language.math import rsqrt
from triton.tools.tensor_descriptor import TensorDescriptor

from tkernels.testing import SimulationError, assert_same, compile_for, simulate


@triton.jit
def apply_kernel(out_ptr, x_ptr, number, FUNCTION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + at, FUNCTION(tl.load(x_ptr + at), number))


@triton.jit
def arithmetic(x, number):
    return tl.where(x < 0.5, -(x * x) + 1.5, tl.abs(x - x * x))


@triton.jit
def square_of_matrix(x, number):
    return tl.dot(x, x)


@triton.jit
def reductions(x, number):
    return tl.sum(x, 1, keep_dims=True) + x


@triton.jit
def unchanged(x, number):
    return x


@triton.jit
def towards_zero(x, number):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def from_libdevice(x, number):
    return libdevice.tanh(x) + log1p(x * x) + rsqrt(x * x + 1) + tl.extra.cuda.libdevice.pow(x, 2)


@triton.jit
def scaled(x, number):
    return x * number.to(tl.float32)


@triton.jit
def logic(x, number):
    return tl.where((x > 0 and x < 1) or not number > 0, x, 0.0)


@triton.jit
def loops(x, number):
    for step in range(number):
        x += step.to(tl.float32) + (-step) // 2
    for step in tl.range(1, min(number, 4), 2, num_stages=2):
        x += max(step, 2)
    return x


@triton.jit
def ignoring_nan(x, number):
    return tl.maximum(x * number, 1.0) + tl.clamp(x * number, 2.0, 3.0)


@triton.jit
def methods(x, number):
    return x.sum(1, keep_dims=True) + x.cumsum(0).flip(1).floor() + x.max()


@triton.jit
def index_of_largest(x, number):
    return tl.broadcast_to(tl.argmax(x, 1, keep_dims=True), x.shape)


@triton.jit
def beside_a_row_of_nan(x, number):
    is_used = tl.arange(0, 16)[:, None] > 0
    return tl.where(is_used, index_of_largest(tl.where(is_used, x, float("nan")), number), 0)


@triton.jit
def unpacked(x, number):
    scale, shift = 4.0, 0.0
    return x * scale + shift


def argmax_of(x):
    return x.argmax(1, keepdim=True).int().expand_as(x)


def made_by_a_factory(OFFSET):
    @triton.jit
    def shifted(x, number):
        return x + OFFSET

    return shifted


def applied(function, x, number=0, dtype=None):
    with simulate() as simulation:
        out = simulation.output(torch.empty_like(x, dtype=dtype))
        apply_kernel[(1,)](out, x, number, function)
    return out


X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
EIGHTHS = (X * 8).round().bfloat16() / 8


@pytest.mark.parametrize(
    ("function", "x", "number", "reference", "tolerance"),
    [
        (arithmetic, X.bfloat16(), 0, lambda x: torch.where(x < 0.5, -(x * x) + 1.5, (x - x * x).abs()), 0),
        (square_of_matrix, EIGHTHS, 0, lambda x: x.float() @ x.float(), 0),
        (square_of_matrix, EIGHTHS.to(torch.float8_e4m3fn), 0, lambda x: x.float() @ x.float(), 0),
        (reductions, EIGHTHS, 0, lambda x: x.sum(1, keepdim=True) + x, 0),
        (unchanged, X, 0, lambda x: x.bfloat16(), 0),
        (unchanged, X.half(), 0, lambda x: x.bfloat16(), 0),
        (unchanged, (X * 300).int(), 0, lambda x: x.bfloat16(), 0),
        (unchanged, (X * 300).bfloat16(), 0, lambda x: x.int(), 0),
        (unchanged, X * 300, 0, lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn), 0),
        (towards_zero, X, 0, lambda x: (x.view(torch.int32) >> 16).short().view(torch.bfloat16), 0),
        (from_libdevice, X, 0, lambda x: x.tanh() + (x * x).log1p() + (x * x + 1).rsqrt() + x * x, 1e-6),
        (scaled, X, 0.1, lambda x: x * 0.1, 0),
        (scaled, X, True, lambda x: x, 0),
        (logic, X, 2, lambda x: torch.where((x > 0) & (x < 1), x, 0), 0),
        (loops, X, 5, lambda x: x + 10 - 4 + 5, 1e-5),
        (ignoring_nan, X, torch.nan, lambda x: torch.full_like(x, 3), 0),
        (methods, X, 0, lambda x: x.sum(1, keepdim=True) + x.cumsum(0).flip(1).floor() + x.max(), 1e-5),
        (index_of_largest, EIGHTHS, 0, argmax_of, 0),
        (beside_a_row_of_nan, X, 0, lambda x: argmax_of(x).index_fill(0, torch.tensor(0), 0), 0),
        (unpacked, (X * 15000).half(), 0, lambda x: x.float() * 4, 0),
        (made_by_a_factory(tl.constexpr(3)), X, 0, lambda x: x + 3, 0),
    ],
    ids=lambda value: getattr(getattr(value, "fn", None), "__name__", ""),
)
def test_the_language_means_what_it_does_on_a_gpu(function, x, number, reference, tolerance):
    expected = reference(x)
    assert_same(applied(function, x, number, expected.dtype), expected, tolerance)


@triton.jit
def assembly(x, number):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def bessel(x, number):
    return libdevice.j1(x)


@pytest.mark.parametrize(("function", "lack"), [(assembly, "inline assembly"), (bessel, "libdevice's j1f")])
def test_what_the_simulator_lacks_is_named(function, lack):
    with pytest.raises(NotImplementedError, match=f"^cannot be checked here: the simulator lacks {lack}"):
        applied(function, X)


def test_a_warmup_has_no_facts_to_give():
    with simulate():
        warm = apply_kernel.warmup(X, X, 0, unchanged, grid=(1,))
    with pytest.raises(NotImplementedError, match="cannot be checked here"):
        _ = warm.n_regs


@triton.jit
def assuming(x, number):
    tl.assume(number > 0)
    return x


def test_a_false_assumption_is_a_fault():
    assert_same(applied(assuming, X, 2), X)
    with pytest.raises(SimulationError, match=r"tl\.assume"):
        applied(assuming, X, -2)


@triton.jit
def asserting(x, number):
    assert x > number, "too small"
    return x


def test_an_assert_statement_holds_for_every_lane():
    assert_same(applied(asserting, X, -9), X)
    with pytest.raises(SimulationError, match="device assert: too small"):
        applied(asserting, X, -1)


@triton.jit
def total_kernel(out_ptr, x_ptr, EARLY: tl.constexpr, BLOCK: tl.constexpr):
    if EARLY:
        tl.atomic_add(out_ptr, 1.0)
    tl.static_assert(BLOCK >= 8)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, BLOCK))))


def test_an_autotuner_passes_over_a_config_that_does_not_compile():
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (4, 8)], key=[])(total_kernel)
    out = torch.zeros(1)
    with simulate() as simulation:
        tuned[(1,)](out, torch.ones(8), False)
        assert (out.item(), len(simulation.launches)) == (8, 1)
        with pytest.raises(NotImplementedError, match="stores before a false static_assert"):
            tuned[(1,)](out, torch.ones(8), True)


@triton.jit
def pairs_kernel(out_ptr, x_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + at // 2, tl.load(x_ptr + at))


def test_bfloat16_adds_atomically_under_tritons_own_decorators():
    tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])(pairs_kernel)
    out = torch.zeros(128, dtype=torch.bfloat16)
    with simulate():
        triton.heuristics({"BLOCK": lambda args: args["x_ptr"].numel()})(tuned)[(1,)](out, EIGHTHS)
    assert torch.equal(out, EIGHTHS.view(128, 2).sum(1))


@triton.jit
def descriptor_kernel(out_ptr, source):
    tl.make_tensor_descriptor(out_ptr, [12, 16], [16, 1], [16, 16]).store([0, 0], source.load([4, 0]))


def test_descriptors_load_and_store():
    with simulate() as simulation:
        out = simulation.output(torch.empty(12, 16))
        descriptor_kernel[(1,)](out, TensorDescriptor.from_tensor(X, [16, 16]))
    assert_same(out, X[4:])


def test_a_simulated_kernel_still_compiles(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    applied(loops, X, 5)
    applied(from_libdevice, X)
    for function in (loops, from_libdevice):
        assert compile_for("sm_90", apply_kernel[(1,)], X, X, 5, function)[0].stores
