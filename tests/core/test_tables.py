import json
import re
import warnings
from dataclasses import replace

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import reload_tables
from tkernels.core.files import json_files
from tkernels.core.files.json_files import FileError, write_document
from tkernels.core.tables import lookup, table_files
from tkernels.testing import standin

MODEL = "Table GPU"
OP = ops.index_select
X, INDEX = torch.empty(4096, 64), torch.zeros(1024, dtype=torch.int64)
KEY = OP.key(X, 0, INDEX, False)
TUNED, OTHER = {"BLOCK": 2048, "num_warps": 8}, {"BLOCK": 256, "num_warps": 2}


def entry(**fields):
    usual = {"op": OP.name, "key": KEY, "device": MODEL, "kind": "measured", "config": TUNED}
    return table_files.Entry(**{**usual, "triton": lookup.triton_version(), "kernel_hash": OP.kernel_hash, **fields})


def next_launch():
    reload_tables()
    with standin(model=MODEL) as gpu, tk.backend("triton"):
        tk.index_select(X, 0, INDEX)
    return {name: gpu.launches[0].arguments[name] for name in TUNED}


@pytest.fixture
def path(tuning_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "SHIPPED_FOLDER", tmp_path / "shipped")
    return table_files.table_path(tuning_dir, MODEL)


def test_each_source_of_a_config_overrides_the_one_before(path):
    def after_adding(**fields):
        table_files.merge_into(path, [entry(**fields)])
        return next_launch(), lookup.choose(OP, KEY, MODEL, "sm_90").source

    default = (OP.default_for(KEY), "default")
    assert after_adding(device="Another GPU") == default
    assert after_adding(key={**KEY, "dtype": "int8"}) == default
    assert after_adding(kind="estimated", device="sm_90") == (TUNED, "estimated")
    assert after_adding(key={**KEY, "picks": 2**20}, config=OTHER) == (OTHER, "nearest")
    assert after_adding(key={**KEY, "picks": 2**11}) == (TUNED, "nearest")
    assert after_adding(config=OTHER) == (OTHER, "measured")


def test_the_users_table_overrides_the_shipped_one(path):
    table_files.merge_into(table_files.table_path(table_files.SHIPPED_FOLDER, MODEL), [entry(config=OTHER)])
    assert next_launch() == OTHER
    table_files.merge_into(path, [entry()])
    assert next_launch() == TUNED


def test_the_nearest_config_must_be_legal_for_the_call(path):
    op, key = ops.bucketize, ops.bucketize.examples[1]
    counting = {**op.default_for(key), "METHOD": "count"}
    table_files.merge_into(path, [entry(op=op.name, key=key, config=counting, kernel_hash=op.kernel_hash)])
    assert lookup.choose(op, {**key, "boundaries": 8}, MODEL, "sm_90").config == counting
    assert lookup.choose(op, {**key, "boundaries": 2**20}, MODEL, "sm_90").source == "default"


def test_merging_keeps_other_keys_and_measured_over_estimated(path):
    elsewhere = entry(key={**KEY, "picks": 8})
    table_files.merge_into(path, [entry(kind="estimated"), elsewhere])
    table_files.merge_into(path, [entry(config=OTHER, tuned_us=3.5)])
    table_files.merge_into(path, [entry(kind="estimated")])
    assert table_files.read_table(path) == [entry(config=OTHER, tuned_us=3.5), elsewhere]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fields", [{"kernel_hash": "0"}, {"triton": "2.0.0"}])
def test_an_entry_of_a_built_in_op_outlives_an_edit_and_an_upgrade_of_triton(path, fields):
    table_files.merge_into(path, [entry(**fields)])
    assert next_launch() == TUNED


def test_a_table_keeps_the_entries_of_several_tritons_and_serves_this_ones(path):
    table_files.merge_into(path, [entry(triton="2.0.0"), entry(triton="99.0.0")])
    table_files.merge_into(path, [entry(config=OTHER), entry(triton="2.0.1")])
    assert {each.triton for each in table_files.read_table(path)} == {"2.0.1", lookup.triton_version(), "99.0.0"}
    assert next_launch() == OTHER


