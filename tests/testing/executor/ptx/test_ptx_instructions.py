"""Single instructions at their edges. Each expected value follows from the PTX manual's text for the instruction."""

import math
import re
import struct

import pytest
import torch
from handwritten import evaluate, launch

MIN32, MAX32, MIN64, MAX64 = -(2**31), 2**31 - 1, -(2**63), 2**63 - 1
NAN32, NAN16, TINY32 = 0x7FFFFFFF, 0x7FFF, 1


def f32(value):
    return int.from_bytes(struct.pack(">f", value))


def f64(value):
    return int.from_bytes(struct.pack(">d", value))


# Each case is the operands, then the result.
INTEGER_CASES = {
    "add.s16 d16, a16, b16": [(0x7FFF, 1, 0x8000)],
    "add.sat.s32 d32, a32, b32": [(MAX32, 1, MAX32), (MIN32, -1, MIN32), (-5, 2, -3)],
    "sub.sat.s32 d32, a32, b32": [(0, MIN32, MAX32), (-2, MAX32, MIN32)],
    "add.s16x2 d32, a32, b32": [(0x0001FFFF, 0x00010001, 0x00020000)],
    "min.s16x2 d32, a32, b32": [(0x0001FFFF, 0x80000001, 0x8000FFFF)],
    "mul.hi.s32 d32, a32, b32": [(-1, 1, -1), (MIN32, MIN32, 2**30)],
    "mul.hi.u32 d32, a32, b32": [(-1, -1, -2)],
    "mul.hi.s64 d64, a64, b64": [(-1, 1, -1), (-1, -1, 0), (MIN64, MIN64, 2**62)],
    "mul.hi.u64 d64, a64, b64": [(-1, -1, -2)],
    "mul.wide.s16 d32, a16, b16": [(0x8000, 2, -(2**16))],
    "mul.wide.u32 d64, a32, b32": [(-1, 2, 2**33 - 2)],
    "mad.wide.s32 d64, a32, b32, c64": [(2**32 - 1, 8, 2**40, 2**40 - 8)],
    "mad.hi.sat.s32 d32, a32, b32, c32": [(MIN32, MIN32, MAX32, MAX32)],
    "mul24.lo.s32 d32, a32, b32": [(0x01FFFFFF, 3, -3)],
    "mul24.hi.u32 d32, a32, b32": [(0xFFFFFF, 0xFFFFFF, 0xFFFFFE00)],
    "sad.s32 d32, a32, b32, c32": [(-3, 4, 10, 17)],
    "div.s32 d32, a32, b32": [(-7, 2, -3), (7, -2, -3), (MIN32, -1, MIN32)],
    "div.s64 d64, a64, b64": [(MIN64, -1, MIN64)],
    "div.u32 d32, a32, b32": [(-7, 2, 2**31 - 4)],
    "rem.s32 d32, a32, b32": [(-7, 2, -1), (7, -2, 1), (MIN32, -1, 0)],
    "rem.u16 d16, a16, b16": [(0x1FFFF, 10, 5)],
    "abs.s16 d16, a16": [(0xFFFF, 1), (0x8000, 0x8000), (0x10005, 5)],
    "neg.s64 d64, a64": [(1, -1), (MIN64, MIN64)],
    "min.u32 d32, a32, b32": [(-1, 1, 1)],
    "min.relu.s32 d32, a32, b32": [(-1, 1, 0), (2, 3, 2)],
    "max.s32 d32, a32, b32": [(-1, 1, 1)],
    "shl.b32 d32, a32, b32": [(1, 31, MIN32), (1, 32, 0), (1, 64, 0), (1, -1, 0)],
    "shr.u32 d32, a32, b32": [(MIN32, 31, 1), (MIN32, 32, 0), (MIN32, 64, 0)],
    "shr.s16 d16, a16, b32": [(0x8000, 1, 0xC000), (0x8000, 200, -1), (0x7FFF, 200, 0)],
    "shr.b64 d64, a64, b32": [(MIN64, 63, 1), (MIN64, 64, 0)],
    "shf.l.wrap.b32 d32, a32, b32, c32": [(MIN32, 1, 1, 3), (5, 7, 32, 7)],
    "shf.l.clamp.b32 d32, a32, b32, c32": [(5, 7, 40, 5)],
    "shf.r.wrap.b32 d32, a32, b32, c32": [(2, 1, 33, MIN32 + 1)],
    "shf.r.clamp.b32 d32, a32, b32, c32": [(5, 7, 40, 7)],
    "popc.b32 d32, a32": [(-1, 32)],
    "clz.b32 d32, a32": [(0, 32), (1, 31), (2**32, 32)],
    "clz.b64 d32, a64": [(0, 64), (-1, 0)],
    "brev.b32 d32, a32": [(3, 0xC0000000)],
    "bfind.u32 d32, a32": [(0, -1), (-1, 31)],
    "bfind.s32 d32, a32": [(-1, -1), (-5, 2)],
    "bfind.shiftamt.u64 d32, a64": [(1, 63), (0, -1)],
    "bfe.u32 d32, a32, b32, c32": [(0xABCD, 4, 8, 0xBC), (-1, 28, 8, 15), (-1, 40, 8, 0), (0xF0, 0x104, 0x102, 3)],
    "bfe.s32 d32, a32, b32, c32": [(0x80, 4, 4, -8), (MIN32, 28, 8, -8), (MIN32, 40, 1, -1), (-1, 4, 0, 0)],
    "bfi.b32 d32, a32, b32, c32, 8": [(0x1FF, 0, 4, 0xFF0), (0xFF, 1, 28, 0xF0000001), (0xFF, 1, 32, 1)],
    "prmt.b32 d32, a32, b32, c32": [(0x33221180, 0x77665544, 0x10473, 0x80447733), (0x7F80, 0, 0x9898, 0x00FF00FF)],
    "lop3.b32 d32, a32, b32, c32, 0x1A": [(0xF0, 0xCC, 0xAA, 0x1A)],
    "not.b16 d16, a16": [(1, 0xFFFE)],
    "not.pred p, q": [(0, 0, 0, 1), (0, 0, 1, 0)],
    "selp.b32 d32, a32, -1, q": [(4, 0, 1, 4), (4, 0, 0, -1)],
    "setp.lt.s16 p, a16, b16": [(0x8000, 0, 1), (0x10000, 1, 1)],
    "setp.lo.u32 p, a32, b32": [(-1, 0, 0)],
    "setp.ge.u64 p, a64, b64": [(MIN64, MAX64, 1)],
    "setp.eq.and.s32 p, a32, b32, !q": [(1, 1, 0, 1), (1, 1, 1, 0), (1, 2, 0, 0)],
    "setp.eq.s32 q|p, a32, b32": [(1, 1, 0), (1, 2, 1)],
    "set.lt.u32.s32 d32, a32, b32": [(-1, 0, -1), (0, 0, 0)],
    "set.lt.f32.s32 d32, a32, b32": [(-1, 0, f32(1))],
    "cvt.s64.s8 d64, a32": [(0x180, -128)],
    "cvt.u64.s32 d64, a32": [(MIN32, MIN32)],
    "cvt.s64.u32 d64, a32": [(-1, 2**32 - 1)],
    "cvt.s8.s32 d32, a32": [(0x80, -128)],
    "cvt.u8.s32 d32, a32": [(-1, 255)],
    "cvt.sat.u8.s32 d32, a32": [(-1, 0), (256, 255)],
    "cvt.sat.s32.u64 d32, a64": [(-1, MAX32)],
    "cvt.sat.s16.s64 d16, a64": [(MIN64, 0x8000), (-2, -2)],
    "mov.b64 d64, {a32, b32}": [(-1, 1, 2**33 - 1)],
    "mov.b32 {_, d16}, a32": [(0x12345678, 0x1234)],
    "ld.global.s8 d32, [at]": [(0x80, -128)],
    "ld.global.u16 d64, [at+2]": [(-1, 0xFFFF)],
    "add.cc.u32 r1, a32, b32; addc.u32 d32, 0, 0": [(-1, 1, 1), (-2, 1, 0)],
    "add.cc.u64 a64, a64, 1; addc.cc.u64 b64, b64, 0; addc.u64 d64, 0, 0": [(-1, -1, 1), (-1, -2, 0)],
    "sub.cc.u32 r1, a32, b32; subc.u32 d32, 5, 0": [(0, 1, 4), (1, 1, 5)],
    "mad.lo.cc.u32 r1, a32, b32, c32; madc.hi.u32 d32, a32, b32, 0": [(-1, -1, -1, -1), (-1, -1, 0, -2)],
}

