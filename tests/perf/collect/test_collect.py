"""`make gpu` and `make wheels`, on tiny sizes. What starts many processes runs with the slow tests."""

import ensurepip
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tkernels.core.tables import table_files
from tkernels.perf.collect import kernel_checks, outcomes, ship, summary, wheels
from tkernels.perf.collect.job import parse
from tkernels.perf.collect.supervisor import cache, checks, schedule, timings
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.perf.reading import read_results
from tkernels.perf.results import Results, Row, Timing
from tkernels.testing import KernelFacts

ROOT = Path(__file__).parents[3]
# Three ops that note each stage that reaches them. TROUBLE lists what befalls which, as in "default:b:hangs".
OPS = """
import os, sys, time
import torch
import tkernels as tk

def declare(name):
    def reference(x):
        step = f"{sys.argv[1]}:{name}"
        with open(os.path.join(os.path.dirname(__file__), "steps"), "a") as steps:
            print(step, file=steps)
        if f"{step}:crashes" in os.environ["TROUBLE"]:
            os.abort()
        time.sleep(600 * (f"{step}:hangs" in os.environ["TROUBLE"]))
        return x

    tk.op(
        name=name, meta=tk.shapes.TensorMeta.from_tensor, reference=reference, space=tk.Space(BLOCK=(1,)),
        default={"BLOCK": 1}, key=lambda x: {"n": len(x)}, bytes_moved=lambda x: x.nbytes, examples=[{"n": 4}],
        inputs=lambda key, device, seed: (torch.ones(key["n"], device=device),),
    )(lambda config, out, x: out.copy_(x))

for name in "abc":
    declare(name)
"""
TESTS = """
import os, pathlib, time
import pytest

pytestmark = pytest.mark.on_device

def test_passes():
    with pathlib.Path(__file__).with_name("runs").open("a") as runs:
        runs.write("x")

def test_fails():
    assert os.getenv("MENDED"), "the third row differs"

def test_hangs():
    if not os.getenv("MENDED"):
        time.sleep(600)

def test_comes_last():
    pass
"""
FAULTING_TESTS = """
import pytest, torch

pytestmark, faults = pytest.mark.on_device, []

def synchronize():
    if faults:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

torch.cuda.synchronize, torch.cuda.is_initialized = synchronize, lambda: True

@pytest.mark.parametrize("at", range(6))
def test_kernel(at):
    synchronize()
    faults.extend([at] * (at == 1))

@pytest.mark.ecosystem
def test_with_a_package_that_is_missing():
    import no_such_package
"""
# It notes how it was run, and then gives the outcomes, the report and the status that a test has left for its tool.
SANITIZER = """#!/bin/sh
tool=${1#--tool=} report=${2#--log-file=} here=$(dirname "$0")
echo "$tool $PYTORCH_NO_CUDA_MEMORY_CACHING $*" >> "$here/calls"
cat "$here/$tool" > "$report"
cat "$here/$tool.jsonl" > "$(dirname "$report")/checks.jsonl"
exit "$(cat "$here/$tool.status")"
"""
CLEAN = "ERROR SUMMARY: 0 errors", 0


def collection(tmp_path, *arguments):
    argv = ["--out", str(tmp_path), "--minutes", "10", "--rehearse", *arguments]
    return Collection(parse(argv), argv)


@pytest.fixture
def time_runs_out(monkeypatch):
    """The supervisor's clock stands still until a condition holds, and then jumps past every deadline."""

    def when(condition):
        now = time.time()
        monkeypatch.setattr(Collection, "now", lambda self: now + 3600 * condition())

    return when


def test_it_refuses_to_resume_on_code_that_has_changed(tmp_path):
    def start(source):
        (tmp_path / "mine.py").write_text(source)
        script = "import sys; from tkernels.perf.collect import __main__ as m; m.schedule.collect = lambda _: 0; "
        command = [sys.executable, "-B", "-c", script + "sys.exit(m.main(sys.argv[1:]))", "--tiny"]
        command += ["--out", tmp_path / "out", "--module", tmp_path / "mine.py"]
        return subprocess.run(command, capture_output=True, text=True)

    assert [start(OPS).returncode for _ in range(2)] == [0, 0]
    edited = start(OPS.replace("out.copy_(x)", "out.copy_(x + 1)"))
    assert (edited.returncode, "the op a has changed" in edited.stderr) == (2, True)


