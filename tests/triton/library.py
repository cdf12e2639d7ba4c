"""Kernels as another library writes them, and a `do_bench` that makes times up."""

import torch
import triton
import triton.language as tl


class Clock:
    """A `do_bench`. `ms` maps a config's BLOCK to its time, and `timed` holds the blocks that it was asked for."""

    def __init__(self, ms=None):
        self.ms, self.timed, self.launched = ms or (lambda block: 1 / block), set(), []

    def configs(self, *blocks, **options):
        return [triton.Config({"BLOCK": block}, pre_hook=self._note, **options) for block in blocks]

    def _note(self, arguments):
        self.launched.append(arguments["BLOCK"])

    def __call__(self, launch, quantiles):
        start = len(self.launched)
        launch()
        middle = len(self.launched)
        launch()
        if len(self.launched) > middle:  # Else it was a comparison, which runs once and needs no time.
            (block,) = set(self.launched[start:])
            self.timed.add(block)
            return [self.ms(block)] * len(quantiles)

    def autotune(self, kernel, blocks=(16, 32, 64), key=("n",), **options):
        return triton.autotune(self.configs(*blocks), list(key), do_bench=self, **options)(kernel)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def add_into(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, mask=at < n) + tl.load(x + at, mask=at < n), mask=at < n)


@triton.jit
def total(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, mask=at < n, other=0), 0))


@triton.jit
def partial_totals(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < n, other=0), 0))


@triton.jit
def double_one_block(out, x, n, BLOCK: tl.constexpr):
    """Wrong where BLOCK < n."""
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


@triton.jit
def append(queue, length, n, BLOCK: tl.constexpr):
    """In no fixed order. A second launch would run past the end of the queue."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = tl.atomic_add(length + 0 * at, 1, mask=at < n)
    tl.store(queue + place, at, mask=at < n)


@triton.jit
def fill_at_most(out, n, LARGEST: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= LARGEST, "too large")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, mask=at < n)


@triton.jit
def sums_of_whole_blocks(out, x, width, BLOCK: tl.constexpr):
    """Wrong where BLOCK does not divide the width."""
    row, total, start = tl.program_id(0), tl.zeros([BLOCK], tl.float32), 0
    while start + BLOCK <= width:
        total += tl.load(x + row * width + start + tl.arange(0, BLOCK))
        start += BLOCK
    tl.store(out + row, tl.sum(total, 0))


@triton.jit
def scale_by_group(out, scales, n, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Wrong where BLOCK > GROUP."""
    start = tl.program_id(0) * BLOCK
    tl.store(out + start + tl.arange(0, BLOCK), tl.load(scales + start // GROUP))


@triton.jit
def maximum_at_address(addresses, x, n, BLOCK: tl.constexpr):
    out = tl.load(addresses).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(out + at, mask=at < n), tl.load(x + at, mask=at < n)), mask=at < n)
