import os

import pytest

from tkernels.perf.reading import read_results

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.mark.ecosystem
def test_the_quick_run_compiles_nothing_from_a_built_cache(tmp_path):
    from tkernels.perf.compiling.cases import main

    assert main(["--quick", "--out", str(tmp_path / "run.json")]) == 0
    tuning, first_step, _ = read_results(tmp_path / "run.json").rows
    assert all("6 compiles" in remark for remark in tuning.standalone.remarks)
    alone, recorded, others = first_step.standalone.remarks
    assert "left 0 compiles" not in alone
    assert "0 at 256, 0 at 100. The goal of none is met" in recorded
    assert "0 at 1, 0 at 16, 0 at 512, 0 at 2048, 0 at 7, 0 at 77, 0 at 1001" in others


@pytest.mark.parametrize(
    ("tuning_seconds", "compiles_at", "is_for_a_constexpr", "status"),
    [(5, None, False, 0), (7, None, False, 1), (5, 100, True, 1), (5, 7, True, 0), (5, 7, False, 1)],
)
def test_it_exits_1_on_a_missed_goal(monkeypatch, tuning_seconds, compiles_at, is_for_a_constexpr, status):
    from tkernels.perf.compiling import cases

    def steps(self, chooser, lengths, *, cache, **options):
        seconds = {"triton": 10, "tune": tuning_seconds, "table": 10, "built": 0.5}[cache]
        return [
            cases.Step(
                length=length,
                seconds=seconds,
                compiling_seconds=seconds,
                compiles=int(length == compiles_at),
                for_constexprs=int(length == compiles_at and is_for_a_constexpr),
                left_to_triton=0,
                notes=[],
            )
            for length in lengths
        ]

    monkeypatch.setattr(cases.Cases, "_steps", steps)
    monkeypatch.setattr(cases.Cases, "_record", lambda self: None)
    monkeypatch.setattr(cases.Cases, "_compile", lambda self, cores, **folders: 10 / cores)
    assert cases.main([]) == status
