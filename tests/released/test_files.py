"""The files in `files/` were written by release 4f782ad, and must never be rewritten. Every time in them is made up.

`released_kernel.py` is that release's example of a user's op. `f111713/` is that of the second release, whose results
are some rows of its CPU benchmark, and `31740e3/` that of the third.
"""

import json
import runpy
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path

import pytest

from tkernels.autotune import tuner
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.recording.shapes_file import read_recording
from tkernels.bridge.registry import registry, reload_tables
from tkernels.core.tables import lookup, table_files
from tkernels.perf.reading import read_results

FILES = Path(__file__).with_name("files")
MODEL, TABLE = "Made-up GPU", "made-up-gpu.table.json"
ENTRIES = json.loads((FILES / TABLE).read_text())["entries"]


def holds(read, stored):
    """Whether all that was stored was read. Later formats may have added fields."""
    if isinstance(stored, dict):
        by_name = {str(name): value for name, value in read.items()}
        return all(holds(by_name[name], value) for name, value in stored.items() if name not in ("format", "version"))
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize(
    ("name", "read"),
    [
        (TABLE, lambda path: {"entries": [asdict(entry) for entry in table_files.read_table(path)]}),
        ("shapes.json", lambda path: {"shapes": [asdict(usage) for usage in read_recording(path).shapes]}),
        ("results.json", lambda path: asdict(read_results(path))),
        ("../f111713/results.json", lambda path: asdict(read_results(path))),
        ("../31740e3/results.json", lambda path: asdict(read_results(path))),
        ("../31740e3/shapes.json", lambda path: {"shapes": [asdict(usage) for usage in read_recording(path).shapes]}),
        (
            "../31740e3/stand-in-sm_90.table.json",
            lambda path: {"entries": [asdict(entry) for entry in table_files.read_table(path)]},
        ),
    ],
)
def test_a_file_opens_whole(name, read):
    assert holds(read(FILES / name), json.loads((FILES / name).read_text()))


@pytest.fixture
def as_released(tuning_dir, monkeypatch):
    """The release's table, journal and example op, under the Triton that it had."""
    shutil.copytree(FILES, tuning_dir)
    monkeypatch.setattr(lookup, "triton_version", lambda: ENTRIES[0]["triton"])
    before = dict(registry)
    registry.pop("swiglu", None)
    runpy.run_path(str(FILES / "released_kernel.py"), run_name="released_kernel")
    reload_tables()
    yield
    registry.clear()
    registry.update(before)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["op"])
def test_a_measured_entry_stays_in_force(as_released, entry):
    with warnings.catch_warnings(action="error", category=lookup.TableWarning):
        choice = lookup.choose(registry[entry["op"]], entry["key"], MODEL, "sm_90")
    assert (choice.source, choice.config) == ("measured", entry["config"])


def test_the_second_releases_entry_for_each_op_stays_in_force(tuning_dir, monkeypatch):
    shutil.copytree(FILES.with_name("f111713"), tuning_dir, ignore=shutil.ignore_patterns("results.json"))
    entries = json.loads((tuning_dir / TABLE).read_text())["entries"]
    monkeypatch.setattr(lookup, "triton_version", lambda: entries[0]["triton"])
    reload_tables()
    choices = {each["op"]: lookup.choose(registry[each["op"]], each["key"], MODEL, "sm_90") for each in entries}
    assert {name: (each.source, each.config) for name, each in choices.items()} == {
        each["op"]: ("measured", each["config"]) for each in entries
    }


class MadeUpTimes:
    kind, device, guesses = "measured", MODEL, 0

    def __init__(self):
        self.timed = []

    def space_for(self, op, key):
        return op.space_for(key)

    def cost(self, config, best):
        self.timed.append(config)
        return 25.0

    def decide(self, ranked, default):
        return Verdict(best_config=ranked[0].config, best_cost=ranked[0].cost)

    def begin(self, *_):
        pass

    expect = close = begin


@pytest.mark.parametrize(("budget", "costs"), [(2, [30, 20]), (3, [30, 20, 25])])
def test_measured_studies_resume(as_released, monkeypatch, budget, costs):
    pytest.importorskip("optuna")
    judge = MadeUpTimes()
    monkeypatch.setattr(tuner, "_judge", lambda *_: judge)
    studies = list(tuner.tune([(registry[entry["op"]], entry["key"]) for entry in ENTRIES], budget=budget))
    assert [[trial.cost for trial in study.trials] for study in studies] == [costs] * len(ENTRIES)
    assert [study.best_config for study in studies] == [entry["config"] for entry in ENTRIES]
    assert len(judge.timed) == (budget - 2) * len(ENTRIES)
