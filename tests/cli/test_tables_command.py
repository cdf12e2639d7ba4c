"""`tkernels tables`, and `tkernels report` of tables and of a tuning folder."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import tkernels as tk
from tkernels.autotune.recording.shapes_file import Recording, Usage, write_recording
from tkernels.cli import build_app
from tkernels.core.tables import lookup, table_files
from tkernels.perf.tables.finding import tuning_at
from tkernels.perf.tables.kernels import by_kernel
from tkernels.testing import execute


def tkernels(*args):
    result = CliRunner().invoke(build_app(), list(map(str, args)))
    result.lines = [" ".join(line.split()) for line in result.output.splitlines()]
    return result


def entry(op="cat", rows=64, block=128, **fields):
    defaults = {"device": "A GPU", "kind": "measured", "triton": lookup.triton_version(), "kernel_hash": "h"}
    defaults |= {"tuned_us": 10, "default_us": 20}
    return table_files.Entry(op=op, key={"rows": rows}, config={"BLOCK": block}, **defaults | fields)


def write(folder, *entries):
    for each in entries:
        table_files.merge_into(table_files.table_path(folder, each.device), [each])
    return table_files.table_path(folder, entries[0].device)


def recording_of(path, *rows):
    write_recording(path, Recording(shapes=[Usage(op="cat", key={"rows": n}, calls=1, bytes_moved=1) for n in rows]))
    return path


def test_it_lists_the_tuning_folder_by_kernel(tuning_dir, tmp_path):
    older = entry(rows=256, block=64, default_us=80, triton="3.1.0")
    write(tuning_dir, entry(), older, entry(device="B GPU", winner="torch"), entry("gather"))
    version = table_files.minor_version(lookup.triton_version())
    assert tkernels("tables").lines[1] == f"cat 2 A GPU, B GPU 3.1, {version} 2 4.00x 1 1 ?"
    listed = tkernels("tables", "--shapes", recording_of(tmp_path / "shapes.json", 32)).lines
    assert (listed[1][-5:], listed[2][-5:]) == ("1 2 1", "0 0 1")
    assert sorted(path.name for path in tuning_dir.iterdir()) == ["a-gpu.table.json", "b-gpu.table.json"]


def test_a_diff_shows_the_winners_that_changed_and_not_the_times_that_did(tmp_path):
    old = write(tmp_path / "old", entry(), entry(rows=128), entry(rows=256), entry(rows=512))
    changed = [entry(tuned_us=11), entry(rows=128, block=32, tuned_us=8), entry(rows=256, winner="torch")]
    write(tmp_path / "new", *changed, entry(rows=8), entry(device="B GPU"))
    lines = tkernels("tables", tmp_path / "new", "--diff", old.rename(tmp_path / "from-git")).lines
    assert lines[1:] == [
        "cat A GPU rows=128 BLOCK=128 BLOCK=32 10.0 us -> 8.00 us",
        "cat A GPU rows=256 BLOCK=128 torch 10.0 us -> 10.0 us",
        "cat A GPU rows=512 BLOCK=128 - 10.0 us -> -",
        "cat A GPU rows=8 - BLOCK=128 - -> 10.0 us",
        "2 winners changed, 1 added, 1 removed, 1 the same.",
    ]


def test_pruning_shows_what_it_drops_and_keeps_what_is_borrowed_or_unknown(tuning_dir, tmp_path):
    kept = [entry(), entry(rows=2048), entry("library.kernel", is_comparable=True)]
    table = write(tuning_dir, *kept, entry(rows=256), entry("gather"))
    before = table.read_bytes()
    result = tkernels("tables", "--prune", recording_of(tmp_path / "shapes.json", 64, 4096))
    assert {"cat A GPU rows=256", "gather A GPU rows=64"} <= set(result.lines)
    assert "it holds no launch" in result.output
    assert sorted(table_files.read_table(table), key=repr) == sorted(kept, key=repr)
    assert table.with_name(f"{table.name}.1.bak").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prune"], "needs the recording"),
        (["--prune", "empty.json"], "no call was recorded"),
        (["--prune", "shapes.json"], "meets none of the 1 entry"),
        (["--diff", "shapes.json"], "not a tkernels table file"),
        (["missing"], "No such file"),
        (["."], "holds no tuning table"),
    ],
)
def test_a_bad_request_loses_nothing(tuning_dir, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    table = write(tuning_dir, entry("gather"))
    recording_of(tmp_path / "empty.json"), recording_of(tmp_path / "shapes.json", 64)
    assert cause in str(tkernels("tables", *arguments).exception)
    assert table_files.read_table(table) == [entry("gather")]


LIBRARY = """
import torch, triton, triton.language as tl

def made_up_ms(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)

@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 128, 256, 512)], ["n"], do_bench=made_up_ms)
@triton.jit
def double(out, x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

def call(n):
    double[(1,)](torch.empty(n), torch.arange(float(n)), n)
"""


@pytest.fixture
def tuned_library(tmp_path, tuning_dir, monkeypatch):
    """Its kernel is tuned at two sizes, at both of which the default config is wrong."""
    (tmp_path / "doubling.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("doubling")
    with execute(), tk.triton.enabled(on_miss="tune"), pytest.warns(RuntimeWarning, match="results differ"):
        library.call(32), library.call(128)
    yield library
    del sys.modules["doubling"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the library's tensors are on the CPU")
class TestALibrary:
    def test_its_entries_are_pruned_by_the_keys_of_its_launches(self, tuned_library, tuning_dir, tmp_path):
        with execute(), tk.triton.enabled(), tk.autotune.record(tmp_path / "shapes.json"):
            tuned_library.call(128)
        (table,) = table_files.table_paths(tuning_dir)
        elsewhere = replace(table_files.read_table(table)[0], op="gone.kernel", kernel_hash="other")
        table_files.merge_into(table, [elsewhere])

        assert tkernels("tables", "--prune", "--shapes", tmp_path / "shapes.json").exit_code == 0
        assert [(each.op, each.key["n"]) for each in table_files.read_table(table)] == [("doubling.double", 128)]

    def test_nothing_of_it_is_pruned_if_its_kernel_is_not_found(self, tuned_library, tmp_path):
        with execute(), tk.triton.enabled(), tk.autotune.record(tmp_path / "shapes.json"):
            tuned_library.call(128)
        del tuned_library.double
        assert "No entry is known to be unused." in tkernels("tables", "--prune", tmp_path / "shapes.json").lines

    def test_the_folder_gives_its_wrong_configs_and_seconds_and_a_table_its_winners(self, tuned_library, tuning_dir):
        (table,) = table_files.table_paths(tuning_dir)
        (whole,), (bare,) = (by_kernel(tuning_at(path)[0].studies) for path in (tuning_dir, table))
        assert (list(whole.wrong_configs.values()), whole.troubles) == ([2], {"the default is wrong": 2})
        assert (whole.seconds is not None, bare.seconds, bare.winners) == (True, None, whole.winners)

        pytest.importorskip("plotly")
        for path, shows_wrong in ((tuning_dir, True), (table, False)):
            assert tkernels("report", path, "--out", tuning_dir / "page.html").exit_code == 0
            page = (tuning_dir / "page.html").read_text(encoding="utf-8")
            assert ("doubling.double" in page, "1 config gave wrong results" in page) == (True, shows_wrong)
        assert not list(tuning_dir.glob("*.lock"))
