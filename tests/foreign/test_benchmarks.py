"""The benchmarks against Triton's own autotuner, with no GPU."""

import pytest
import torch

from tkernels.core.timers import Samples
from tkernels.core.triton_internals import STAND_IN, autotuner_run
from tkernels.perf import against_autotune, host_time
from tkernels.testing import execute

pytestmark = pytest.mark.ecosystem


def test_the_host_row_times_a_stored_config_and_leaves_no_table(tuning_dir):
    row = host_time.served_row(rounds=1)
    assert (row.group, sorted(row.timings), tuning_dir.exists()) == ("host", ["auto", "bare"], False)


def test_the_matmul_contest_times_each_tuners_own_winner(tuning_dir):
    def made_up_ms(launch, quantiles):
        launch()
        return 1 / run.launches[-1].arguments["DEPTH"]

    def timer(calls, rounds):
        return {name: Samples([1e3 * made_up_ms(call, None)]) for name, call in calls.items()}

    configs = [(16, 16, 16, 1, 1), (16, 16, 32, 1, 1)]
    with execute("sm_80") as run, autotuner_run(STAND_IN, None):
        options = {"sizes": [(32, 16, 64)], "configs": configs, "do_bench": made_up_ms}
        outcomes = list(against_autotune.contest(torch.device("cpu"), timer, budget=1, **options))
    assert "reached 0.500 of its speed" in against_autotune.verdict(outcomes)
    assert not tuning_dir.exists()
