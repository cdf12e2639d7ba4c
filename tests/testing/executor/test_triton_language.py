"""Kernels made of Triton's language features, executed and compared with torch."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.testing import assert_same, execute

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, torch.inf, -torch.inf, torch.nan, 1e-40, 1e-7, 65520.0, 1e10, -3e30]
both_targets = pytest.mark.parametrize("target", ["sm_80", "sm_90"])


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def awkward_floats(dtype, seed=0):
    values = 4 * random(256, dtype=torch.float64, seed=seed)
    values[seed : seed + len(SPECIAL)] = torch.tensor(SPECIAL, dtype=torch.float64)
    return values.to(dtype)


@triton.jit
def pointwise(out_ptrs, x_ptr, y_ptr, FUNCTION: tl.constexpr):
    at = tl.arange(0, 256)
    results = FUNCTION(tl.load(x_ptr + at), tl.load(y_ptr + at))
    for number in tl.static_range(len(out_ptrs)):
        tl.store(out_ptrs[number] + at, results[number])


def check_pointwise(function, x, y, expected, tolerance=0.0, target="sm_90"):
    with execute(target) as run:
        outputs = tuple(run.output(torch.empty_like(each)) for each in expected)
        pointwise[(1,)](outputs, x, y, function, num_warps=4, enable_fp_fusion=False)
    assert_same(outputs, expected, tolerance)


@triton.jit
def float_arithmetic(x, y):
    larger = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    return x + y, x - y, x * y, tl.abs(x), larger, x < y, x != y, tl.where(x >= y, x, y)


@both_targets
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_is_exact(dtype, target):
    x, y = awkward_floats(dtype), awkward_floats(dtype, 3)
    expected = x + y, x - y, x * y, x.abs(), x.maximum(y), x < y, x != y, torch.where(x >= y, x, y)
    check_pointwise(float_arithmetic, x, y, expected, target=target)


@triton.jit
def integer_arithmetic(x, y):
    return x + y, x * y, x // y, x % y, x >> (y & 7), x << (y & 7), ~x ^ y, tl.minimum(x, y), x < y, x.to(tl.float32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_arithmetic_wraps_and_truncates(dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    x, y = torch.randint(limits.min, limits.max, (2, 256), dtype=dtype, generator=generator)
    y = y >> (torch.arange(256) % limits.bits).to(dtype)
    y[(y == 0) | (y == -1)] = 3
    divided = x.div(y, rounding_mode="trunc"), x.fmod(y)
    expected = x + y, x * y, *divided, x >> (y & 7), x << (y & 7), ~x ^ y, x.minimum(y), x < y, x.float()
    check_pointwise(integer_arithmetic, x, y, expected)


@triton.jit
def casts(x, y):
    narrow = y.to(tl.float8e4nv), y.to(tl.float8e5), y.to(tl.float8e4nv).to(tl.float32)
    wide = x.to(tl.float16), x.to(tl.bfloat16), x.to(tl.float64), y.to(tl.int64), y.to(tl.int8)
    return wide + narrow


def test_casts():
    x, y = awkward_floats(torch.float32), 10 * random(256)
    narrow = y.to(torch.float8_e4m3fn), y.to(torch.float8_e5m2), y.to(torch.float8_e4m3fn).float()
    check_pointwise(casts, x, y, (x.half(), x.bfloat16(), x.double(), y.long(), y.to(torch.int8), *narrow))


@triton.jit
def library_functions(x, y):
    trigonometric = libdevice.sin(x), libdevice.tan(x), libdevice.atan2(x, y), libdevice.tanh(x)
    powers = libdevice.exp(x), libdevice.log1p(x), libdevice.pow(x, y), libdevice.rsqrt(x)
    return trigonometric + powers + (libdevice.erf(x), libdevice.lgamma(x), libdevice.fmod(x, y), libdevice.rint(x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_libdevice(dtype, tolerance):
    """Huge angles take the slow path, with its calls, tables, local memory and carries."""
    x, y = awkward_floats(dtype), awkward_floats(dtype, 3)
    x[x.abs() < 1e-38] = 0  # Triton builds libdevice to flush subnormals.
    y[y.abs() < 1e-38] = 0
    a, b = x.double(), y.double()
    exact = a.sin(), a.tan(), a.atan2(b), a.tanh(), a.exp(), a.log1p(), a**b, a.rsqrt()
    exact += a.erf(), a.lgamma(), a.fmod(b), a.round()
    check_pointwise(library_functions, x, y, tuple(each.to(dtype) for each in exact), tolerance)


@triton.jit
def fast_functions(x, y):
    return tl.exp(x), tl.log2(y), tl.sqrt(y), tl.sigmoid(x), x / y, tl.div_rn(x, y), tl.fma(x, y, x), tl.floor(x)


def test_tritons_own_math():
    x, y = random(256), random(256, seed=1).abs()
    expected = x.exp(), y.log2(), y.sqrt(), x.sigmoid(), x / y, x / y, x * y + x, x.floor()
    check_pointwise(fast_functions, x, y, expected, 1e-6)


@triton.jit
def across_threads(x, y):
    counts = tl.histogram(y, 256)
    return tl.cumsum(x, 0), tl.cumsum(x, 0, reverse=True), tl.sort(x), tl.flip(x, 0), tl.gather(x, y, 0), counts


@both_targets
def test_scans_sorts_gathers_and_histograms(target):
    x, y = (100 * random(256)).int(), (50 * random(256, seed=1)).abs().int()
    scans = x.cumsum(0).int(), x.flip(0).cumsum(0).flip(0).int()
    expected = *scans, x.sort().values, x.flip(0), x[y], y.bincount(minlength=256).int()
    check_pointwise(across_threads, x, y, expected, target=target)


@triton.jit
def tile_kernel(transposed_ptr, sums_ptr, places_ptr, x_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tile = tl.load(x_ptr + row[:, None] * COLUMNS + column[None, :])
    tl.store(transposed_ptr + column[:, None] * ROWS + row[None, :], tl.trans(tile))
    tl.store(sums_ptr + column, tl.sum(tile.to(tl.float64), 0))
    tl.store(places_ptr + row, tl.argmax(tile, 1))


@both_targets
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_transposes_and_reductions(dtype, target):
    x = (10 * random(64, 32)).round().to(dtype)
    expected = x.T.contiguous(), x.double().sum(0), x.argmax(1)
    with execute(target) as run:
        outputs = [run.output(torch.empty_like(each)) for each in expected]
        tile_kernel[(1,)](*outputs, x, 64, 32)
    assert_same(outputs, expected)
    assert run.launches[0].counts.wavefronts


@triton.jit
def softmax_kernel(out_ptr, x_ptr, rows, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x = tl.load(x_ptr + row * columns + column, column < columns, -float("inf"), eviction_policy="evict_first")
        powers = tl.exp(x - tl.max(x, 0))
        tl.store(out_ptr + row * columns + column, powers / tl.sum(powers, 0), column < columns, cache_modifier=".cs")


def test_a_persistent_softmax():
    x = random(37, 781)
    with execute() as run:
        out = run.output(torch.empty_like(x))
        softmax_kernel[(5,)](out, x, *x.shape, 1024, num_warps=8)
    assert_same(out, x.softmax(1), 1e-6)


@triton.jit
def dot_kernel(out_ptr, a_ptr, b_ptr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision="ieee"))


def test_a_dot_without_tensor_cores():
    a, b, out = random(16, 16), random(16, 16, seed=1), torch.empty(16, 16)
    with execute():
        dot_kernel[(1,)](out, a, b)
    assert_same(out, a @ b, 1e-5)


@triton.jit
def scatter_kernel(sums_ptr, largest_ptr, x_ptr, bins_ptr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, bins = tl.load(x_ptr + at), tl.load(bins_ptr + at)
    tl.atomic_add(sums_ptr + bins, x)
    tl.atomic_add(sums_ptr + 8 + tl.arange(0, 256), x, sem="relaxed")  # Vectorised where the target can.
    tl.atomic_max(largest_ptr + bins, x.to(tl.float32))


@both_targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_atomics(dtype, target):
    x, bins = (2 * random(1024)).round().to(dtype), torch.arange(1024) % 7
    sums, largest = torch.zeros(264, dtype=dtype), torch.full((7,), -torch.inf)
    with execute(target):
        scatter_kernel[(4,)](sums, largest, x, bins, num_warps=2)
    assert_same(sums[:7], torch.zeros(7, dtype=torch.float64).index_add(0, bins, x.double()).to(dtype))
    assert_same(sums[8:], x.view(4, 256).sum(0))
    assert_same(largest, torch.full((7,), -torch.inf).scatter_reduce(0, bins, x.float(), "amax"))


@triton.jit
def philox_kernel(out_ptr, seed):
    tl.store(out_ptr, tl.randint(seed, tl.program_id(0)))


def test_philox_gives_its_published_first_word():
    out = torch.empty(1, dtype=torch.int32)
    with execute():
        philox_kernel[(1,)](out, 0)
    assert out.item() == 0x6627E8D5


@triton.jit(noinline=True)
def collatz_steps(value):
    steps = 0
    while value != 1:
        value = tl.where(value % 2 == 0, value // 2, 3 * value + 1)
        steps += 1
    return steps


@triton.jit
def collatz_kernel(out_ptr):
    start = tl.program_id(0)
    if start == 0:
        return
    tl.store(out_ptr + start, collatz_steps(start))


def test_loops_early_returns_and_calls():
    out = torch.full((10,), -1)
    with execute():
        collatz_kernel[(10,)](out)
    assert out.tolist() == [-1, 0, 1, 7, 2, 5, 8, 16, 3, 19]


Affine = collections.namedtuple("Affine", ["scale", "shifts"])


@triton.jit
def arguments_kernel(out_ptr, absent_ptr, negate, affine, wide, precise: tl.float64):
    place = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    value = (place * affine.scale + affine.shifts[0] + tl.load(affine.shifts[1]) + affine.shifts[2]).to(tl.float64)
    if absent_ptr is not None:
        value = tl.load(absent_ptr)
    tl.store(out_ptr + place, tl.where(negate, -value, value) + wide + precise)


@pytest.mark.parametrize("negate", [False, True])
def test_a_3d_grid_and_every_kind_of_argument(negate):
    with execute() as run:
        out = run.output(torch.empty(24, dtype=torch.float64))
        arguments_kernel[(2, 3, 4)](out, None, negate, Affine(0.5, (1, torch.tensor([10.0]), -7)), -(2**33), 0.1)
    assert_same(out, (torch.arange(24.0).double() * 0.5 + 4) * (-1 if negate else 1) - 2**33 + 0.1)


@triton.jit
def print_kernel(x_ptr):
    tl.device_print("x", tl.load(x_ptr + tl.arange(0, 32)))


def test_device_print(capsys):
    with execute():
        print_kernel[(1,)](torch.arange(32) - 0.5, num_warps=1)
        print_kernel[(1,)](torch.arange(32) - 2**40, num_warps=1)
    printed = capsys.readouterr().out.splitlines()
    assert printed[3] == "pid (0, 0, 0) idx ( 3) x: 2.500000"
    assert printed[32] == f"pid (0, 0, 0) idx ( 0) x: {-(2**40)}"
