"""What uses the budget when a library's kernel is tuned, and that a finished key is not tuned again."""

import library
import pytest
import torch
import triton
from library import Clock, over, randn

import tkernels as tk
from tkernels.testing import execute, simulate

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def test_configs_that_do_not_compile_leave_the_budget_to_those_that_do():
    def run():
        clock, out = Clock(), torch.zeros(40)
        kernel = clock.autotune(library.fill_at_most, (128, 256, 64, 32, 16, 8))
        with execute(races=False), tk.triton.enabled("tune", budget=2) as summary:
            kernel[over(40)](out, 40, LARGEST=32)
        assert out.all()
        return len(clock.timed), "keys tuned" in str(summary)

    assert [run(), run()] == [(2, True), (0, False)]


def test_a_key_whose_neighbours_favourite_is_confirmed_stops_early_and_stays_finished():
    def run(n, budget):
        clock = Clock()
        configs = [config for warps in (1, 2, 4, 8) for config in clock.configs(16, 32, 64, 128, num_warps=warps)]
        kernel = triton.autotune(configs, ["n"], do_bench=clock)(library.add_into)
        with simulate(), tk.triton.enabled("tune", budget=budget) as summary:
            kernel[over(n)](torch.ones(n), randn(n), n)
        assert clock.launched[-1] == 128
        return [tuned.timed for each in summary.kernels.values() for tuned in each.tuned]

    assert [run(n, budget=10) for n in (32, 64, 128, 128)] == [[10], [10], [6], []]
    assert run(128, budget=11) == [5]
