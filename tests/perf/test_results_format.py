import json

import pytest

from tkernels.perf.reading import read_results
from tkernels.perf.results import Bound, Results, Row, Timing

TIMES = {"device_us": 3, "device_spread_us": 0, "wall_us": 3, "wall_spread_us": 0, "rounds": 5}


def run_with(row):
    return Results(device="CPU", is_gpu=False, versions={}, commit=None, date="2026-01-01T00:00:00+00:00", rows=[row])


def test_a_row_reads_back_equal(tmp_path):
    bound = Bound(target="sm_90", ratio=2.5, lenient_ratio=1, limit="L1")
    timings = {"auto": Timing(**TIMES, head_started_us=1)}
    run = run_with(Row(name="bins", op="bucketize", route="cpu", bound=bound, timings=timings))
    run.save(tmp_path / "run.json")
    assert read_results(tmp_path / "run.json") == run


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_an_earlier_version_opens(version, tmp_path):
    run, path = run_with(Row(name="bins", op="bucketize", timings={"auto": Timing(**TIMES)})), tmp_path / "run.json"
    run.save(path)
    document = json.loads(path.read_text())
    assert document["version"] == 4
    del document["kind"], document["threads"], document["program"], document["rows"][0]["calls"]
    del document["rows"][0]["is_users_op"]
    del document["rows"][0]["timings"]["auto"]["head_started_us"]
    if version == 1:
        del document["rows"][0]["bound"]
    path.write_text(json.dumps(document | {"version": version}))
    assert read_results(path) == run


@pytest.mark.parametrize(
    ("notes", "kind", "threads"),
    [
        (["No GPU: these are times of the CPU path on 8 threads, on shrunken workloads."], "benchmark", 8),
        (["A quick run: small sizes and few rounds."], "quick run", None),
        (["cora: 2,708 nodes. Sampled 4 batches of 64 seeds, with fanouts (10, 10)."], "demo", None),
    ],
)
def test_the_notes_of_version_3_give_its_kind_and_threads(notes, kind, threads, tmp_path):
    document = {"format": "tkernels-results", "version": 3, "device": "CPU", "is_gpu": False, "versions": {}}
    document |= {"commit": None, "date": "2026-01-01T00:00:00+00:00", "notes": notes}
    (tmp_path / "run.json").write_text(json.dumps(document))
    run = read_results(tmp_path / "run.json")
    assert (run.kind, run.threads) == (kind, threads)