FLOAT_CASES = {
    "add.f32 d32, a32, b32": [(f32(math.inf), f32(-math.inf), NAN32), (TINY32, TINY32, 2), (f32(-0.0), 0, 0)],
    "add.rm.f32 d32, a32, b32": [(f32(1), f32(-1), f32(-0.0)), (0, 0, 0)],
    "add.ftz.f32 d32, a32, b32": [(TINY32, TINY32, 0), (0x00800001, 0x80800000, 0)],
    "add.sat.f32 d32, a32, b32": [(f32(1), f32(1), f32(1)), (NAN32, 0, 0), (f32(-1), 0, 0)],
    "mul.ftz.f32 d32, a32, b32": [(0x80800000, f32(0.5), f32(-0.0))],
    "mul.rz.f32 d32, a32, a32": [(f32(1e30), 0x7F7FFFFF)],
    "add.f16x2 d32, a32, b32": [(0x7BFF3C00, 0x7BFF3C00, 0x7C004000)],
    "fma.rn.relu.bf16 d16, a16, b16, c16": [(0xBF80, 0x3F80, 0, 0), (0x7FC0, 0, 0, NAN16)],
    "min.f32 d32, a32, b32": [(NAN32, f32(1), f32(1)), (0, f32(-0.0), f32(-0.0)), (-1, -1, NAN32)],
    "max.f64 d64, a64, b64": [(f64(-0.0), 0, 0), (f64(2), f64(math.nan), f64(2))],
    "max.NaN.f32 d32, a32, b32": [(f32(1), f32(math.nan), NAN32)],
    "max.bf16x2 d32, a32, b32": [(0x7FC0BF80, 0x3F80C000, 0x3F80BF80)],
    "neg.f16x2 d32, a32": [(0x80000000, 0x00008000)],
    "abs.ftz.f32 d32, a32": [(MIN32 + 1, 0)],
    "copysign.f32 d32, a32, b32": [(f32(-0.0), f32(3), f32(-3))],
    "setp.ne.f32 p, a32, b32": [(NAN32, 0, 0), (0, f32(-0.0), 0), (TINY32, 0, 1)],
    "setp.neu.f32 p, a32, b32": [(NAN32, NAN32, 1)],
    "setp.eq.ftz.f32 p, a32, b32": [(TINY32, 0, 1)],
    "setp.num.f64 p, a64, b64": [(f64(math.inf), 0, 1), (0, f64(math.nan), 0)],
    "setp.gt.f16x2 q|p, a32, b32": [(0x3C000000, 0x00003C00, 1), (0x00003C00, 0x3C000000, 0)],
    "set.eq.u32.f16x2 d32, a32, b32": [(0x7E008000, 0x7E000000, 0x0000FFFF)],
    "testp.finite.f64 p, a64": [(f64(-math.inf), 0), (f64(math.nan), 0), (f64(-1e308), 1)],
    "div.rn.f32 d32, a32, b32": [(0, 0, NAN32), (f32(-1), 0, f32(-math.inf))],
    "div.approx.f32 d32, a32, b32": [(f32(2.0**127), f32(2.0**127), 0)],
    "div.full.f32 d32, a32, b32": [(f32(2.0**127), f32(2.0**127), f32(1))],
    "sqrt.rn.f32 d32, a32": [(f32(-0.0), f32(-0.0)), (f32(-1), NAN32)],
    "rsqrt.approx.ftz.f32 d32, a32": [(MIN32 + 1, f32(-math.inf)), (f32(4), f32(0.5))],
    "rcp.approx.ftz.f64 d64, a64": [(f64(2) + 12345, f64(0.5)), (f64(3), 0x3FD5555500000000)],
    "ex2.approx.ftz.f32 d32, a32": [(f32(-127), 0), (f32(-math.inf), 0), (f32(3), f32(8))],
    "ex2.approx.f32 d32, a32": [(f32(-149), TINY32)],
    "lg2.approx.f32 d32, a32": [(0, f32(-math.inf)), (f32(-1), NAN32)],
    "cvt.rni.s32.f32 d32, a32": [(f32(2.5), 2), (f32(-3.5), -4), (f32(2.0**31), MAX32), (NAN32, 0)],
    "cvt.rzi.u32.f32 d32, a32": [(f32(-1.5), 0), (f32(math.inf), -1)],
    "cvt.rmi.s8.f32 d32, a32": [(f32(-0.5), -1), (f32(-300), -128)],
    "cvt.rpi.ftz.s32.f32 d32, a32": [(TINY32, 0)],
    "cvt.rzi.s64.f64 d64, a64": [(f64(2.0**63), MAX64), (f64(-1e300), MIN64), (f64(math.nan), MIN64)],
    "cvt.rzi.u64.f64 d64, a64": [(f64(2.0**63), 2**63), (f64(2.0**64), -1)],
    "cvt.rni.f32.f32 d32, a32": [(f32(-0.5), f32(-0.0)), (f32(1.5), f32(2))],
    "cvt.rpi.f64.f64 d64, a64": [(f64(-1.5), f64(-1))],
    "cvt.rn.f32.u64 d32, a64": [(2**63 + 2**39 + 1, f32(2.0**63) + 1), (2**63 + 2**39, f32(2.0**63))],
    "cvt.rm.f64.s64 d64, a64": [(-(2**53) - 1, f64(-(2.0**53) - 2)), (MIN64, f64(-(2.0**63)))],
    "cvt.rn.f16.s32 d16, a32": [(65519, 0x7BFF), (65520, 0x7C00)],
    "cvt.rn.f16.f32 d16, a32": [(f32(2.0**-25), 0), (f32(2.0**-25) + 1, 1), (f32(math.nan), NAN16)],
    "cvt.rn.satfinite.f16.f32 d16, a32": [(f32(-math.inf), 0xFBFF), (f32(1e9), 0x7BFF)],
    "cvt.rn.bf16x2.f32 d32, a32, b32": [(f32(1), f32(-2), 0x3F80C000)],
    "cvt.ftz.f64.f32 d64, a32": [(TINY32, 0)],
    "cvt.sat.f32.f32 d32, a32": [(f32(7), f32(1))],
    "cvt.rna.tf32.f32 d32, a32": [(0x3F801000, 0x3F802000), (0x3F800FFF, 0x3F800000)],
    "cvt.rn.satfinite.e4m3x2.f32 d16, a32, b32": [(f32(1e9), f32(-(2.0**-9)), 0x7E81), (NAN32, f32(1), 0x7F38)],
    "cvt.rn.satfinite.e5m2x2.f16x2 d16, a32": [(0x7C003C80, 0x7B3C)],
    "cvt.rn.f16x2.e4m3x2 d32, a16": [(0x7E7F, 0x5F007FFF)],
    "mov.f32 d32, 0d3FF8000000000000": [(0, f32(1.5))],
}

