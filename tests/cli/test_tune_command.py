"""`tkernels tune`, and the guide's example from recording to a tuned launch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tkernels as tk
from tkernels import ops
from tkernels.autotune import tuner
from tkernels.autotune.measuring import compilers
from tkernels.autotune.recording.shapes_file import Recording, Usage, write_recording
from tkernels.autotune.storing.summary import StudySummary
from tkernels.bridge.registry import select_ops
from tkernels.cli import build_app
from tkernels.testing import standin

EXAMPLE = Path(__file__).parents[2] / "examples/custom_kernel.py"
MODULE = ("--module", EXAMPLE)

UNGUARDED_SCRIPT = """
from tkernels.autotune.measuring import compilers
compilers.usable_cores = lambda: 1
for study in tk.autotune.tune([(swiglu, swiglu.example_key(swiglu.examples[0]))], budget=2, target="sm_90"):
    print([trial.failure for trial in study.trials], study.failure)
with open("finished", "a") as file:
    file.write("once")
"""


def run(*args):
    return CliRunner().invoke(build_app(), list(map(str, args)))


@pytest.fixture
def swiglu(monkeypatch, own_ops):
    monkeypatch.delitem(sys.modules, EXAMPLE.stem, raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield select_ops(["swiglu"], [str(EXAMPLE)])[0]
    del sys.modules[EXAMPLE.stem]


@pytest.fixture
def shapes(tmp_path):
    sizes = [("cat", 1), ("gather", 9), ("cat", 5)]
    usages = [Usage(op=op, key={"n": n}, calls=1, bytes_moved=n * 2**20) for op, n in sizes]
    write_recording(tmp_path / "shapes.json", Recording(shapes=usages))
    return tmp_path / "shapes.json"


@pytest.mark.parametrize(
    ("options", "tuned"), [([], ["gather_cat", "cat"]), (["--small"], ["gather_cat", "cat", "gather"])]
)
def test_calls_that_go_to_torch_at_their_size_are_skipped(options, tuned, tmp_path, monkeypatch):
    recorded = [("gather", 1000, 2**20), ("gather_cat", 1000, 2**22), ("cat", 1, 2**21)]
    usages = [Usage(op=op, key={}, calls=calls, bytes_moved=moved) for op, calls, moved in recorded]
    write_recording(tmp_path / "shapes.json", Recording(shapes=usages))
    jobs = []
    monkeypatch.setattr(tuner, "tune", lambda given, **options: jobs.extend(given) or [])
    output = run("tune", "--shapes", tmp_path / "shapes.json", *options).output
    assert ([op.name for op, _ in jobs], "Skipping 1 of 3 keys" in output) == (tuned, not options)


def test_the_example_passes_check(swiglu):
    result = run("check", *MODULE, "--op", "swiglu")
    assert result.exit_code == 0, result.output
    assert [line.split()[-1] for line in result.output.splitlines() if line.startswith("swiglu")] == ["ok"]


@pytest.mark.ecosystem
def test_the_example_is_recorded_tuned_and_then_uses_its_entry(swiglu, tuning_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "usable_cores", lambda: 1)
    monkeypatch.chdir(tmp_path)
    assert run("record", "--", sys.executable, EXAMPLE).exit_code == 0
    assert "swiglu_backward" in Path("shapes.json").read_text()
    options = ("--op", "swiglu", "--budget", 3, "--target", "sm_90", "--out", "out.json")
    result = run("tune", *MODULE, "--shapes", "shapes.json", *options)
    assert result.exit_code == 0, result.output
    assert "Estimated for sm_90" in result.output
    (study,) = json.loads(Path("out.json").read_text())["studies"]
    args = torch.empty(512, 256).chunk(2, -1)
    assert (study["op"], study["key"], len(study["trials"])) == ("swiglu", swiglu.key(*args), 3)
    with standin():
        decision = tk.explain(swiglu, *args)
    assert (decision.source, decision.config) == ("estimated", study["best_config"])


@pytest.mark.ecosystem
def test_a_script_with_no_main_guard_tunes_its_own_op_beside_modules_named_like_ours(tuning_dir, tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "script.py")
    with (tmp_path / "script.py").open("a") as script:
        script.write(UNGUARDED_SCRIPT)
    for name in ("shapes", "perf", "autotune"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[None, None] None"], done.stderr
    assert (tmp_path / "finished").read_text() == "once"


@pytest.fixture
def jobs(monkeypatch):
    """What the command gives the tuner, which finishes one key, fails one and runs out of time."""
    given = []

    def tune(jobs, **options):
        given.extend((op.name, key) for op, key in jobs)
        outcomes = [
            {"best_config": {"B": 8}, "best_cost": 2.5, "torch_cost": 2.0, "winner": "torch"},
            {"failure": "no"},
        ]
        for (op, key), outcome in zip(jobs, outcomes, strict=False):
            yield StudySummary(
                op=op.name, key=key, device="X", kind="measured", trials=[], default_config={}, **outcome
            )

    monkeypatch.setattr(tuner, "tune", tune)
    return given


def test_keys_go_costliest_first_and_failures_and_leftovers_are_reported(jobs, shapes):
    result = run("tune", "--shapes", shapes, "--shapes", shapes)
    assert jobs == [("gather", {"n": 9}), ("cat", {"n": 5}), ("cat", {"n": 1})]
    assert result.exit_code == 1
    assert "[1/3] gather n=9: B=8, but torch is faster\n[2/3] cat n=5: FAILED: no\n" in result.output
    assert ["gather", "n=9", "0", "0", "B=8", "-", "2.5", "2.0", "torch"] in map(str.split, result.output.splitlines())
    assert "1 of 3 keys left" in result.output


def test_op_narrows_the_recorded_keys_or_the_examples(jobs, shapes):
    run("tune", "--op", "stack", "--shapes", shapes)
    run("tune", "--op", "reindex")
    assert jobs == [("cat", {"n": 5}), ("cat", {"n": 1}), *[("reindex", key) for key in ops.reindex.examples]]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--budget", 0], "budget must be"),
        (["--minutes", "nan"], "minutes must be"),
        (["--timeout", -1], "timeout must be"),
        (["--target", "h100"], "target must be one of"),
        (["--op", "kat"], "no op named 'kat'"),
        (["--module", "absent.py"], "no such file"),
        (["--shapes", "absent.json"], "absent.json: No such file"),
        (["--shapes", "shapes.json", "--op", "reindex"], "no call of reindex was recorded"),
        (["--shapes", "shapes.json", "--out", "shapes.json"], "would overwrite"),
        (["--shapes", "unknown.json"], "no op is named mine; give the file that declares it with --module"),
        (["--shapes", "malformed.json"], "shapes[0].calls must be a whole number, not '1'"),
    ],
)
def test_bad_input_is_refused_before_any_work(shapes, tuning_dir, monkeypatch, args, message):
    monkeypatch.chdir(shapes.parent)
    Path("unknown.json").write_text(shapes.read_text().replace("gather", "mine"))
    Path("malformed.json").write_text(shapes.read_text().replace('"calls": 1', '"calls": "1"'))
    error = run("tune", *args).exception
    assert isinstance(error, ValueError)
    assert message in str(error)
    assert not tuning_dir.exists()
