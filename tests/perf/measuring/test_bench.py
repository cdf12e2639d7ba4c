import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tkernels as tk
from tkernels.bridge.registry import built_in_ops
from tkernels.core.measuring.timers import time_on_cpu
from tkernels.perf import host_time
from tkernels.perf.measuring import bench, runner
from tkernels.perf.measuring.checking import check_case
from tkernels.perf.measuring.contenders import our_variant
from tkernels.perf.reading import read_results
from tkernels.perf.reporting import describe_row
from tkernels.perf.results import AUTO
from tkernels.perf.workloads import sweeps
from tkernels.perf.workloads.cases import Case
from tkernels.perf.workloads.catalogue import WORKLOADS
from tkernels.testing import assert_same

CPU = torch.device("cpu")
EXAMPLE = Path(__file__).parents[3] / "examples" / "custom_kernel.py"


def tkernels(*args):
    return subprocess.run([sys.executable, "-m", "tkernels", *map(str, args)], capture_output=True, text=True)


@pytest.mark.parametrize("workload", [*WORKLOADS, *sweeps.sweeps(2**16)], ids=lambda workload: workload.name)
def test_each_baseline_computes_what_we_do(workload):
    case = workload.at_scale(CPU, 1 / 1024)
    if workload.op == "sparse_update":  # It writes in place.
        check_case(case, {AUTO: our_variant(case, AUTO)}, gpu=None)
    else:
        assert_same(case.function(*case.args), case.baseline(*case.args))
    assert {op.name for op, _ in case.op_calls()} == {workload.op}


def test_every_op_has_a_sweep_and_names_are_unique():
    every = [*WORKLOADS, *sweeps.sweeps(2**30)]
    assert len({workload.name for workload in every}) == len(every)
    assert {each.op for each in every if each.group == "sweep"} == {op.name for op in built_in_ops()}


def test_a_workload_shrinks_to_fit_and_says_so():
    case = WORKLOADS[0].within(CPU, 2**24)
    assert case.scale < 1
    assert 2**20 < case.args[0].nbytes <= 2**24
    row = runner.measure(case, rounds=2, target=None)
    assert "shrunk to 1/" in describe_row(row) or torch.cuda.is_available()


def test_a_wrong_result_is_never_timed(device):
    args = ([torch.rand(4, device=device)] * 2,)
    case = Case(name="n", op="cat", shapes="", function=tk.cat, baseline=lambda pair: torch.cat(pair) + 1, args=args)
    row = runner.measure(case, rounds=2)
    assert row.timings == {}
    assert "the result of auto differs in 8 of 8 elements" in row.failure


def test_rivals_take_turns_and_each_follows_itself():
    order = []
    samples = time_on_cpu({name: lambda name=name: order.append(name) for name in "ab"}, rounds=3)
    assert "".join(order) == "aabb" * 3
    assert [len(taken.device_us) for taken in samples.values()] == [3, 3]


def test_host_rows_time_ours_and_a_bare_launch():
    rows = list(host_time.host_rows("bucketize", rounds=1))
    assert [(row.group, sorted(row.timings)) for row in rows] == [("host", ["auto", "bare"])] * 2


def test_bench_writes_rows_with_compiled_facts_for_builtin_and_own_ops(tmp_path):
    out = tmp_path / "new" / "results.json"
    finished = tkernels("bench", "--quick", "--op", "gather_nd", "--out", out)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    results = read_results(out)
    assert [row.group for row in results.rows] == ["workload", "sweep", "sweep", "sweep"]
    assert results.rows[0].facts[0].stores.keys() == {128}
    assert results.copy_gb_per_s > 0
    assert results.is_gpu or "No GPU" in finished.stdout

    assert tkernels("bench", "--quick", "--module", EXAMPLE, "--out", out).returncode == 0
    assert all(row.speedup and row.op not in dir(tk) for row in read_results(out).rows)


def test_an_unknown_op_gets_one_line():
    finished = tkernels("bench", "--op", "scatter")
    assert finished.returncode == 2
    assert finished.stderr.startswith("tkernels: there is no op named 'scatter'; the ops are bucketize,")
    assert finished.stderr.count("\n") == 1


def test_rows_can_be_chosen_by_name():
    (row,) = bench.rows(built_in_ops(), bench.BenchSettings(quick=True, only="of 200 ids"))
    assert (row.name, row.failure) == ("factorize of 200 ids", None)
    assert "x torch.unique]" in describe_row(row) or torch.cuda.is_available()
