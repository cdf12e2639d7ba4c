"""`tl.dot` as Triton compiles it, against torch, and with each wait and barrier cut from its PTX in turn."""

import re

import pytest
import torch
import triton
import triton.language as tl
from handwritten import launch

from tkernels.testing import SimulationError, execute
from tkernels.testing.executor import device, ptx

TARGETS = ["sm_80", "sm_90"]
slow = pytest.mark.ecosystem


@triton.jit
def matmul_kernel(
    c_ptr, a_ptr, b_ptr, M, N, K, a_row, a_column, b_row, b_column, BLOCK: tl.constexpr, DEPTH: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), c_ptr.dtype.element_ty)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + rows * a_row + k[None, :] * a_column, (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(b_ptr + k[:, None] * b_row + columns * b_column, (k[:, None] < K) & (columns < N), 0.0)
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    tl.store(c_ptr + rows * N + columns, sums, (rows < M) & (columns < N))


def matmul(a, b, dtype=torch.float32, block=64, depth=32, **options):
    c = torch.empty(len(a), b.shape[1], dtype=dtype)
    grid = [triton.cdiv(size, block) for size in c.shape]
    matmul_kernel[grid](c, a, b, *c.shape, len(b), *a.stride(), *b.stride(), block, depth, **options)
    return c


def factors(a_type=torch.float16, b_type=None, majors="kn"):
    """Small integers, whose products are exact in every format. `majors` names the dimensions whose stride is 1."""
    a, b = torch.randint(-2, 3, (2, 80, 176), generator=torch.Generator().manual_seed(0))
    a, b = a.to(a_type), b.T.to(b_type or a_type)
    return a if majors[0] == "k" else a.T.contiguous().T, b if majors[1] == "k" else b.contiguous()


def case(target, instruction, dtype, *, b_type=None, sums=torch.float32, majors="kk", marks=slow, **options):
    name = "-".join(map(str, [target, instruction, majors, *options.values()]))
    return pytest.param(target, instruction, (dtype, b_type, majors), sums, options, marks=marks, id=name)


CASES = [
    case("sm_80", "m16n8k16.row.col.f32.f16", torch.float16, majors="kn", marks=()),
    case("sm_90", "m64n64k16.f32.f16", torch.float16, majors="kn", marks=()),
    case("sm_80", "m16n8k16.row.col.f16.f16", torch.float16, sums=torch.float16),
    case("sm_80", "m16n8k16.row.col.f32.bf16", torch.bfloat16, majors="mk"),
    case("sm_80", "m16n8k8.row.col.f32.tf32", torch.float32),
    case("sm_80", "s32.s8.s8", torch.int8, sums=torch.int32),
    case("sm_80", "row.col.f64", torch.float64, sums=torch.float64, block=16),
    case("sm_90", "row.col.f64", torch.float64, sums=torch.float64, block=16),
    # These depths give the swizzles of 32, 64 and 128 bytes.
    case("sm_90", "m64n64k16.f16.f16", torch.float16, sums=torch.float16, depth=16),
    case("sm_90", "m64n32k16.f32.bf16", torch.bfloat16, majors="mk", num_warps=8),
    case("sm_90", "m64n128k16.f32.f16", torch.float16, majors="mn", block=128, depth=64, num_warps=8),
    case("sm_90", "m64n64k8.f32.tf32", torch.float32),
    case("sm_90", "m64n64k32.s32.s8", torch.int8, sums=torch.int32),
    case("sm_90", "m64n64k32.f32.e4m3.e5m2", torch.float8_e4m3fn, b_type=torch.float8_e5m2),
]


@pytest.mark.parametrize(("target", "instruction", "kinds", "sums", "options"), CASES)
def test_a_matmul_is_exact(target, instruction, kinds, sums, options):
    a, b = factors(*kinds)
    with execute(target) as run:
        c = matmul(a, b, sums, **options)
    assert torch.equal(c.double(), a.double() @ b.double())
    assert instruction in run.launches[0].compiled.asm["ptx"]
    assert "cp.async" in run.launches[0].compiled.asm["ptx"]


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_tf32_keeps_ten_bits_of_a_fraction(target):
    a, b = factors(torch.float32, majors="kk")
    with execute(target):
        c = matmul(a * (1 + 2**-10 + 2**-12), b)
    assert torch.equal(c, a @ b * (1 + 2**-10))


def plant(monkeypatch, pattern, replacement="", place=0):
    """Replace one match of `pattern` in the PTX of each kernel."""

    def assemble(text, *rest):
        found = list(re.finditer(pattern, text))[place]
        return ptx.assemble(text[: found.start()] + found.expand(replacement) + text[found.end() :], *rest)

    monkeypatch.setattr(device, "_assemble", assemble)


COPY_WAIT, BARRIER = r"cp\.async\.wait_group[^;]*;", r"bar(rier)?\.sync[^;]*;"
FAULTS = {
    "no wait for the copies": (TARGETS, (COPY_WAIT,), "missing wait: this load matrix meets the copy at test_tensor"),
    "a wait for too few copies": (TARGETS, (COPY_WAIT, "cp.async.wait_group 3;"), "missing wait: .* meets the copy"),
    "no wait after the loop": (TARGETS, (COPY_WAIT, "", -1), "missing wait: this store.* meets the copy"),
    "no barrier after the wait": (TARGETS, (rf"(?s)({COPY_WAIT}.*?){BARRIER}", r"\1"), "race in shared|missing wait"),
    "no barrier before a refill": (TARGETS, (rf"(?s)(mma\S*sync.*?){BARRIER}", r"\1"), "race in shared|missing wait"),
    "no wait for the last product": (["sm_90"], (r"wgmma\.wait_group\S* 0;",), "missing wait: this uses the result"),
    "no wait for a stage's product": (["sm_90"], (r"wgmma\.wait_group\S* 1;",), "missing wait: an operand"),
}


@pytest.mark.parametrize(
    ("target", "change", "expected"),
    [pytest.param(on, *rest, id=f"{name}, {on}") for name, (targets, *rest) in FAULTS.items() for on in targets],
)
def test_a_fault_in_a_pipeline_is_found(target, change, expected, monkeypatch):
    plant(monkeypatch, *change)
    for seed in range(3):
        with execute(target, seed), pytest.raises(SimulationError, match=expected):
            matmul(*factors())


@pytest.mark.parametrize(
    ("wait", "landed"), [("wait_group 2", 0), ("wait_group 1", 1), ("wait_group 0", 2), ("wait_all", 3)]
)
def test_a_copy_is_not_visible_before_its_wait(wait, landed):
    """Three copies, of which the second reads only two of its bytes and the last is not committed."""
    body = f"""st.shared.v4.b32 [smem], {{-1, -1, -1, -1}};
    cp.async.ca.shared.global [smem], [base], 4; cp.async.commit_group;
    cp.async.ca.shared.global [smem+4], [base], 4, 2; cp.async.commit_group;
    cp.async.ca.shared.global [smem+8], [base], 4; cp.async.{wait};
    ld.shared.v4.b32 {{r0, r1, r2, r3}}, [smem]; st.global.v4.b32 [base], {{r0, r1, r2, r3}};"""
    memory = torch.full((4,), 0x10002, dtype=torch.int32)
    assert launch(body, memory, races=False)[1] is None
    assert memory.tolist() == [0x10002, 2, 0x10002][:landed] + [-1] * (4 - landed)
    assert (launch(body, memory)[1] is None) == (landed == 3)


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_product_of_operands_that_are_not_swizzled(transposed):
    """Each is made of 8 x 8 matrices, 128 bytes apart along K and 256 along M or N."""
    a, b = factors()[0][:72, :16].split([64, 8])
    tiles = torch.cat([a, b]).view(9, 8, 2, 8).transpose(1, 2)
    memory = torch.zeros(2048, dtype=torch.float16)
    memory[: tiles.numel()] = (tiles.mT if transposed else tiles).flatten()
    strides = 8 << 16 | 16 << 32
    body = f"""mad.wide.u32 at, tid, 16, base; mad.lo.u32 r4, tid, 16, shared;
    cp.async.cg.shared.global [r4], [at], 16; cp.async.cg.shared.global [r4+2048], [at+2048], 16;
    cp.async.wait_all; bar.sync 0; mov.b64 a64, {strides}; mov.b64 b64, {strides + 2048 // 16};
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r0, r1, r2, r3}}, a64, b64, 0, 1, 1, {transposed}, {transposed};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.v4.b32 [at], {{r0, r1, r2, r3}};"""
    assert launch(body, memory, warps=4)[1] is None
    by_thread = memory[:1024].view(torch.float32).view(4, 8, 4, 2, 2)
    assert torch.equal(by_thread.permute(0, 3, 1, 2, 4).reshape(64, 8), a.float() @ b.float().T)


def test_a_copy_past_a_tensors_end_is_found():
    a, b = factors()
    with execute(), pytest.raises(SimulationError, match="copy out of bounds"):
        matmul_kernel[(2, 2)](torch.empty(96, 80), a, b, 96, 80, 176, *a.stride(), *b.stride(), 64, 32)


@triton.jit
def rows_of(start, length, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A block of one head's rows: their numbers, their elements' places, and which of them exist."""
    rows = start + tl.arange(0, ROWS)
    return rows, (tl.program_id(1) * length + rows)[:, None] * WIDTH + tl.arange(0, WIDTH), rows[:, None] < length


@triton.jit
def attention_kernel(out_ptr, lse_ptr, q_ptr, k_ptr, v_ptr, length, scale, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    rows, own, is_row = rows_of(tl.program_id(0) * BLOCK, length, BLOCK, WIDTH)
    q = tl.load(q_ptr + own, is_row, 0.0)
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    out = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys, at, is_key = rows_of(start, length, BLOCK, WIDTH)
        scores = tl.dot(q, tl.load(k_ptr + at, is_key, 0.0).T) * scale
        scores = tl.where(rows[:, None] >= keys, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = tl.dot(weights.to(q.dtype), tl.load(v_ptr + at, is_key, 0.0), out * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(out_ptr + own, out / total[:, None], is_row)
    tl.store(lse_ptr + tl.program_id(1) * length + rows, top + tl.log(total), rows < length)


@triton.jit
def attention_backward_kernel(
    dq_ptr, dk_ptr, dv_ptr, q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, length, scale,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, IS_ATOMIC: tl.constexpr,
):  # fmt: skip
    keys, own, is_key = rows_of(tl.program_id(0) * BLOCK, length, BLOCK, WIDTH)
    k, v = tl.load(k_ptr + own, is_key, 0.0), tl.load(v_ptr + own, is_key, 0.0)
    dk, dv = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, length, BLOCK):
        rows, at, is_row = rows_of(start, length, BLOCK, WIDTH)
        q, dout = tl.load(q_ptr + at, is_row, 0.0), tl.load(dout_ptr + at, is_row, 0.0)
        lse = tl.load(lse_ptr + tl.program_id(1) * length + rows, rows < length, 0.0)
        delta = tl.load(delta_ptr + tl.program_id(1) * length + rows, rows < length, 0.0)
        weights = tl.where(rows >= keys[:, None], tl.exp(tl.dot(k, q.T) * scale - lse), 0.0)
        dscores = (weights * (tl.dot(v, dout.T) - delta) * scale).to(q.dtype)
        dk, dv = tl.dot(dscores, q, dk), tl.dot(weights.to(q.dtype), dout, dv)
        if IS_ATOMIC:
            tl.atomic_add(dq_ptr + at, tl.dot(dscores.T, k), is_row, "relaxed")
        else:
            tl.store(dq_ptr + at, tl.load(dq_ptr + at, is_row) + tl.dot(dscores.T, k), is_row)
    tl.store(dk_ptr + own, dk, is_key)
    tl.store(dv_ptr + own, dv, is_key)


def flash_attention(q, k, v, dout, is_atomic=True):
    """Causal attention, and its three gradients."""
    heads, length, width = q.shape
    grid, sizes = (triton.cdiv(length, 64), heads), (length, width**-0.5, 64, width)
    (out, dq, dk, dv), lse = torch.zeros(4, *q.shape), torch.empty(heads, length)
    attention_kernel[grid](out, lse, q, k, v, *sizes)
    attention_backward_kernel[grid](dq, dk, dv, q, k, v, dout, lse, (out * dout).sum(2), *sizes, is_atomic)
    return out, dq, dk, dv


def attention_inputs(dtype):
    return torch.randn(4, 2, 200, 32, generator=torch.Generator().manual_seed(0)).to(dtype)


@slow
@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", torch.bfloat16), ("sm_90", torch.float16)], ids=["sm_80", "sm_90"]
)
def test_flash_attention(target, dtype):
    *inputs, dout = attention_inputs(dtype)
    with execute(target):
        actual = flash_attention(*inputs, dout)
    inputs = [each.float().requires_grad_() for each in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    expected = out, *torch.autograd.grad(out, inputs, dout.float())
    torch.testing.assert_close(actual, expected, atol=2 * torch.finfo(dtype).eps, rtol=torch.finfo(dtype).eps)


@slow
def test_a_gradient_that_is_summed_without_atomics_is_a_race():
    with execute(), pytest.raises(SimulationError, match=r"attention_backward_kernel.*race in global memory"):
        flash_attention(*attention_inputs(torch.float16), is_atomic=False)
