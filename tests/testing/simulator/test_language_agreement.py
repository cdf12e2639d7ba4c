"""Every function and method of `triton.language` means the same in the simulator as in the code that Triton compiles.

One kernel for each dtype holds all of its expressions, since compiling is what costs time.
"""

import inspect
import re
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import assert_same, execute, simulate

DTYPES = {
    "int1": torch.bool,
    **{f"{sign}int{bits}": getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
NAMES = tuple(DTYPES)
PLACES = {name: place for place, name in enumerate(NAMES)}
INTS, FLOATS, FP8 = set(NAMES[1:9]), set(NAMES[11:]), set(NAMES[9:11])
NUMBERS, WORDS, WIDE = INTS | FLOATS, {"int32", "int64", "uint32", "uint64"}, {"fp32", "fp64"}

# The names are blocks of 4 x 8. `x` and `y` hold any finite values, `w` NaN and infinities too, `s` few and small ones
# whose sums are exact, `k` 1 to 7 and `i` int32 indices. `c` is a mask, and `p` points at a copy of `x`. `n` is 5.
EXACT = [
    (
        set(NAMES),
        """tl.where(c, x, y); tl.trans(x); x.T; tl.permute(x, 1, 0); tl.reshape(x, 2, 2, 8); tl.ravel(x)
        tl.expand_dims(x, 1); tl.broadcast_to(x[:, :, None], 4, 8, 2)
        tl.broadcast(x[None], tl.full((2, 1, 1), 1, i.dtype))[0]; tl.join(x, y)
        tl.split(tl.reshape(x, 16, 2))[1]; tl.interleave(x, y); tl.gather(x, i, 1); tl.zeros_like(x)
        tl.zeros((2, 4), x.dtype); tl.full((4,), 1, x.dtype); tl.load(p, c, 1.0); tl.load(p + 0 * i, c, y)
        stored(p, y, c); tl.cast(x, tl.float32); x.to(tl.float16); x.to(tl.bfloat16)
        k.to(tl.float32).to(x.dtype); tl.squeeze(x[None], 0); tl.unsqueeze(x, 2); tl.cat(x, y, dim=1)
        tl.to_tensor(x); through_block_pointer(x_ptr)""",
    ),
    (
        NUMBERS | {"int1"},
        """x + y; x - y; x * y; x < y; x >= y; x == k; x != k; s + 1; 2 * s; s + n; s * 0.5; s * f; s + c; s < i
        x.to(tl.int1); s.to(tl.int32); k.to(tl.uint8); x.to(tl.float64); i.to(x.dtype); c.to(x.dtype)
        tl.where(c, 1, s); tl.sum(s); tl.sum(s, 0); tl.sum(s, -1, keep_dims=True); tl.sum(s, None, True)
        tl.sum(s, 1, dtype=tl.float32); tl.max(x); tl.max(x, 1); tl.min(x, 0, keep_dims=True); tl.cumsum(s, 1)
        tl.cumsum(s, 0, reverse=True); tl.reduce(s, 1, added); tl.associative_scan(s, 1, added)
        tl.associative_scan(x, 1, earlier, reverse=True); tl.add(x, y); tl.sub(x, y); tl.mul(x, y)
        tl.where(x, 1, 2)""",
    ),
    (
        NUMBERS,
        """-x; tl.abs(x); x % k; tl.maximum(x, y); tl.minimum(x, 3); tl.argmax(s, 1)
        tl.argmin(x, 0, keep_dims=True); tl.max(x, 1, return_indices=True)[0]
        tl.min(s, -1, return_indices=True)[1]; tl.cumprod(s, 0); tl.flip(x, 1); tl.reduce(x, 1, larger_by_branch)
        tl.associative_scan(x, 0, larger_by_branch); tl.reduce(x, None, larger_by_branch)
        tl.associative_scan((s, c), 1, restarted)[0]; tl.reduce((s, i), 0, both_added, keep_dims=True)[1]
        tl.map_elementwise(larger_by_branch, x, y)
        tl.map_elementwise(both_added, tl.join(s, k), tl.join(k, k), pack=2)[0]
        tl.max(x, None, keep_dims=True).item(); tl.join(tl.max(x), tl.min(x))
        tl.split(tl.max(tl.join(x, y).reshape(32, 2), 0))[0]; max(tl.max(x), tl.min(y)); min(tl.max(s), 1, n)
        unpacked(s); annotated(s); augmented(s, 2); nested(s); s * (2.0 if n > 1 else 3.0); s * returned(n)
        s * constant(); counted(s, n); s * Pair(2.0, 3).second; s if NOTHING is None else x
        s if tl.max(s) else k""",
    ),
    ({"int8", "uint32", "bf16", "fp64"}, "tl.sort(x); tl.topk(s, 2); tl.bitonic_merge(tl.sort(x), descending=True)"),
    (
        INTS | {"int1"},
        """x & y; x | y; x ^ y; ~x; tl.xor_sum(x, 1); tl.reduce_or(x, 0); x.to(tl.int64); x.to(tl.uint32)
        x.to(tl.int8); x.to(tl.uint64); x & i; x + i.to(tl.uint32); x > i.to(tl.int64)""",
    ),
    (INTS, "x // k; x // 3; x % 5; 100 // k; x << k; x >> k; x >> 1; 1 << k; tl.cdiv(s, k); x.to(tl.int16) >> i"),
    (
        {"int32"},
        "tl.histogram(tl.ravel(i), 8); tl.histogram(tl.ravel(i), 8, tl.ravel(c)); tl.swizzle2d(i % 4, i, 4, 8, 3)[0]",
    ),
    ({"int32"}, "tl.program_id(0) + tl.num_programs(1); hinted(i); tl.philox(n, x, y, x, y)[2]; tl.view(x * 0, 8, 4)"),
    (WORDS, "tl.umulhi(x, y); tl.randint(n, x); tl.randint4x(7, x)[3]; tl.rand(n, x); tl.rand4x(n, x)[1]"),
    (WORDS, "tl.uint_to_uniform_float(x); tl.atomic_and(p, y); tl.atomic_or(p, y, c) * c; tl.atomic_xor(p, y)"),
    (WORDS | FLOATS, "tl.atomic_add(p, y); tl.where(c, tl.atomic_add(p, 1, c), y)"),
    (
        WORDS | WIDE,
        "tl.atomic_max(p, y); tl.atomic_min(p, y); tl.atomic_xchg(p, y); tl.atomic_cas(p, tl.where(c, x, y), k)",
    ),
    (WORDS | WIDE, "tl.atomic_load(p); stored_atomically(p, y)"),
    (
        FLOATS,
        """w + y; w * 0; w == w; w != w; w < x; w.to(tl.int1); tl.abs(w); tl.maximum(w, y); tl.minimum(w, y)
        tl.maximum(w, y, tl.PropagateNan.ALL); tl.minimum(y, w, tl.PropagateNan.ALL); tl.clamp(w, -1.0, 2.0)
        tl.clamp(w, -9.0, k, tl.PropagateNan.ALL); tl.max(w, 1); tl.min(w, 0); tl.max(w * float("nan"), 1)
        tl.sum(w * 0, 1); tl.argmax(w * float("nan"), 1) < 8; tl.fma(s, k, s); x.to(tl.int32); x.to(tl.int64)
        tl.abs(w).to(tl.float32).to(tl.int32); w.to(tl.float16); w.to(tl.bfloat16); w.to(tl.float64)
        x + y.to(tl.float16); x * y.to(tl.bfloat16); x * 0.1; x + 1e-3; tl.where(c, x, float("-inf"))
        tl.full((2,), 0.1, x.dtype); tl.expect_zero(x, c & ~c)""",
    ),
    # Triton cannot compile these for float64.
    (FLOATS - {"fp64"}, "tl.clamp(x, -k, k); tl.clamp(w, -k, k, tl.PropagateNan.ALL)"),
    (FLOATS - {"fp64"}, "(x * 64).to(tl.float8e4nv); x.to(tl.float8e5); w.to(tl.float8e4nv)"),
    (
        {"fp32"},
        """x.to(tl.float16, "rtz"); x.to(tl.bfloat16, "rtz"); x.to(tl.int32, bitcast=True); tl.div_rn(x, y)
        tl.sqrt_rn(k)""",
    ),
    (FP8 | FLOATS - {"fp64"} | {"int8"}, "product(s_ptr)"),
    (FP8, "tl.abs(x); x.to(tl.uint8, bitcast=True); w.to(tl.float32); x.to(tl.float32) * y"),
    (WIDE, "tl.floor(w); tl.ceil(w); tl.fma(x, y, x)"),
]
# A GPU approximates these, within a few units of the last place of a float32.
APPROXIMATE = [
    (NUMBERS - {"uint8", "uint16", "uint32", "uint64"}, "x / k; s / 3"),
    (WORDS, "tl.randn(n, x); tl.randn4x(n, x)[2]"),
    (
        WIDE,
        """tl.exp(x); tl.exp2(x); tl.log(k); tl.log2(k); tl.cos(x); tl.sin(x); tl.sqrt(k); tl.rsqrt(k); tl.erf(x)
        tl.exp(w); tl.sigmoid(w); tl.softmax(x); tl.fdiv(x, k); tl.log(w); tl.pair_uniform_to_normal(k / 8, x)[0]""",
    ),
]
# They give no value, only the simulator runs them, or tests of their own cover them.
ELSEWHERE = """assume device_assert device_print static_assert static_print dot_scaled inline_asm_elementwise
    atomic_poll make_tensor_descriptor load_tensor_descriptor store_tensor_descriptor philox_impl"""

Pair = namedtuple("Pair", "first second")
NOTHING = tl.constexpr(None)
SLOT_BYTES = tl.constexpr(1024)


@triton.jit
def added(a, b):
    return a + b


@triton.jit
def earlier(a, b):
    return a


@triton.jit
def both_added(a, b, c=0, d=0):
    return a + c, b + d


@triton.jit
def larger_by_branch(a, b):
    if a < b:
        a = b
    return a


@triton.jit
def restarted(total, any_start, value, is_start):
    return tl.where(is_start, value, total + value), any_start | is_start


@triton.jit
def unpacked(x):
    scale, shift = 4.0, 0.1
    return x * scale + shift


@triton.jit
def annotated(x):
    scale: tl.float32 = 0.1
    CONSTANT: tl.constexpr = 0.1
    return x * CONSTANT * scale


@triton.jit
def augmented(x, scale):
    scale *= 0.1
    return x * scale


@triton.jit
def nested(x):
    numbers = (0.1, 2)
    return x * numbers[0]


@triton.jit
def returned(n):
    if n > 9:
        return 2.0
    return 0.1


@triton.jit
def constant():
    return 0.1


@triton.jit
def counted(x, n):
    total = 0
    for step in range(n, -2, -2):
        total += step // 2
    for step in tl.static_range(1, 4, 2):
        total += step
    for step in tl.range(n):
        total ^= step
    while tl.condition(total < 40):
        total += n
    return x + total


@triton.jit
def hinted(i):
    tl.debug_barrier()
    return tl.max_constancy(tl.max_contiguous(tl.multiple_of(i * 4, [4, 4]), [1, 1]), [1, 1])


@triton.jit
def stored(p, value, mask):
    tl.store(p, value, mask)
    p.store(value, ~mask)
    return mask


@triton.jit
def stored_atomically(p, value):
    tl.atomic_store(p, value)
    return value


@triton.jit
def through_block_pointer(base):
    block = tl.make_block_ptr(base, (3, 7), (8, 1), (0, 0), (4, 8), (1, 0))
    return tl.load(tl.advance(block, (1, 2)), boundary_check=(0, 1), padding_option="zero")


@triton.jit
def product(base):
    short, long = tl.arange(0, 16), tl.arange(0, 32)
    left, right = (short[:, None] * 3 + long[None, :]) % 32, (long[:, None] * 5 + short[None, :]) % 32
    return tl.sum(tl.dot(tl.load(base + left), tl.load(base + right)) * short[:, None], 0)


@triton.constexpr_function
def type_code(dtype, shape):
    """The dtype's place in the last two digits, and before them a digit for the logarithm of each size."""
    return int("".join(str(int(size).bit_length()) for size in shape) + f"{PLACES[dtype.name]:02}")


@triton.jit
def keep(out_ptr, SLOT: tl.constexpr, given):
    value = given
    tl.store(out_ptr.to(tl.pointer_type(tl.int32)) + SLOT * (SLOT_BYTES // 4), type_code(value.dtype, value.shape))
    flat = tl.reshape(value[None], value.numel)
    tl.store((out_ptr + SLOT * SLOT_BYTES + 16).to(tl.pointer_type(flat.dtype)) + tl.arange(0, flat.numel), flat)


HEAD = """
@triton.jit
def kernel(out_ptr, copies_ptr, x_ptr, y_ptr, w_ptr, s_ptr, k_ptr, i_ptr, c_ptr, n, f):
    at = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
"""


def this_triton_has(expression):
    """Some functions come and go between the supported releases."""
    helpers = [globals()[name].src for name in re.findall(r"\w+", expression) if hasattr(globals().get(name), "src")]
    needed = set(re.findall(r"tl\.(\w+)\(", " ".join([expression, *helpers])))
    has_dim = "dim" in inspect.signature(tl.cat).parameters
    return all(hasattr(tl, name) for name in needed) and (has_dim or "cat" not in needed)


def expressions_of(groups, name):
    found = [each.strip() for names, text in groups if name in names for each in re.split("[;\n]", text)]
    return [each for each in found if this_triton_has(each)]


def as_method(expression):
    """`x.sum(0)` for `tl.sum(x, 0)`, where there is such a method."""

    def rewritten(call):
        return f"{call[2]}.{call[1]}(" if hasattr(tl.tensor, call[1]) and call[1] != "sort" else call[0]

    return re.sub(r"tl\.(\w+)\(([xywskp])(?:, |(?=\)))", rewritten, expression)


def kernel_of(expressions, path):
    lines = [f"{name} = tl.load({name}_ptr + at)" for name in "xywskic"]
    for slot, expression in enumerate(expressions):
        lines += [f"p = copies_ptr + {32 * slot} + at"] * bool(re.search(r"\bp\b", expression))
        lines += [f"keep(out_ptr, {slot}, {expression})"]
    path.write_text(HEAD + "".join(f"    {line}\n" for line in lines))
    exec(compile(path.read_text(), path, "exec"), scope := dict(globals()))
    return scope["kernel"]


def inputs_of(dtype, seed):
    generator = torch.Generator().manual_seed(seed)

    def between(low, high):
        return torch.randint(low, high, (4, 8), generator=generator)

    if dtype.is_floating_point:
        x, y, w = torch.randn(3, 4, 8, generator=generator, dtype=torch.float64) * 3
        specials = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, torch.nan, 1e-7, 6e4], dtype=torch.float64)
        w.view(-1)[torch.randperm(32, generator=generator)[: len(specials)]] = specials
        s = between(-4, 5) / 2
    elif dtype == torch.bool:
        x, y, w, s = (between(0, 2) for _ in range(4))
    else:
        x, y, w = (between(-(2**63), 2**63 - 1) for _ in range(3))
        s = between(-3 * dtype.is_signed, 4)
    return [each.to(dtype) for each in (x, y, w, s, between(1, 8))] + [between(0, 8).int(), between(0, 2).bool()]


def results_of(kernel, count, inputs, running):
    """For each expression its value, and the memory behind `p`."""
    out, copies = torch.zeros(count, SLOT_BYTES.value, dtype=torch.uint8), torch.stack([inputs[0]] * count)
    with running:
        kernel[(1,)](out, copies, *inputs, 5, 0.1, num_warps=1, enable_fp_fusion=False)
    for slot, copy in zip(out, copies, strict=True):
        logarithms, place = divmod(int(slot.view(torch.int32)[0]), 100)
        shape = torch.Size([2 ** (int(digit) - 1) for digit in str(logarithms or "")])
        yield slot[16:].view(DTYPES[NAMES[place]])[: shape.numel()].view(shape), copy


def disagreements(name, exact, approximate, folder):
    expressions, found = exact + approximate, {}
    functions = kernel_of(expressions, folder / "functions.py")
    methods = kernel_of(list(map(as_method, expressions)), folder / "methods.py")
    for seed, simulated in enumerate((functions, methods)):
        inputs = inputs_of(DTYPES[name], seed)
        expected = results_of(functions, len(expressions), inputs, execute())
        actual = results_of(simulated, len(expressions), inputs, simulate(allow_overflow=True))
        for expression, *pair in zip(expressions, actual, expected, strict=True):
            try:
                assert_same(*pair, 1e-5 if expression in approximate else 0)
            except AssertionError as difference:
                found[expression] = str(difference)
    return found


@pytest.mark.ecosystem
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DTYPES)
def test_the_simulator_gives_what_the_compiled_code_does(name, tmp_path):
    assert disagreements(name, expressions_of(EXACT, name), expressions_of(APPROXIMATE, name), tmp_path) == {}


@pytest.mark.ecosystem
def test_a_planted_difference_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("tkernels.testing.simulator.arithmetic._high_product", lambda left, right: left)
    assert list(disagreements("int32", ["x + y", "tl.umulhi(x, y)"], [], tmp_path)) == ["tl.umulhi(x, y)"]


def test_no_function_is_left_out():
    functions = {
        name for name in tl.__all__ if tl.core.is_builtin(each := getattr(tl, name, 0)) or hasattr(each, "src")
    }
    used = set(re.findall(r"tl\.(\w+)\(", inspect.getsource(inspect.getmodule(keep.fn))))
    assert functions - used - set(ELSEWHERE.split()) == set()
