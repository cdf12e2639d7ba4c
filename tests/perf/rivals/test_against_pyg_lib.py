"""`tkernels bench --pyg-lib`. The test with the real library needs TKERNELS_PYG_LIB to name its Python."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tkernels.cli import build_app
from tkernels.perf.demo.graphs import load_graph
from tkernels.perf.reading import read_results
from tkernels.perf.rivals.pyg_lib import contests, measuring, peer, turns


def bench(*args):
    return CliRunner().invoke(build_app(), ["bench", *map(str, args)])


class Echo:
    """A peer that repeats our side of a contest, with its counts changed."""

    def __init__(self, contest, change):
        self.contest, self.change = contest, change

    def prepare(self, job):
        assert job is self.contest.job

    def take_turn(self, turn, warms_up):
        return turns.Turn(*self.change(*turns.take_turn(self.contest.ours, turn, warms_up)))


@pytest.fixture
def graph_file(tmp_path):
    np.savez(tmp_path / "small.npz", edge_index=np.random.default_rng(0).integers(50, size=(2, 900)))
    return tmp_path / "small.npz"


@pytest.mark.parametrize(
    ("change", "is_fair"),
    [
        (lambda time, exact, size: [7, exact, size], True),
        (lambda time, exact, size: [7, exact + 1, size], False),
        (lambda time, exact, size: [7, exact, size * 2], False),
    ],
)
def test_a_row_is_timed_only_if_both_sides_did_the_same_work(change, is_fair, graph_file):
    contest = next(contests.on_a_file(load_graph(graph_file)))
    row = measuring.measure(contest, Echo(contest, change))
    if is_fair:
        assert (row.failure, row.timings["pyg-lib"].device_us, row.timings["auto"].rounds) == (None, 7, contest.rounds)
    else:
        assert "did not do the same work" in row.failure
        assert row.timings == {}


def test_no_call_repeats_the_seeds_of_another():
    calls = []
    for turn in range(2):
        turns.take_turn(lambda call: calls.append(call) or (0, 0), turn, warms_up=True)
    batches = next(contests.on_generated_graphs(1 / 512)).job["batches"][calls]
    assert len(torch.unique(batches)) == batches.numel() == 4 * 1024


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_python_without_pyg_lib_is_named_with_its_error(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho Traceback >&2; echo No module named pyg_lib >&2; exit 1\n")
    python.chmod(0o755)
    with pytest.raises(RuntimeError, match=r"did not run in .*python: No module named pyg_lib"), peer.started(python):
        pass


@pytest.mark.parametrize(
    "args", [["--graph", "g.npz"], ["--pyg-lib", "python", "--op", "cat"], ["--pyg-lib", "python", "--only", "cat"]]
)
def test_options_that_do_not_go_together(args):
    assert "--pyg-lib" in str(bench(*args).exception)


@pytest.mark.ecosystem
@pytest.mark.skipif("TKERNELS_PYG_LIB" not in os.environ, reason="needs TKERNELS_PYG_LIB")
def test_every_row_against_the_real_library(tmp_path):
    finished = bench("--quick", "--pyg-lib", Path(os.environ["TKERNELS_PYG_LIB"]), "--out", tmp_path / "results.json")
    assert finished.exit_code == 0, finished.output
    rows = read_results(tmp_path / "results.json").rows
    assert [row.name.split()[0] for row in rows] == ["Sampling,"] * 3 + ["Building"] * 2 + ["Loader"] + ["Typed"] * 14
    assert all(row.timings.keys() == {"auto", "pyg-lib"} for row in rows)
