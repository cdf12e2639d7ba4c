import pytest
import torch
from helpers.declared import declare, example

from tkernels.perf.measuring import bench, runner
from tkernels.perf.reporting import describe_row
from tkernels.perf.workloads import sweeps

pytestmark = pytest.mark.usefixtures("own_ops")


def row_of(op):
    (workload,) = sweeps.examples_of(op)
    return runner.measure(workload.within(bench.BenchSettings().device, 2**10), rounds=1, target=None)


def test_an_op_that_writes_in_place_gets_a_row_at_the_size_of_its_example():
    row = row_of(example("in_place_kernel").update_average)
    assert (row.failure, row.scale, row.bytes_moved) == (None, 1, 3 * 4 * 259_000)
    assert row.speedup


def test_flops_are_reported():
    row = row_of(example("matmul_kernel").matmul)
    assert row.flops == 2 * 200 * 168 * 136
    assert "GFLOP/s" in describe_row(row)


@pytest.mark.parametrize(("largest", "failure"), [(1, None), (0, "verify= raised")])
def test_verify_judges_an_op_that_no_reference_can_equal(largest, failure):
    def verify(result, x):
        assert result.max() <= largest

    examples = [lambda device: (torch.ones(9, device=device),)]
    row = row_of(declare(lambda config, out, x: out.uniform_(), torch.rand_like, examples=examples, verify=verify))
    assert row.failure is None if failure is None else failure in row.failure
