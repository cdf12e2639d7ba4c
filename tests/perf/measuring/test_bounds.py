"""The kernels' counted work with default configs. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

import tkernels as tk
from tkernels.ops.searches import search_kernel
from tkernels.perf.measuring import bench, runner
from tkernels.perf.measuring.bounds import bound_of
from tkernels.perf.reporting import describe_row
from tkernels.perf.results import Bound
from tkernels.perf.workloads.catalogue import WORKLOADS
from tkernels.testing import assert_same, execute
from tkernels.testing.executor.ptx import native

BY_NAME = {workload.name: workload for workload in WORKLOADS}


def case_of(name, scale=1 / 64):
    return BY_NAME[name].at_scale(torch.device("cpu"), scale)


@pytest.mark.parametrize("name", ["Histogram bins", "Fine bins", "Dense click features"])
def test_long_searches_come_near_memory_time(name):
    assert bound_of(case_of(name)).ratio <= 1.25


@pytest.mark.parametrize("name", ["Few buckets", "NeRF resampling", "GAT scores", "Odd width"])
def test_workloads_that_memory_limits(name):
    assert bound_of(case_of(name)) == Bound(target="sm_90", ratio=1, lenient_ratio=1, limit="memory")


def test_the_scattered_loads_of_a_binary_search_show():
    case = case_of("Fine bins", 1 / 1024)
    assert search_kernel.default_config({"values": case.args[0].numel(), "boundaries": 1024})["METHOD"] == "binary"
    bound = bound_of(case)
    assert bound.limit == "L1"
    assert 2.5 < bound.lenient_ratio < 4.5 < bound.ratio < 6


@pytest.mark.parametrize("name", ["Reindex, small batch", "Reindex, large batch", "Reindex, three edge types"])
def test_reindex_issues_at_most_two_atomics_an_id(name):
    case = case_of(name)
    ids = sum(len(x) + sum(map(len, neighbors)) for _, (x, neighbors, *_) in case.op_calls())
    with execute(races=False) as run:
        outputs = case.function(*case.args)
    assert_same(outputs, case.baseline(*case.args))
    assert 0.5 < sum(launch.counts.atomics for launch in run.launches) / ids <= 2


def test_there_is_no_bound_where_the_code_cannot_be_run(monkeypatch):
    def no_compiler():
        raise RuntimeError("executing a kernel needs a C compiler")

    case = case_of("Few buckets", 1 / 1024)
    assert bound_of(case, "gfx942") is None
    monkeypatch.setattr(native, "library", no_compiler)
    assert bound_of(case) is None


def test_a_quick_bench_shows_the_bound_of_the_real_workload():
    row = bench.measure_workload(BY_NAME["Dense click features"], bench.BenchSettings(quick=True))
    assert row.bound.ratio <= 1.25
    assert f"bound on paper for {row.bound.target}: {row.bound.ratio:.2f} [1.00] of memory time" in describe_row(row)


def test_a_result_that_goes_wrong_on_replay_is_never_timed(device):
    calls = []

    def wrong_from_the_third_call(*args):
        calls.append(args)
        return tk.bucketize(*args) + (len(calls) > 2 + looks_before_checking)

    case = replace(BY_NAME["Few buckets"].at_scale(device, 1 / 1024), function=wrong_from_the_third_call)
    looks_before_checking = 2  # To list its ops, and to explain its route.
    row = runner.measure(case, rounds=2, target=None)
    assert row.timings == {}
    assert "the third result of auto differs" in row.failure
