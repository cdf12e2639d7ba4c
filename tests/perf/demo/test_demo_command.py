import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tkernels import ops
from tkernels.cli import build_app, demo, main
from tkernels.core.tables import table_files
from tkernels.perf.demo import stages
from tkernels.perf.reading import read_results

pytest.importorskip("plotly")


@pytest.fixture
def run_demo(tmp_path, monkeypatch, tuning_dir):
    small = replace(stages.SIMULATED, batches=2, configs=1, rounds=3, timed_nodes=200, timed_edges=2000, timed_seeds=20)
    for name in ("SIMULATED", "ON_GPU"):
        monkeypatch.setattr(stages, name, small)
    nodes = np.arange(30)
    np.savez(tmp_path / "ring.npz", edge_index=np.array([nodes, (nodes + 1) % 30]), x=np.eye(2)[nodes % 2], y=nodes % 2)

    def run(graph="ring.npz", *options):
        arguments = ["demo", "--graph", str(tmp_path / graph), "--out", str(tmp_path / "out"), *options]
        result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        return result, read_results(tmp_path / "out" / "results.json")

    return run


def test_the_demo_tunes_checks_trains_times_and_reports(run_demo, tmp_path, tuning_dir):
    pytest.importorskip("optuna")
    result, results = run_demo()
    assert result.exit_code == 0, result.output
    assert "10 of 10 Triton calls equal torch bit for bit; 10 used a config tuned here" in result.output
    assert [row.op for row in results.rows] == ["sample_neighbors", "index_select", "index_select", "bucketize", "cat"]
    assert all(row.speedup and row.facts and row.bound for row in results.rows)
    has_gpu = torch.cuda.is_available()
    assert {study.kind for study in results.studies} == {"measured" if has_gpu else "estimated"}
    assert ("compiled for sm_90 and that code is executed" in result.output) is not has_gpu
    assert "GraphSAGE on ring, after 60 batches: held-out accuracy 1.000 on 6 nodes" in result.output
    assert "ring is too small to time. Timing a batch of 20 seeds on Generated power-law graph: 200" in result.output
    page = (tmp_path / "out" / "dashboard.html").read_text(encoding="utf-8")
    assert "Generated power-law graph: gather features" in page
    assert "held-out accuracy 1.000" in page

    (table,) = table_files.table_paths(tmp_path / "out" / "tables")
    assert len(table_files.read_table(table)) == len(results.studies) == (10 if has_gpu else 5)
    assert (os.environ["TKERNELS_TUNING_DIR"], tuning_dir.exists()) == (str(tuning_dir), False)


def test_a_wrong_kernel_fails_the_demo_and_gets_no_time(run_demo, monkeypatch, tmp_path):
    launcher, calls = ops.bucketize.launcher, []

    def wrong_in_the_second_batch(config, out, *args):
        launcher(config, out, *args)
        calls.append(out)
        out[0] += len(calls) == 2

    monkeypatch.setattr(ops.bucketize, "launcher", wrong_in_the_second_batch)
    monkeypatch.setattr(demo, "tune", lambda jobs, budget: [])
    (tmp_path / "ring.csv").write_text("t,u,v\n" + "".join(f"9,{at},{(at + 1) % 30}\n" for at in range(30)))
    result, results = run_demo("ring.csv", "--columns", "u,v")
    assert result.exit_code == 1
    assert "Sources are column 2 ('u') and targets column 3 ('v'), from line 2 on." in result.output
    assert "[2/2] bucketize FAILED: the result differs in 1 of 30 elements" in result.output
    assert "9 of 10 Triton calls equal torch bit for bit; 0 used a config tuned here" in result.output
    assert [(row.op, row.timings) for row in results.rows if row.failure] == [("bucketize", {})]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--graph", "edges.npz: not an .npz file"), ("--out", "--out must name a folder, but edges.npz is a file")],
)
def test_a_bad_path_gets_one_line_and_nothing_is_written(tmp_path, monkeypatch, capsys, option, message):
    (tmp_path / "edges.npz").write_text("0,1\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tkernels", "demo", option, "edges.npz"])
    with pytest.raises(SystemExit, match="2"):
        main()
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert printed.err.startswith(f"tkernels: {message}")
    assert [path.name for path in tmp_path.iterdir()] == ["edges.npz"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a machine with a GPU has Triton")
def test_without_triton_the_cpu_path_is_timed_and_no_kernel_is_claimed(tmp_path):
    script = """
import sys
sys.modules["triton"] = None
from tkernels.cli import main
from tkernels.perf.demo import stages
stages.SIMULATED = stages.Sizes(batches=1, seeds=8, features=2**20, configs=1, timed_nodes=500, timed_edges=5000)
main()
"""
    result = subprocess.run([sys.executable, "-c", script, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Triton is not installed" in result.stdout
    assert "No model was trained: the graph has no labels" in result.stdout
    assert "equal torch" not in result.stdout
    assert all(row.speedup for row in read_results(tmp_path / "out" / "demo" / "results.json").rows)
