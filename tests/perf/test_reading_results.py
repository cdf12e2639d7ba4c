import json

import pytest
from helpers.made_up_results import full_run

from tkernels.core.files.json_files import FileError
from tkernels.perf.reading import read_results


@pytest.fixture
def path(tmp_path):
    full_run().save(tmp_path / "run.json")
    return tmp_path / "run.json"


def refusal(path):
    with pytest.raises(FileError) as caught:
        read_results(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_saved_run_reads_back_equal(path):
    assert read_results(path) == full_run()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_results(path) == full_run()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"format": "tkernels-results", "vers', "not valid JSON"),
        (b"\x89PNG\r\n", "not valid JSON"),
        (b"[1, 2]", "not a tkernels results file"),
        (b'{"format": "tkernels-table", "version": 1, "entries": []}', "not a tkernels results file"),
        (b'{"format": "tkernels-results", "version": 99}', "version 99 is newer"),
        (b'{"format": "tkernels-results", "version": 1}', "device is missing"),
    ],
)
def test_a_foreign_or_cut_file_is_named(path, contents, cause):
    path.write_bytes(contents)
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (["rows"], {}, "rows must be a list, not an object"),
        (["rows", 0], None, "rows[0] must be an object, not null"),
        (["rows", 0, "colour"], 1, "rows[0] has an unknown field, 'colour'"),
        (["rows", 0, "group"], "best", "rows[0].group must be 'workload', 'sweep', 'host', 'standalone' or 'total'"),
        (["rows", 0, "route"], 3, "rows[0].route must be 'triton'"),
        (["rows", 0, "bytes_moved"], True, "bytes_moved must be a whole number, not true"),
        (["rows", 0, "bytes_moved"], 10**400, "bytes_moved must lie between"),
        (["rows", 1, "name"], "index_select case 0", "2 rows are named"),
        (["rows", 0, "timings", "auto", "device_us"], "12", "rows[0].timings.auto.device_us must be a number"),
        (["rows", 0, "timings", "auto", "device_us"], float("nan"), "not NaN"),
        (["rows", 0, "timings", "auto", "device_us"], -1, "must lie between"),
        (["rows", 0, "timings", "auto", "wall_us"], 0, "wall_us must be positive"),
        (["rows", 0, "timings", "auto", "rounds"], 0, "rounds must be positive"),
        (["rows", 0, "timings", "a\nb"], {}, "device_us is missing"),
        (["rows", 0, "facts", 0, "loads"], {"wide": 1}, "keys of rows[0].facts[0].loads must be whole numbers"),
        (["studies", 0, "kind"], "guessed", "must be 'measured' or 'estimated'"),
        (["studies", 0, "best_cost"], 0, "best_cost must be positive"),
        (["copy_gb_per_s"], 0, "copy_gb_per_s must be positive"),
        (["date"], "yesterday", "ISO 8601"),
        (["date"], "2020-01-01T10:00:00", "with its zone"),
    ],
)
def test_a_broken_field_is_named(path, place, value, cause):
    document = holder = json.loads(path.read_text())
    for step in place[:-1]:
        holder = holder[step]
    holder[place[-1]] = value
    path.write_text(json.dumps(document))
    assert cause in refusal(path)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.json")
    assert "Is a directory" in refusal(tmp_path)
