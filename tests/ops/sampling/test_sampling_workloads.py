"""The benchmark's sampling workloads on the compiled kernels. Nothing here is timed."""

import pytest
import torch

from tkernels.perf.measuring.bounds import bound_of
from tkernels.perf.workloads.sampling_workloads import SAMPLING_WORKLOADS
from tkernels.perf.workloads.typed_sampling import TYPED_WORKLOAD
from tkernels.testing import assert_same, execute


@pytest.mark.ecosystem
@pytest.mark.parametrize("workload", SAMPLING_WORKLOADS, ids=lambda workload: workload.name)
def test_the_kernels_give_the_baselines_sample_with_little_work(workload):
    case = workload.at_scale(torch.device("cpu"), 1 / 64)
    with execute(races=False) as run:
        nodes, _, _, edges = outputs = case.function(*case.args)
    for _ in range(2):  # The baseline must leave its buffer as it found it.
        assert_same(outputs, case.baseline(*case.args))
    assert sum(launch.counts.atomics for launch in run.launches) <= 2 * len(edges)
    assert sum(launch.facts.fences for launch in run.launches) == 0
    ((op, args),) = case.op_calls()
    assert 32 * len(edges) + 8 * len(nodes) < op.bytes_moved(*args) < 32 * len(edges) + 40 * len(nodes)
    assert 1 < bound_of(case).ratio < 3.5


@pytest.mark.ecosystem
def test_the_typed_kernels_give_the_baselines_sample():
    case = TYPED_WORKLOAD.at_scale(torch.device("cpu"), 1 / 64)
    with execute(races=False) as run:
        outputs = case.function(*case.args)
    assert (len(run.launches), len(outputs)) == (22, 12 + 3 * 32)
    assert sum(map(len, outputs[-32:])) > 500
    assert_same(outputs, case.baseline(*case.args))
    assert bound_of(case).ratio > 1
