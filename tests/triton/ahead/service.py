"""A program with kernels of its own. Tests copy it, so that each gets kernels that were never compiled."""

import enum
import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def plain(out, x, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scale * tl.load(x + at, at < n), at < n)


def scale(n, x=None):
    x = torch.ones(n) if x is None else x
    plain[(triton.cdiv(n, 128),)](torch.empty_like(x), x, n, 0.5, BLOCK=128, num_warps=2)


def made_up_time(launch, quantiles):
    launch()
    return [1 / LAUNCHED[-1]] * len(quantiles)


LAUNCHED = []
CONFIGS = [
    triton.Config({"BLOCK": block}, pre_hook=lambda arguments: LAUNCHED.append(arguments["BLOCK"]))
    for block in (32, 64, 128, 256, 512, 4096)
]


@triton.heuristics({"HAS_BIAS": lambda arguments: arguments["bias"] is not None})
@triton.autotune(
    CONFIGS,
    key=["n"],
    prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[named["n"] > 10**6 :]},
    do_bench=made_up_time,
)
@triton.heuristics({"IS_WIDE": lambda arguments: arguments["BLOCK"] > 100})
@triton.jit
def tuned(out, x, bias, n, HAS_BIAS: tl.constexpr, IS_WIDE: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 4096)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)


def increment(n):
    tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](torch.empty(n), torch.arange(float(n)), None, n)


class Mode(enum.Enum):
    TWICE = 2


class Pair(NamedTuple):
    source: torch.Tensor
    stride: int


@triton.jit
def negated(x):
    return -x


@triton.jit
def takes_all_kinds(out, pair, tiles, bits, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr):
    at = tl.arange(0, 16)
    total = ACTIVATION(tl.load(pair.source + at * pair.stride)) + tl.sum(tiles.load([0, 0]), 0) + tl.load(bits + at)
    tl.store(out + at, total.to(DTYPE))


def pass_all_kinds():
    tiles = TensorDescriptor.from_tensor(torch.ones(32, 32), [16, 16])
    bits = triton.reinterpret(torch.ones(16, dtype=torch.int16), tl.float16)
    takes_all_kinds[(1,)](torch.empty(17)[1:], Pair(torch.ones(48), 3), tiles, bits, negated, tl.float16, Mode.TWICE)


@triton.jit(do_not_specialize=["seed"])
def many(out, a, b, c, d, e, seed):
    tl.store(out, a + b + c + d + e + seed)


def with_factor(factor):
    @triton.jit
    def times(out):
        tl.store(out, tl.load(out) * factor)

    return times


triple = with_factor(tl.constexpr(3))


def main():
    for length in sys.argv[1:]:
        scale(int(length))
        increment(int(length))


if __name__ == "__main__":
    main()
