"""The table and the journal of release 31740e3, with a library's kernels and a user's op. Every time is made up."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import triton
from test_files import MadeUpTimes

import tkernels as tk
from tkernels.autotune import tuner
from tkernels.bridge.registry import registry, reload_tables
from tkernels.core.tables import lookup, table_files
from tkernels.testing import execute

FILES = Path(__file__).with_name("31740e3")
MODEL, TABLE = "stand-in sm_90", "stand-in-sm_90.table.json"
ENTRIES = json.loads((FILES / TABLE).read_text())["entries"]
OF_OPS = [entry for entry in ENTRIES if "." not in entry["op"]]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::tkernels.core.tables.lookup.TableWarning")


@pytest.fixture
def library(tuning_dir, own_ops, monkeypatch):
    shutil.copytree(FILES, tuning_dir)
    monkeypatch.setattr(lookup, "triton_version", lambda: ENTRIES[0]["triton"])
    reload_tables()
    spec = importlib.util.spec_from_file_location("released_library", FILES / "released_library.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def rows(width):
    return torch.randn(8, width, generator=torch.Generator().manual_seed(0))


def block_of_sums(library, width):
    library.sums[(8,)](out := torch.zeros(8), rows(width), width)
    torch.testing.assert_close(out, rows(width).sum(1))
    return library.sums.best_config.kwargs["BLOCK"]


def test_the_entry_of_every_op_stays_in_force(library):
    choices = [lookup.choose(registry[entry["op"]], entry["key"], MODEL, "sm_90") for entry in OF_OPS]
    assert [(each.source, each.config) for each in choices] == [("measured", entry["config"]) for entry in OF_OPS]


def test_a_librarys_entries_serve_their_buckets_after_a_check(library):
    x = rows(25).flatten()
    with execute(), tk.triton.enabled("error"):
        assert block_of_sums(library, 100) == 128
        library.scale[lambda meta: (triton.cdiv(200, meta["BLOCK"]),)](out := torch.zeros(200), x, 200, 6)
        assert (library.scale.best_config.kwargs["BLOCK"], torch.equal(out, 6 * x)) == (128, True)
        with pytest.warns(RuntimeWarning, match="n=160: the borrowed BLOCK=128"):
            assert block_of_sums(library, 160) == 512
    assert library.timed == []


def test_a_users_op_keeps_its_config_where_that_is_right(library):
    with execute() as run:
        torch.testing.assert_close(library.released_row_sums(rows(100)), rows(100).sum(1))
        assert run.launches[-1].arguments["BLOCK"] == 128
        with pytest.warns(RuntimeWarning, match="so the default serves .*x.1=160"):
            torch.testing.assert_close(library.released_row_sums(rows(160)), rows(160).sum(1))


def test_the_studies_of_ops_resume(library, monkeypatch):
    judge = MadeUpTimes()
    judge.device = MODEL
    monkeypatch.setattr(tuner, "_judge", lambda *_: judge)
    studies = list(tuner.tune([(registry[entry["op"]], entry["key"]) for entry in OF_OPS], budget=2))
    assert ([study.best_config for study in studies], judge.timed) == ([entry["config"] for entry in OF_OPS], [])


def test_a_librarys_study_resumes_and_the_table_keeps_every_entry(library, tuning_dir):
    before = table_files.read_table(tuning_dir / TABLE)
    with execute(), tk.triton.enabled("tune") as summary:
        assert block_of_sums(library, 100) == 128
    assert "keys tuned: 1; configs timed: 0 of 3" in str(summary)
    (added,) = [entry for entry in table_files.read_table(tuning_dir / TABLE) if entry not in before]
    assert (len(table_files.read_table(tuning_dir / TABLE)), len(added.trusted)) == (len(before) + 1, 1)