def make_gpu(out, arguments, hidden, tmp_path):
    # A module that is None in sys.modules cannot be found or imported.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden!r}))")
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={out}", "MINUTES=10", f"ARGS=--tiny {arguments}"]
    command.append(f"WHEELS={tmp_path / 'no wheels'}")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.ecosystem
def test_it_collects_everything_and_resumes(tmp_path):
    out = tmp_path / "a folder"
    finished = make_gpu(out, "--op gather_nd --budget 2", ["plotly"], tmp_path)
    assert finished.returncode == 0, finished.stdout + finished.stderr + (out / "log.txt").read_text()
    assert "Tests: passed." in finished.stdout
    assert "Kernels: 2 passed; 1 kernel gave right results." in finished.stdout
    assert re.search(r"(?m)^Index pairs +[\d.]+x +2.00x", finished.stdout)
    files = list(out.iterdir())
    assert len(files) <= 9
    assert all(path.is_file() and path.stat().st_size < 2**24 for path in files)
    tuned = read_results(out / "tuned.json")
    assert [study.op for study in tuned.studies] == ["gather_nd"] * 2
    assert {row.group for row in tuned.rows} == {"workload", "sweep"}
    assert not any(row.bound for row in tuned.rows)
    assert len(table_files.read_table(*table_files.table_paths(out))) == 2
    if find_spec("plotly"):
        from tkernels.cli.report import report

        report([out], tmp_path / "page.html")
        assert (tmp_path / "page.html").read_text(encoding="utf-8").count('<details class="study"') == 2

    again = make_gpu(out, "--op gather_nd --budget 2", ["plotly"], tmp_path)
    assert "Tests: passed earlier." in again.stdout
    assert read_results(out / "tuned.json") == tuned
    if not tuned.is_gpu:
        with pytest.raises(ValueError, match="only measurements ship"):
            ship.ship(out)


@pytest.mark.ecosystem
def test_a_run_that_is_cut_short_keeps_the_order_and_the_next_goes_on(
    tmp_path, time_runs_out, monkeypatch, capsys, own_ops
):
    (tmp_path / "cut_ops.py").write_text(OPS)
    monkeypatch.setattr(checks, "run_tests", lambda *_, folder: deeper.append("tests"))
    for module, stage in ((checks, "sanitize"), (timings, "tune")):
        monkeypatch.setattr(module, stage, lambda *_, stage=stage: deeper.append(stage))
    deeper, steps = [], tmp_path / "steps"

    def run(cut_at):
        steps.write_text("")
        monkeypatch.setenv("TROUBLE", f"{cut_at}:hangs")
        time_runs_out(lambda: cut_at in steps.read_text())
        collecting = collection(tmp_path, "--module", str(tmp_path / "cut_ops.py"))
        collecting.processes = 1
        schedule.collect(collecting)
        assert collecting.problems == []
        return " ".join(dict.fromkeys(steps.read_text().split())), capsys.readouterr().out

    reached, said = run(cut_at="kernels:b")
    assert (reached, deeper) == ("kernels:a kernels:b", [])
    assert "Kernels: 1 passed, 1 cut off, 1 not run;" in said
    assert "Out of time: Kernels; Benchmark, default; Tests; compute-sanitizer; Tuning; Benchmark, tuned." in said

    reached, said = run(cut_at="default:b")
    assert (reached, deeper) == ("kernels:b kernels:c default:a default:b", [])
    assert "Benchmark, default: 1 rows, 0 failed; out of time." in said

    reached, said = run(cut_at="nowhere")
    assert (reached, deeper) == ("default:b default:c tuned:a tuned:b tuned:c", ["tests", "sanitize", "tune"])
    assert "Out of time" not in said