def test_adding_to_a_table_parses_it_only_if_another_process_has_changed_it(path, monkeypatch):
    table_files.merge_into(path, [entry()])
    parsed, parse = [], json_files.parse
    monkeypatch.setattr(json_files, "parse", lambda *args: parsed.append(args) or parse(*args))
    table_files.merge_into(path, [entry(key={**KEY, "picks": 8})])
    assert (next_launch(), len(parsed)) == (TUNED, 0)
    path.write_text(path.read_text().replace("2048", "4096"))
    assert (next_launch()["BLOCK"], len(parsed)) == (4096, 1)


def test_an_estimate_cannot_route_to_torch():
    with pytest.raises(ValueError, match="cannot have the winner"):
        entry(kind="estimated", winner="torch")


def assert_one_warning_and_the_default(message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [next_launch(), next_launch()] == [OP.default_for(KEY)] * 2
    (warning,) = [each for each in caught if each.category is lookup.TableWarning]
    assert message in str(warning.message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"config": {"BLOCK": 7, "num_warps": 4}}, "not in the search space"),
        ({"config": {"BLOCK": [2048]}}, "not in the search space"),
    ],
)
def test_a_stale_entry_gives_one_warning_and_the_default(path, fields, message):
    table_files.merge_into(path, [entry(**fields), replace(entry(**fields), key={**KEY, "picks": 8})])
    assert_one_warning_and_the_default(message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]", "", "not valid JSON"),
        ('"entries"', '<<<<<<< HEAD\n"entries"', "not valid JSON"),
        ('"version": 3', '"version": 4', "newer than this tkernels reads"),
        ("tkernels-table", "tkernels-shapes", "not a tkernels table"),
        ('"entries"', '"rows"', "entries is missing"),
        ('"picks": 1024', '"picks": null', "entries[0].key.picks must be a whole number or a string"),
        ("3.5", "-1", "entries[0] is malformed: tuned_us must not be negative"),
        ("3.5", "NaN", "tuned_us must be a number"),
        ("3.5", '"fast"', "tuned_us must be a number"),
    ],
)
def test_an_unreadable_table_gives_one_warning_and_is_never_overwritten(path, old, new, message):
    table_files.merge_into(path, [entry(tuned_us=3.5)])
    path.write_text(damaged := path.read_text().replace(old, new))
    assert_one_warning_and_the_default(message)
    with pytest.raises(FileError, match=re.escape(message)):
        table_files.merge_into(path, [entry()])
    assert path.read_text() == damaged


def test_a_folder_that_cannot_be_listed_fails_no_op(path, monkeypatch):
    monkeypatch.setenv("TKERNELS_TUNING_DIR", f"{path.parents[1]}/{'x' * 300}")
    with warnings.catch_warnings(action="ignore"):
        assert next_launch() == OP.default_for(KEY)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_other_tools_saved_again_means_the_same(path, encoding):
    table_files.merge_into(path, [entry()])
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True).replace("2048", "2048.0")
    path.write_text(text, encoding=encoding, newline="\r\n")
    path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    with warnings.catch_warnings(action="error", category=lookup.TableWarning):
        assert repr(next_launch()) == repr(TUNED)


@pytest.mark.parametrize("deleted", [["8"], ["16"], ["32", "8"], ["8", "16", "32"]])
def test_any_entries_can_be_deleted_by_their_lines(path, deleted):
    entries = {name: entry(key={"n": f"#{name},]"}) for name in ("8", "16", "32")}
    table_files.merge_into(path, entries.values())
    kept = [line for line in path.read_text().splitlines() if not any(f"#{name}," in line for name in deleted)]
    path.write_text("\n".join(kept), newline="\r\n")
    assert table_files.read_table(path) == [entries[name] for name in sorted(entries) if name not in deleted]


def test_a_key_keeps_its_booleans(path):
    table_files.merge_into(path, [entry(key={"causal": True, "heads": 1})])
    assert repr(table_files.read_table(path)[0].key) == "{'causal': True, 'heads': 1}"


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError("No space left on device")

    write_document(tmp_path / "file", "table", 1, {"entries": [1]})
    monkeypatch.setattr("os.fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        write_document(tmp_path / "file", "table", 1, {"entries": [2]})
    assert [json.loads(file.read_text())["entries"] for file in tmp_path.iterdir()] == [[1]]


def test_a_linked_table_is_written_through_its_link(path, tmp_path):
    path.parent.mkdir()
    path.symlink_to(tmp_path / "committed.json")
    table_files.merge_into(path, [entry()])
    assert table_files.read_table(tmp_path / "committed.json") == [entry()]