# The value in memory, the operand, a third if it takes one, and the value left in memory.
ATOMIC_CASES = {
    "min.s32": [(1, -1, -1)],
    "min.u32": [(1, -1, 1)],
    "max.s64": [(-1, MIN64, -1)],
    "inc.u32": [(3, 3, 0), (2, 3, 3)],
    "dec.u32": [(0, 3, 3), (9, 3, 3), (3, 3, 2)],
    "xor.b32": [(6, 3, 5)],
    "exch.b64": [(6, -3, -3)],
    "cas.b16": [(6, 6, 9, 9), (6, 7, 9, 6)],
    "add.f32": [(TINY32, TINY32, 0), (f32(1), f32(2), f32(3))],
    "add.f64": [(1, 1, 2)],
    "add.noftz.f16x2": [(0x3C000001, 0x3C000001, 0x40000002)],
}


def check(body, cases, **options):
    *operands, expected = zip(*cases, strict=True)
    width = int((re.findall(r"\bd(16|32|64)\b", body) or [1])[-1])
    assert [hex(value) for value in evaluate(body, *operands, **options)] == [hex(each % 2**width) for each in expected]


@pytest.mark.parametrize(
    ("instruction", "cases"), (INTEGER_CASES | FLOAT_CASES).items(), ids=lambda each: str(each)[:24]
)
def test_an_instruction_at_its_edges(instruction, cases):
    check(f"{instruction};", cases)