@pytest.mark.ecosystem
def test_it_outlives_a_crash_and_a_hang_and_does_without_optuna(tmp_path, monkeypatch):
    (tmp_path / "trouble.py").write_text(OPS)
    monkeypatch.setenv("TROUBLE", "kernels:a:crashes default:b:hangs default:c:crashes")
    out = tmp_path / "out"
    finished = make_gpu(out, f"--module {tmp_path}/trouble.py --stall-seconds 8", ["optuna", "pytest"], tmp_path)
    assert finished.returncode != 0
    assert "Kernels: 2 passed, 1 FAILED;" in finished.stdout
    assert "Tuning: skipped, because Optuna is not installed." in finished.stdout
    lost = "the process crashed or hung on it"
    failures = [(row.op, row.failure) for row in read_results(out / "default.json").rows]
    assert failures == [("b", lost), ("c", lost), ("a", None)]
    assert [row.failure for row in read_results(out / "tuned.json").rows] == [None] * 3


@pytest.mark.ecosystem
@pytest.mark.parametrize("hidden", ["optuna", "colorlog", "sqlalchemy", "alembic"])
def test_without_a_package_that_tuning_needs_its_tests_and_its_stage_skip(hidden):
    script = f"""
import sys
sys.modules[{hidden!r}] = None
import pytest
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/autotune"]))
"""
    finished = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, finished.stdout
    assert f"{hidden} is not installed" in finished.stdout.lower()


@pytest.mark.ecosystem
def test_tests_that_are_cut_off_keep_their_failures_and_resume(tmp_path, capsys, monkeypatch, time_runs_out):
    folder = tmp_path / "tests"
    folder.mkdir()
    (folder / "test_some.py").write_text(TESTS)
    (folder / "test_broken.py").write_text("import no_such_package")

    def is_hanging():
        noted = [(each.name.rpartition("::")[2], each.state) for each in outcomes.read(tmp_path / "checks.jsonl")]
        return ("test_hangs", "started") in noted

    time_runs_out(is_hanging)
    first = collection(tmp_path)
    first.processes = 1
    checks.run_tests(first, first.end, folder)
    schedule.summarize(first)
    said = capsys.readouterr().out
    assert "Tests: 1 passed, 2 FAILED, 1 cut off, 1 not run; out of time." in said
    assert "test_some.py::test_fails: AssertionError: the third row differs" in said
    assert "test_broken.py: ModuleNotFoundError: No module named 'no_such_package'" in said

    (folder / "test_broken.py").unlink()
    monkeypatch.setenv("MENDED", "yes")
    time_runs_out(lambda: False)
    second = collection(tmp_path)
    checks.run_tests(second, second.end, folder)
    assert "Tests: passed. 4 passed." in capsys.readouterr().out
    assert (second.problems, (folder / "runs").read_text()) == ([], "x")


@pytest.mark.ecosystem
def test_a_device_fault_fails_one_test_and_files_take_turns(tmp_path, capsys):
    folder = tmp_path / "tests"
    folder.mkdir()
    (folder / "test_first.py").write_text(FAULTING_TESTS)
    (folder / "test_last.py").write_text("import pytest\n@pytest.mark.on_device\ndef test_newest(): pass")
    collecting = collection(tmp_path)
    collecting.processes = 1
    checks.run_tests(collecting, collecting.end, folder)
    assert "Tests: 6 passed, 1 FAILED, 1 skipped." in capsys.readouterr().out
    (problem,) = collecting.problems
    assert problem.endswith("test_kernel[1]: RuntimeError: CUDA error: an illegal memory access was encountered")
    started = [each.name for each in outcomes.read(tmp_path / "checks.jsonl") if each.state == "started"]
    assert started[1].endswith("test_newest")


def test_an_outcome_that_was_half_written_costs_no_other(tmp_path):
    path = tmp_path / "checks.jsonl"
    outcomes.append(path, outcomes.CheckOutcome("first", "passed"), outcomes.CheckOutcome("second", "passed"))
    path.write_bytes(path.read_bytes()[:-9])
    outcomes.append(path, outcomes.CheckOutcome("third", "passed"))
    assert outcomes.left_to_do(path, ["first", "second", "third"]) == ["second"]


