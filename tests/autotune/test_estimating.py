from dataclasses import replace

import pytest
import torch
from counted_ops import roundabout_copy, small_matmul
from helpers.sample_ops import twice

import tkernels as tk
from tkernels import ops
from tkernels.autotune.estimating import counting
from tkernels.autotune.estimating.counting import Work, work_of
from tkernels.autotune.estimating.on_paper import CHIPS, Estimate, estimated_cycles, least_cycles
from tkernels.autotune.estimating.ranking import Estimator
from tkernels.autotune.measuring import compilers
from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.registry import registry
from tkernels.core.tables import table_files
from tkernels.testing import KernelFacts, execute, standin
from tkernels.testing.blanks import outline

CPU, H100 = torch.device("cpu"), CHIPS["sm_90"]
FACTS = KernelFacts("kernel", "sm_90", 4, 32, 0, 0, 100, {}, {}, 0, 0)
NO_TRAFFIC = dict.fromkeys(
    ["sectors", "lines", "line_cycles", "wavefronts", "shuffles", "barriers", "atomics", "atomic_sectors"], 0
)


@pytest.fixture(autouse=True)
def declared(monkeypatch):
    for op in (twice, roundabout_copy, small_matmul):
        monkeypatch.setitem(registry, op.name, op)
    monkeypatch.setattr(compilers, "usable_cores", lambda: 1)


def test_tuning_with_no_gpu(tuning_dir, caplog):
    def next_block():
        with standin("sm_80") as gpu:
            twice(torch.empty(2**22))
        return gpu.launches[0].arguments["BLOCK"]

    assert next_block() == 32
    jobs = [(twice, {"n": 2**22}), (roundabout_copy, {"n": 2**22}), (small_matmul, {"depth": 1024})]
    doubling, copying, multiplying = tk.autotune.tune(jobs, budget=8, target="sm_80")

    # What fails to compile or spills is dropped, and the winner changes the next launch.
    assert next_block() == 1024
    failures = {trial.config["BLOCK"]: trial.failure for trial in doubling.trials}
    assert "power of 2" in failures[100]
    assert "spills" in failures[8192]

    # Loops, scattered accesses and atomics all cost, and so one method can replace another.
    costs = {trial.config["METHOD"]: trial.cost for trial in copying.trials}
    assert copying.best_config == {"METHOD": "plain"}
    assert min(costs["looping"], costs["scattered"], costs["atomic"]) > 1.5 * costs["plain"]

    # The work of tensor cores is not counted.
    assert (multiplying.best_config, multiplying.failure) == ({"num_stages": 3}, None)
    assert [trial.failure for trial in multiplying.trials] == [None, None]
    assert [message.partition(",")[0] for message in caplog.messages] == ["small_matmul keeps its default config"]

    for entry in table_files.read_table(tuning_dir / "sm_80.table.json"):
        assert (entry.kind, entry.winner, entry.tuned_us, entry.torch_us) == ("estimated", "triton", None, None)


@pytest.mark.ecosystem
def test_the_default_stays_on_a_target_whose_code_cannot_be_run(tuning_dir, caplog):
    (study,) = tk.autotune.tune([(roundabout_copy, {"n": 2**20})], budget=4, target="sm_100")
    assert (study.best_config, study.failure) == ({"METHOD": "looping"}, None)
    assert "not for sm_100" in caplog.text


@pytest.mark.parametrize(
    ("rivals", "chosen"),
    [
        ({"a": Estimate(50, 100)}, "default"),
        ({"a": Estimate(95, 50)}, "default"),
        ({"a": Estimate(50, 95), "b": Estimate(70, 80), "c": Estimate(80, 10)}, "b"),
    ],
)
def test_a_config_must_gain_in_both_models(rivals, chosen, monkeypatch):
    estimates = {**rivals, "default": Estimate(100, 100)}
    monkeypatch.setattr(Estimator, "_estimate", lambda self, config: estimates[config["name"]])
    ranked = [TrialSummary(config={"name": name}, cost=estimate.strict) for name, estimate in estimates.items()]
    estimator = Estimator("sm_90", 0, 1)
    estimator._source, estimator._key = OpSource.of(ops.gather, ()), {}
    assert estimator.decide(ranked, {"name": "default"}).best_config == {"name": chosen}