@pytest.mark.parametrize(("operation", "cases"), ATOMIC_CASES.items(), ids=ATOMIC_CASES)
def test_an_atomic_leaves_the_new_value_and_returns_the_old(operation, cases):
    width = 32 if operation.endswith("x2") else operation[-2:]
    atomic = f"atom.global.{operation} d{width}, [at], b{width}{f', c{width}' * ('cas' in operation)};"
    check(f"{atomic} ld.global.b{width} d{width}, [at];", cases)
    check(atomic, [(*case[:-1], case[0]) for case in cases])


LANES = list(range(32))
WARP_CASES = {
    "shfl.sync.bfly.b32 d32, lane, 5, 31, -1": [lane ^ 5 for lane in LANES],
    "shfl.sync.up.b32 d32, lane, 3, 0, -1": [lane if lane < 3 else lane - 3 for lane in LANES],
    "shfl.sync.up.b32 r1|p, lane, 3, 0x1800, -1": [lane % 8 >= 3 for lane in LANES],
    "shfl.sync.down.b32 d32, lane, 3, 0x181F, -1": [lane + 3 * (lane % 8 < 5) for lane in LANES],
    "shfl.sync.idx.b32 d32, lane, 35, 0x101F, -1": [lane // 16 * 16 + 3 for lane in LANES],
    "setp.lt.u32 q, lane, 3; vote.sync.ballot.b32 d32, !q, -1": [2**32 - 8] * 32,
    "setp.lt.u32 q, lane, 3; vote.sync.any.pred p, q, -1": [1] * 32,
    "setp.lt.u32 q, lane, 3; vote.sync.all.pred p, q, -1": [0] * 32,
    "setp.lt.u32 q, lane, 0; vote.sync.uni.pred p, q, -1": [1] * 32,
    "sub.s32 r1, lane, 5; redux.sync.min.s32 d32, r1, -1": [2**32 - 5] * 32,
    "sub.s32 r1, lane, 5; redux.sync.min.u32 d32, r1, -1": [0] * 32,
    "setp.lt.u32 q, lane, 4; selp.b32 r1, 15, -16, q; redux.sync.add.s32 d32, lane, r1": [6] * 4 + [490] * 28,
    "shr.u32 r1, lane, 4; match.any.sync.b32 d32, r1, -1": [0xFFFF] * 16 + [0xFFFF0000] * 16,
    "elect.sync r1|p, -1": [1] + [0] * 31,
    # The two sides of a branch meet at a shuffle, though one of them lies after it.
    "setp.lt.u32 q, lane, 16; mov.b32 r1, 1; @q bra far; back: shfl.sync.bfly.b32 d32, r1, 16, 31, -1; bra end;"
    "far: mov.b32 r1, 2; bra back; end: mov.b32 d32, d32": [1] * 16 + [2] * 16,
    "mov.b32 r1, 0; again: add.u32 r1, r1, 1; setp.le.u32 q, r1, lane; @q bra again; activemask.b32 r2;"
    "add.u32 d32, r1, r2": LANES,
}


@pytest.mark.parametrize(("body", "expected"), WARP_CASES.items(), ids=lambda each: str(each)[:24])
def test_lanes_exchange_values(body, expected):
    assert evaluate(f"{body};") == expected


def fragment(matrix):
    """Lane by lane, the registers that hold an 8 x 8 matrix of 16-bit elements."""
    return matrix.contiguous().view(torch.int32).flatten().tolist()


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_matrices_are_loaded_and_stored_in_the_manuals_layout(trans):
    matrices = torch.arange(128, dtype=torch.int16).view(2, 8, 8)
    first, second = map(fragment, matrices)
    expected = fragment(matrices[1].T if trans else matrices[1])
    places = "mad.lo.u32 r1, lane, 4, shared; mad.lo.u32 r2, lane, 16, shared;"
    load = f"ldmatrix.sync.aligned.m8n8.x2{trans}.shared.b16 {{r3, d32}}, [r2];"
    assert evaluate(f"{places} st.shared.b32 [r1], a32; st.shared.b32 [r1+128], b32; {load}", first, second) == expected
    store = f"stmatrix.sync.aligned.m8n8.x2{trans}.shared.b16 [r2], {{a32, b32}};"
    assert evaluate(f"{places} {store} ld.shared.b32 d32, [r1+128];", first, second) == expected
    assert evaluate("movmatrix.sync.aligned.m8n8.trans.b16 d32, a32;", first) == fragment(matrices[0].T)


def test_calls_tables_and_generic_addresses():
    module = """
    .const .align 4 .f32 halves[2] = {0f3F000000, 1.5};
    .global .align 4 .u32 table[3] = {10, -20, 30};
    .func (.param .b32 result) fetch(.param .b64 pointer) {
        .reg .b64 at; .reg .b32 r0;
        ld.param.b64 at, [pointer]; ld.b32 r0, [at]; st.param.b32 [result], r0; ret;
    }"""
    body = """
    .local .align 4 .b8 depot[8];
    st.local.b32 [depot+4], 7; st.shared.b32 [smem], 8;
    cvta.local.u64 b64, depot; add.u64 b64, b64, 4;
    setp.eq.u32 p, a32, 1; @p cvta.shared.u64 b64, smem;
    setp.eq.u32 p, a32, 2; @p cvta.global.u64 b64, table+4;
    setp.eq.u32 p, a32, 3; @p cvta.const.u64 b64, halves+4;
    setp.ne.u32 p, a32, 4;
    { .param .b64 in; .param .b32 out;
      st.param.b64 [in], b64; st.param.b32 [out], 9; @p call (out), fetch, (in); ld.param.b32 d32, [out]; }"""
    check(body, [(0, 7), (1, 8), (2, -20), (3, f32(1.5)), (4, 9)], module=module)


def test_a_parameter_can_be_read_through_a_register():
    assert evaluate("mov.b64 a64, memory; ld.param.b64 b64, [a64]; setp.eq.b64 p, b64, base;") == [1] * 32


@pytest.mark.parametrize("read", ["mov.b32 d32, r5;", "mad.lo.u32 r1, lane, 4, shared; ld.shared.b32 d32, [r1];"])
def test_what_was_never_written_is_garbage_that_the_seed_fixes(read):
    assert len(set(evaluate(read))) == 32
    assert evaluate(read, seed=1) == evaluate(read, seed=1) != evaluate(read, seed=2)


def test_the_callers_flushing_of_subnormals_neither_reaches_a_kernel_nor_is_lost():
    torch.set_flush_denormal(True)
    try:
        check("add.f64 d64, a64, b64;", [(1, 1, 2)])
        assert torch.tensor([1]).int().view(torch.float32) * 2 == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("mbarrier.arrive.shared.b64 _, [shared];", "mbarrier.arrive.shared.b64"),
        ("prmt.b32.f4e d32, a32, b32, c32;", "prmt.b32.f4e"),
        ("max.f32 d32, a32, b32, c32;", "max.f32"),
        ("ld.shared::cluster.b32 d32, [shared];", "ld.shared::cluster.b32"),
        ("bar.sync 1, 64;", "bar.sync"),
        ("mov.u32 d32, %pm0;", "%pm0"),
        ("call malloc;", "malloc"),
        ("ret; setmaxnreg.inc.sync.aligned.u32 24;", "setmaxnreg.inc.sync.aligned.u32"),
    ],
)
def test_what_is_lacking_is_named_and_never_skipped(body, named):
    with pytest.raises(NotImplementedError, match=f"lacks the instruction .*{re.escape(named)}`"):
        launch(body, torch.zeros(1))


def test_a_value_outlives_the_short_lived_ones_of_a_loop():
    """Registers are shared between values, but not with one that the next iteration reads."""
    body = """mov.b32 r1, 0; mov.b32 d32, 0;
    again: setp.ne.u32 p, r1, 0; @p add.u32 d32, d32, r2;
    add.u32 r2, r1, 10; add.u32 r3, r1, 100; add.u32 r4, r3, r3; add.u32 d32, d32, r4;
    add.u32 r1, r1, 1; setp.lt.u32 q, r1, 3; @q bra again; mov.b32 d32, d32;"""
    assert evaluate(body) == [10 + 11 + 200 + 202 + 204] * 32
