"""Wherever Triton's own autotuner is right, tkernels is right or raises.

Each case draws a kernel whose configs are right only at some sizes or flags, and made-up times. It tunes at some keys
and serves at others. Every call stands for a process of its own, as Triton's cache would.
"""

import random
import warnings
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

import tkernels as tk
from tkernels.core.private import triton_internals
from tkernels.testing import execute
from tkernels.triton.comparing import checking, voting

ROWS, SEEDS = 3, 60
# Rare cases, in which several tilings give the same wrong result.
WRONG_ALIKE = (147, 350, 975, 1066, 1121, 1366)


@triton.jit(do_not_specialize=["n", "group", "relu", "fault"])
def row_sums(out, x, scales, n, group, relu, fault, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """By `fault`, it 0: reads one block; 1: drops a partial block; 2: takes one scale for a block; 3: applies the
    activation to each part of a split sum; or 4: is right."""
    row, part, total = tl.program_id(0), tl.program_id(1), 0.0
    end = tl.where(fault == 0, tl.minimum(n, BLOCK), tl.where(fault == 1, n // BLOCK * BLOCK, n))
    is_split = (fault == 3) | (relu == 0)
    end = tl.where(is_split | (part == 0), end, 0)
    for start in range(part * BLOCK, end, tl.where(is_split, SPLIT, 1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        scale = tl.load(scales + tl.where(fault == 2, start, at) // group, mask=at < n, other=0)
        total += tl.sum(tl.load(x + row * n + at, mask=at < n, other=0) * scale, 0)
    tl.atomic_add(out + row, tl.where(relu != 0, tl.maximum(total, 0.0), total))


@dataclass
class Case:
    seed: int

    def __post_init__(self):
        draw = self.draw = random.Random(self.seed)
        self.fault = self.seed % 5
        tilings = [(block, split) for block in (16, 32, 64, 128) for split in (1, 2)]
        self.configs = [
            triton.Config({"BLOCK": block, "SPLIT": split}, num_warps=warps)
            for block, split in draw.sample(tilings, draw.choice([2, 2, 3, 4, 6]))
            for warps in draw.choice([(1,), (1, 2)])
        ]
        self.key = draw.choice([["n"], ["n", "relu"], ["n", "group", "relu"], []])

    def draw_call(self):
        draw = self.draw
        return (
            draw.choice([8, 16, 24, 32, 48, 60, 64, 80, 96, 100, 128, 160]),
            draw.choice([16, 32, 128]),
            draw.randint(0, 1),
        )

    def is_right(self, call, after_zeros=False):
        def made_up_ms(launch, quantiles):
            launch()
            last = gpu_launches[-1].arguments
            return [
                random.Random(f"{self.seed} {call} {last['BLOCK']} {last['SPLIT']} {last['num_warps']}").uniform(1, 2)
            ] * 3

        n, group, relu = call
        generator, gpu_launches = torch.Generator().manual_seed(self.seed), self.gpu.launches
        x, scales = (
            torch.randn(ROWS, n, generator=generator),
            1 + torch.rand(triton.cdiv(n, group), generator=generator),
        )
        kernel = triton.autotune(self.configs, self.key, reset_to_zero=["out"], do_bench=made_up_ms)(row_sums)
        for given in (torch.zeros_like(x), x)[not after_zeros :]:
            out = torch.zeros(ROWS)
            kernel[lambda meta: (ROWS, meta["SPLIT"])](out, given, scales, n, group, relu, self.fault)
        gpu_launches.clear()
        expected = (x * scales[torch.arange(n) // group]).sum(1)
        return torch.allclose(out, expected.relu() if relu else expected, atol=1e-4)

    def broken_promises(self):
        """Each call at which Triton is right, with whether tkernels is not."""
        draw = self.draw
        tuned = [self.draw_call() for _ in range(2)]
        steps = [("tune", call) for call in tuned] + [("error", tuned[0])]
        steps += [(draw.choice(["nearest", "nearest", "error", "tune"]), self.draw_call()) for _ in range(4)]
        with execute(races=False) as self.gpu, triton_internals.autotuner_run(triton_internals.STAND_IN, None):
            for on_miss, call in steps:
                with tk.triton.enabled(on_miss, budget=draw.choice([2, 20])), warnings.catch_warnings(action="ignore"):
                    try:
                        ours = self.is_right(call, after_zeros=draw.random() < 0.25)
                    except RuntimeError as error:
                        assert on_miss == "error", error  # noqa: PT017
                        continue
                if self.is_right(call):
                    yield not ours


@pytest.mark.usefixtures("tuning_dir")
@pytest.mark.parametrize("seed", [*range(SEEDS), *WRONG_ALIKE])
def test_wherever_triton_is_right_so_is_tkernels(seed):
    assert not any(Case(seed).broken_promises())


@pytest.mark.parametrize("planted", ["no check", "a vote by configs"])
def test_the_cases_catch_a_planted_fault(planted, tmp_path, tuning_dir, monkeypatch):
    if planted == "no check":
        monkeypatch.setattr(checking, "witnesses_of", lambda *_: [])
    else:
        monkeypatch.setattr(voting, "_tilings_in", lambda trials, group: len(group))
        for guard in ("_does_less", "_share_a_constant"):
            monkeypatch.setattr(voting, guard, lambda *_: False)

    def is_caught(seed):
        monkeypatch.setenv("TKERNELS_TUNING_DIR", str(tmp_path / str(seed)))
        return any(Case(seed).broken_promises())

    assert any(map(is_caught, range(SEEDS)))