def test_the_models_follow_their_formulas():
    def cycles(lenient=False, bytes_moved=0, **changes):
        return estimated_cycles([replace(work, **changes)], bytes_moved, H100, lenient=lenient)

    # 132 processors get 8 programs each, in two waves of 4, and each warp issues 10 instructions.
    work = Work(facts=replace(FACTS, num_warps=16), programs=132 * 8, instructions=132 * 8 * 16 * 10, **NO_TRAFFIC)
    assert cycles() == 2 * (600 + 10)
    assert cycles(facts=replace(work.facts, registers=64)) == 4 * (600 + 10)
    assert cycles(facts=replace(work.facts, shared_bytes=200_000)) == 8 * (600 + 10)
    assert cycles(facts=replace(FACTS, num_warps=1), programs=2**15) == 2**15
    assert cycles(bytes_moved=3 * 10**9) == pytest.approx(1.755e6)
    assert cycles(programs=1, instructions=4, lines=5000) == 5000

    traffic = {"lines": 132 * 8000, "line_cycles": 132 * 2000, "wavefronts": 132 * 900, "shuffles": 132 * 100}
    assert [cycles(lenient, **traffic) for lenient in (False, True)] == pytest.approx([9000, 3000])
    atomics = {"atomics": 80 * 8000, "atomic_sectors": 80 * 2000}
    assert [cycles(lenient, **atomics) for lenient in (False, True)] == [8000, 2000]
    assert least_cycles([replace(work, **traffic, **atomics)] * 2, 3 * 10**6, H100, lenient=False) == pytest.approx(
        {"memory": 1755, "issue": 2 * 320, "L1": 2 * 9000, "atomics": 2 * 8000}
    )


@pytest.mark.parametrize("num_warps", [1, 2, 4])
def test_many_tiny_programs_lose_to_fewer_full_ones(num_warps):
    def estimate(block):
        """An add over 2^20 float32, at 15 instructions a warp and 5 for each value of a lane."""
        programs, facts = 2**20 // block, replace(FACTS, num_warps=num_warps)
        instructions = programs * (15 * num_warps + 5 * max(block // 32, num_warps))
        work = Work(facts=facts, programs=programs, instructions=instructions, **NO_TRAFFIC)
        return Estimate(*(estimated_cycles([work], 12 * 2**20, H100, lenient=each) for each in (False, True)))

    assert estimate(1024).beats(estimate(32))


@pytest.mark.parametrize(
    ("op", "key"),
    [
        (ops.bucketize, {"dtype": "float32", "out": "int64", "layout": "dense", "values": 2**17, "boundaries": 256}),
        (ops.reindex, {"dtype": "int64", "layout": "hash", "seeds": 2**13, "edges": 2**16}),
    ],
    ids=["sampled", "shrunk"],
)
def test_a_part_of_a_call_stands_for_the_whole(op, key, monkeypatch):
    monkeypatch.setattr(counting, "_SAMPLED_PROGRAMS", 16)
    monkeypatch.setattr(counting, "MOST_BYTES_RUN_WHOLE", 2**20)
    scaled, parts = counting._scaled, []
    monkeypatch.setattr(counting, "_scaled", lambda launch, scale: parts.append(launch) or scaled(launch, scale))
    args, config = op.inputs(key, CPU, 0), op.default_for(key)
    with execute(races=False) as whole:
        op.kernels.run_config(config, args)
    counted = work_of(op, args, config, "sm_90")
    for name in ("instructions", "lines", "atomics"):
        expected = sum(getattr(launch.counts, name) for launch in whole.launches)
        assert sum(getattr(work, name) for work in counted) == pytest.approx(expected, rel=0.1)
        assert sum(getattr(launch.counts, name) for launch in parts) <= expected / 2


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (twice, (torch.ones(65)[1:],)),
        (ops.cat, ([torch.ones(9, 24)[:, 2:10], torch.ones(9, 4, dtype=torch.float16)], 1)),
    ],
)
def test_blank_arguments_compile_the_very_kernels_that_real_ones_need(op, args):
    config = op.default_for(op.key(*args))
    ahead = compilers.launches_of(OpSource.of(op, ()), outline(args), "sm_90", config)
    with standin() as gpu:
        op.kernels.run_config(config, args)
    assert [launch.compiled.hash for launch in ahead] == [launch.compiled.hash for launch in gpu.launches] != []
