"""The benchmarks against Triton's own autotuner, with no GPU."""

from unittest.mock import Mock

import pytest
import torch

from tkernels.core.measuring.timers import Samples
from tkernels.core.private.triton_internals import STAND_IN, autotuner_run
from tkernels.perf import against_autotune, host_time, tuning_cost
from tkernels.perf.collect import stages
from tkernels.perf.collect.job import parse
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.perf.collect.supervisor.timings import compare_tuners
from tkernels.perf.reading import read_results
from tkernels.perf.results import Timing
from tkernels.testing import execute

pytestmark = pytest.mark.ecosystem


def test_the_host_rows_time_serving_and_tuning_and_leave_no_table(tuning_dir):
    rows = [*host_time.served_rows(rounds=1), tuning_cost.one_more_key_row(rounds=1, entries=5, studies=2)]
    assert [(row.group, sorted(row.timings)) for row in rows] == [("host", ["auto", "bare"])] * 4
    assert not tuning_dir.exists()


def test_the_matmul_contest_times_each_tuners_own_winner(tuning_dir):
    def made_up_ms(launch, quantiles):
        launch()
        return 1 / run.launches[-1].arguments["DEPTH"]

    def timer(calls, rounds):
        times_us = {name: [1e3 * made_up_ms(call, None)] for name, call in calls.items()}
        return {name: Samples(times, times) for name, times in times_us.items()}

    configs = [(16, 16, 16, 1, 1), (16, 16, 32, 1, 1)]
    with execute("sm_80") as run, autotuner_run(STAND_IN, None):
        options = {"sizes": [(32, 16, 64)], "configs": configs, "do_bench": made_up_ms}
        rows = list(against_autotune.contest(torch.device("cpu"), timer, budget=1, **options))
    assert "reached 0.500 of its speed" in against_autotune.verdict(rows)
    assert [row.standalone.clock for row in rows] == ["wall", "device"]
    assert not tuning_dir.exists()


def test_the_stage_keeps_what_it_had_when_time_ran_out_and_is_not_run_again_once_finished(
    tmp_path, monkeypatch, capsys
):
    def timings(ours, theirs):
        return {"auto": Timing.on_host([ours]), "triton.autotune": Timing.on_host([theirs])}

    def contest(device, timer, budget):
        for size in against_autotune.SIZES[: reached.pop(0)]:
            yield from against_autotune.rows_of_size(size, "", timings(1e6, 4e6), timings(10, 9))

    def run(commands, is_overdue):
        status = 0 if reached[0] == 10 else None
        stages.main(*commands[0][3:])
        return [status]

    reached, argv = [3, 10], ["--out", str(tmp_path)]
    collection = Collection(parse(argv), argv)
    monkeypatch.setattr(collection, "run", run)
    for name in ("torch", "real_gpu"):
        monkeypatch.setattr(against_autotune, name, Mock())
    monkeypatch.setattr(against_autotune, "contest", contest)
    for _ in range(3):
        compare_tuners(collection, 0)
    said = [line.partition("autotune: ")[2] for line in capsys.readouterr().out.splitlines() if "Against" in line]
    assert (said[0][:10], said[0].endswith("out of time."), said[1]) == ("On 3 sizes", True, said[2])
    assert "On 10 sizes of a matmul, tuning took 10.0 s against 40.0 s" in said[2]
    assert len(read_results(tmp_path / "matmul.json").rows) == 20
