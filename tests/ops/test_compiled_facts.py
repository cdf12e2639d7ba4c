"""What the compiler makes of the default configs. Nothing here is timed."""

import numpy as np
import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import built_in_ops
from tkernels.core import keys
from tkernels.perf.workloads.catalogue import WORKLOADS
from tkernels.testing import TARGETS, compile_for, standin
from tkernels.testing.standin import kernel_facts

BUILT_IN = built_in_ops()
CPU = torch.device("cpu")
QUICK_TARGETS = ("sm_90", "gfx942")
# The assembler keeps this kernel to 80 registers, at the price of one spilled word. No GPU has said what that costs.
KNOWN_SPILLS = {("bucketize", "sm_120"): 8}


def workload_facts(name):
    case = next(workload for workload in WORKLOADS if workload.name == name).at_scale(CPU, 1 / 256)
    return compile_for("sm_90", case.function, *case.args)


@pytest.mark.parametrize(
    "target",
    [pytest.param(each, marks=[] if each in QUICK_TARGETS else pytest.mark.ecosystem) for each in TARGETS],
)
@pytest.mark.parametrize("op", BUILT_IN, ids=lambda op: op.name)
def test_default_configs_compile_and_do_not_spill(op, target):
    for key in op.examples if target == "sm_90" else op.examples[:1]:
        facts = compile_for(
            target, op.kernels.run_config, op.default_for(key), op.inputs(keys.shrink(key, 2**20), CPU, 0)
        )
        assert facts
        allowed_bytes = KNOWN_SPILLS.get((op.name, target), 0)
        assert [kernel.name for kernel in facts if kernel.spilled_bytes > allowed_bytes] == []
        assert all(kernel.registers > 0 for kernel in facts)
        assert all(kernel.stores or kernel.atomics for kernel in facts)


@pytest.mark.parametrize(
    ("width", "dtype", "bits"),
    [
        (8, torch.float32, 128),
        (52, torch.float32, 128),
        (100, torch.float32, 128),
        (100, torch.float16, 64),
        (602, torch.float32, 64),
        (1433, torch.float32, 32),
    ],
)
def test_rows_move_with_the_widest_access(width, dtype, bits):
    table, index = torch.empty(100, width, dtype=dtype), torch.zeros(5000, dtype=torch.int32)
    (facts,) = compile_for("sm_90", tk.index_select, table, 0, index)
    assert facts.stores.keys() == {bits}
    assert facts.loads.keys() == {bits, 32}
    assert facts.loads[bits] >= facts.stores[bits]


@pytest.mark.parametrize("name", ["Index pairs", "26 embedding tables", "DLRM interaction", "MLA keys", "RoPE halves"])
def test_workloads_move_128_bits_at_a_time(name):
    (facts,) = workload_facts(name)
    assert facts.stores.keys() == {128}
    assert facts.loads[128] == facts.stores[128]
    assert facts.spilled_bytes == 0


def test_the_hash_insert_has_atomics_and_no_fence():
    facts = {kernel.name: kernel for kernel in workload_facts("Reindex, large batch")}
    assert facts["_insert_kernel"].atomics > 0
    assert sum(kernel.fences for kernel in facts.values()) == 0


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("probe_block", [64, 512])
def test_the_hash_insert_has_one_lane_a_thread_on_rocm(target, probe_block):
    config = {**ops.factorize.default_for({}), "PROBE_BLOCK": probe_block}
    facts = {
        kernel.name: kernel
        for kernel in compile_for(target, ops.factorize.kernels.run_config, config, (torch.arange(9),))
    }
    assert facts["_insert_kernel"].num_warps * TARGETS[target].warp_size == probe_block


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_widest_default_trees_do_not_spill(dtype):
    table, columns = torch.empty(4096, dtype=dtype), torch.empty(2**12, 64, dtype=dtype)
    strided = torch.empty(2**6, 2**7, 2**7, dtype=dtype).permute(2, 0, 1)
    facts = compile_for("sm_90", tk.bucketize_columns, columns, [table] * 64)
    facts += compile_for("sm_90", tk.bucketize, strided, table)
    assert [(kernel.shared_bytes > 0, kernel.spilled_bytes) for kernel in facts] == [(True, 0)] * 2


def test_200_cora_batches_compile_few_kernels(shared_file):
    cora = np.load(shared_file("data/cora.npz"))
    source, target = torch.from_numpy(cora["edge_index"])
    features, degree = torch.from_numpy(cora["x"]), torch.bincount(target)
    generator, batches = torch.Generator().manual_seed(0), []
    for size in range(1, 201):
        x = torch.randperm(len(features), generator=generator)[:size].sort().values
        neighbors = source[torch.isin(target, x)][target[torch.isin(target, x)].argsort(stable=True)]
        batches.append((x, neighbors, degree[x], tk.reindex(x, neighbors, degree[x])[2]))
    with standin() as gpu, tk.backend("triton"):
        for x, neighbors, count, nodes in batches:
            tk.reindex(x, neighbors, count)
            buckets = tk.bucketize(tk.index_select(degree, 0, nodes), torch.tensor([1, 2, 4, 8]))
            tk.cat([tk.index_select(features, 0, nodes), buckets[:, None]], 1)
    variants = {}
    for launch in gpu.launches:
        variants.setdefault(launch.name, set()).add(launch.compiled.hash)
    assert max(map(len, variants.values())) <= 4


def test_reading_the_facts_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr(kernel_facts, "_facts_by_hash", {})
    assert compile_for("sm_90", tk.bucketize, torch.rand(100), torch.arange(4.0))
    assert capfd.readouterr() == ("", "")