def test_what_failed_or_was_cut_off_twice_goes_last(tmp_path):
    histories = {"failed": ["started", "failed"], "hangs": ["started"] * 2, "cut off": ["started"], "new": ["selected"]}
    for name, states in histories.items():
        outcomes.append(tmp_path / "checks", *(outcomes.CheckOutcome(name, state) for state in states))
    assert outcomes.left_to_do(tmp_path / "checks", histories) == ["cut off", "new", "failed", "hangs"]


def test_every_op_has_a_workload_timed_before_any_has_two(tmp_path):
    ops = [workload.op for workload in collection(tmp_path).job.workloads("workload")]
    assert len(ops) > len(set(ops)) == len(set(ops[: len(set(ops))]))


def test_the_environment_does_not_move_the_results():
    environment = os.environ | {"OUT": "elsewhere", "MAKEFLAGS": ""}
    shown = subprocess.run(["make", "-n", "gpu"], cwd=ROOT, env=environment, capture_output=True, text=True).stdout
    assert '--out "out/gpu"' in shown


@pytest.fixture
def sanitized(tmp_path, monkeypatch, capsys):
    """Runs the stage with a made-up sanitizer, under which the first `reached` of the checks that are left pass."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "compute-sanitizer").write_text(SANITIZER)
    (folder / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def sanitize(memcheck=CLEAN, racecheck=CLEAN, synccheck=CLEAN, reached=2):
        (folder / "calls").write_text("")
        collecting = collection(tmp_path, "--op", "gather_nd")
        for tool, (report, status) in {"memcheck": memcheck, "racecheck": racecheck, "synccheck": synccheck}.items():
            (folder / tool).write_text("".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", report]))
            (folder / f"{tool}.status").write_text(str(status))
            (folder / f"{tool}.jsonl").write_text("")
            left = outcomes.left_to_do(collecting.job.checks, kernel_checks.checks_of(collecting.job, tool))
            outcomes.append(
                folder / f"{tool}.jsonl", *(outcomes.CheckOutcome(name, "passed") for name in left[:reached])
            )
        checks.sanitize(collecting, collecting.end)
        return capsys.readouterr().out, collecting.problems, sorted((folder / "calls").read_text().splitlines())

    return sanitize


def test_the_sanitizer_watches_uncached_memory_and_only_what_failed_is_run_again(sanitized):
    said, problems, calls = sanitized(memcheck=("Invalid __global__ read of size 16 bytes", 86))
    assert [call.split()[:2] for call in calls] == [["memcheck", "1"], ["racecheck", "1"], ["synccheck", "1"]]
    assert all(f"tkernels.perf.collect.stages {call.split()[0]}" in call for call in calls)
    assert problems == ["compute-sanitizer memcheck: Invalid __global__ read of size 16 bytes"]
    assert ("memcheck: 2 skipped; FAILED." in said, "racecheck: 2 passed." in said) == (True, True)
    said, problems, calls = sanitized()
    assert (len(calls), problems, "memcheck: 2 passed." in said) == (1, [], True)
    assert "passed earlier" in sanitized()[0]


def test_the_sanitizer_goes_on_where_it_stopped(sanitized):
    assert "memcheck: 1 passed, 1 not run; out of time." in sanitized(*[(CLEAN[0], 3)] * 3, reached=1)[0]
    assert "memcheck: 2 passed." in sanitized(reached=1)[0]


def test_a_sanitizer_that_could_not_check_has_not_passed(sanitized):
    said, problems, _ = sanitized(memcheck=("Error: Device not supported.", 1), racecheck=(CLEAN[0], 1))
    assert "memcheck: skipped, because it does not support this GPU." in said
    assert problems == ["compute-sanitizer racecheck: it ended with status 1; see the log"]
    assert len(sanitized()[2]) == 2


def made_up_run(*rows):
    date = "2026-01-01T00:00:00+00:00"
    return Results(device="Made up", is_gpu=True, versions={}, commit=None, date=date, copy_gb_per_s=3000, rows=[*rows])


def made_up_row(name, op, facts=(), **times):
    timings = {
        variant: Timing(device_us=us, device_spread_us=0, wall_us=us, wall_spread_us=0, rounds=5)
        for variant, us in times.items()
    }
    return Row(name=name, op=op, bytes_moved=150 * 10**6, target=2, timings=timings, facts=[*facts])


def test_a_speed_up_stands_beside_its_goal():
    run = made_up_run(made_up_row("made up", "cat", auto=80, torch=240, default=100, tuned=80))
    assert " ".join(summary.times_and_goals(run)[-1].split()) == "made up 3.00x 2.00x 100 us 2.00 80.0 us 1.60"


@pytest.mark.ecosystem
def test_shipping_keeps_the_untuned_rows_of_a_short_run_and_adds_the_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(ship, "RESULTS_FOLDER", tmp_path / "results")
    facts = [KernelFacts("kernel", "sm_90", 4, 32, 0, 0, 100, {}, {}, 0, 0)]
    untuned = made_up_row("Video", "cat", auto=9, torch=9), made_up_row("GAT scores", "index_select", auto=9, torch=9)
    made_up_run(*untuned).save(tmp_path / "default.json")
    made_up_run(made_up_row("GAT scores", "index_select", facts, auto=3, torch=9)).save(tmp_path / "tuned.json")
    assert "1.00 [1.00] memory" in "".join(ship.ship(tmp_path))
    rows = read_results(tmp_path / "results" / "made-up.json").rows
    assert [(row.name, row.speedup, bool(row.bound)) for row in rows] == [("Video", 1, False), ("GAT scores", 3, True)]


def write_wheel(folder, name, version, *needs):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        about += "".join(f"Requires-Dist: {need}\n" for need in needs)
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", about)
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")


@pytest.mark.ecosystem
def test_wheels_bring_what_the_machine_lacks_and_shadow_nothing_that_it_has(tmp_path, monkeypatch):
    index, folder, site = tmp_path / "index", tmp_path / "some wheels", tmp_path / "site"
    write_wheel(index, "tuner", "1.0", "colours", "numpy", "filelock")
    for name in ("colours", "numpy", "filelock", "runner"):
        write_wheel(index, name, "999.0")
    shutil.copy(next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")), index)
    project = (
        '[project]\ndependencies = ["torch>=2", "tuner", "Big_One"]\noptional-dependencies.test-runner = ["runner"]'
    )
    (tmp_path / "pyproject.toml").write_text(project)
    monkeypatch.setattr(wheels, "_PYPROJECT", tmp_path / "pyproject.toml")
    for name, value in {"NO_INDEX": "1", "FIND_LINKS": index, "CONFIG_FILE": os.devnull, "CONSTRAINT": ""}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))

    wheels.fetch(folder, "3.12", "x86_64", have=["big-one"])
    fetched = {path.name.partition("-")[0] for path in folder.glob("*.whl")}
    assert fetched == {"tuner", "colours", "filelock", "runner", "pip"}
    wheels.unpack(folder, site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"tuner", "colours", "runner"}


def test_installing_keeps_the_triton_that_torch_brought():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert [name for name, needs in extras.items() if "triton" in str(needs)] == ["triton"]
    assert "triton" not in str(project["dependencies"])


@pytest.mark.parametrize(("torch_brought_triton", "extras"), [(True, ["[test]"]), (False, ["[test]", "[triton]"])])
def test_make_installs_triton_only_beside_a_torch_that_brought_none(tmp_path, torch_brought_triton, extras):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(shutil.which("true" if torch_brought_triton else "false"))
    command = ["make", "--silent", f"VENV={tmp_path}", "INSTALL=echo", "STACK=", f"{tmp_path}/.test"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"--editable \.(\S*)", finished.stdout) == extras


@pytest.mark.ecosystem
@pytest.mark.parametrize("recorded", [("100", "300"), ("100",)])
def test_a_start_from_a_cache_counts_its_compiles(tmp_path, monkeypatch, capsys, recorded):
    """With one recorded length, nothing is known to vary, so the other lengths must compile."""
    monkeypatch.setattr(cache, "_RECORDED_LENGTHS", recorded)
    collecting = collection(tmp_path)
    cache.start_from_cache(collecting, collecting.end)
    ahead, at_run_time = map(int, re.search(r"(\d+) compiles ahead, and (\d+) on", capsys.readouterr().out).groups())
    assert ahead > 6
    assert bool(at_run_time) == bool(collecting.problems) == (len(recorded) == 1)
