import subprocess
import sys

import pytest
import torch

import tkernels as tk
from tkernels.bridge.registry import built_in_ops
from tkernels.core.arguments import tensors_in
from tkernels.testing import assert_same
from tkernels.testing.check import checking

pytestmark = pytest.mark.gpu

BUILT_IN = built_in_ops()


def pipeline(table, x, neighbors, count, boundaries):
    src, dst, nodes, num_nodes = tk.reindex_padded(x, neighbors, count)
    rows = tk.index_select(table, 0, nodes)
    joined = tk.cat([rows, tk.gather_cat([table, table], [nodes, nodes])], 1)
    return src, dst, num_nodes, tk.bucketize(joined, boundaries), tk.bucketize_columns(rows[:, :2], [boundaries] * 2)


def pipeline_arguments():
    ids, count = torch.randint(1000, (2200,), device="cuda"), torch.full((200,), 10, device="cuda")
    return torch.rand(1000, 8, device="cuda"), ids[:200], ids[200:], count, torch.rand(9, device="cuda").sort().values


def expected_from(args):
    with tk.backend("torch"):
        return pipeline(*(arg.cpu() for arg in args))


@pytest.mark.parametrize("op", BUILT_IN, ids=lambda op: op.name)
def test_every_op_at_full_size(op):
    assert [outcome.failure for outcome in checking.check(op, configs=1)] == [None] * len(op.examples)


def test_launches_go_to_the_current_stream(kernels):
    args, fresh = pipeline_arguments(), pipeline_arguments()
    side = torch.cuda.Stream()
    with kernels():
        for _ in range(3):
            pipeline(*args)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            # A launch on any other stream would run before these copies.
            torch.cuda._sleep(200_000_000)
            for arg, values in zip(args, fresh, strict=True):
                arg.copy_(values)
            outputs = pipeline(*args)
    side.synchronize()
    assert_same(outputs, expected_from(fresh))


@pytest.mark.parametrize("earlier_calls", [1, 2, 3])
def test_capture_in_a_cuda_graph(earlier_calls, kernels):
    """Captured as a new signature, while its replay is recorded, and as a replay."""
    tk.core.op.reload_tables()
    args, graph = pipeline_arguments(), torch.cuda.CUDAGraph()
    with kernels():
        pipeline(*args)
        tk.core.op.reload_tables()
        for _ in range(earlier_calls - 1):
            pipeline(*args)
        with torch.cuda.graph(graph):
            outputs = pipeline(*args)
    for arg, values in zip(args, pipeline_arguments(), strict=True):
        arg.copy_(values)
    graph.replay()
    assert_same(outputs, expected_from(args))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_only_reindex_waits_for_the_device_and_only_once(backend):
    args = pipeline_arguments()
    with tk.backend(backend):
        pipeline(*args)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = pipeline(*args)
            torch.cuda.set_sync_debug_mode("warn")
            with pytest.warns(UserWarning, match="synchronizing") as syncs:
                tk.reindex(*args[1:4])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(syncs) == 1 or backend == "torch"
    assert_same(tensors_in(outputs), expected_from(args))


def test_reindex_is_deterministic_under_real_contention(kernels):
    hubs = (torch.rand(3_000_000, device="cuda") * 15).exp().long() * 0x10001
    args = hubs[:100_000], hubs[100_000:], torch.full((100_000,), 29, device="cuda")
    expected = tk.reindex(*(arg.cpu() for arg in args))
    with kernels():
        for _ in range(20):
            assert_same(tk.reindex(*args), expected)


@pytest.mark.parametrize(
    "call",
    [
        "tk.index_select(table, 0, index)",
        "tk.gather_cat([table], [index])",
        "tk.reindex_padded(index, index, index)",
    ],
)
def test_bad_input_is_a_device_assert(call):
    script = f"""
import torch, tkernels as tk
table, index = torch.rand(4, 4, device="cuda"), torch.tensor([0, 4], device="cuda")
with tk.backend("triton"):
    {call}
torch.cuda.synchronize()
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert finished.returncode != 0
    assert "device-side assert" in finished.stderr
