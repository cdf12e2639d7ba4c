"""What `tkernels run` says of compiles and launches."""

import re
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

import tkernels as tk
from tkernels.core.private.autotuner_internals import run_config
from tkernels.testing import execute, standin
from tkernels.triton.summary import ServingSummary, Work
from tkernels.triton.watching import watching


def tkernels(*args):
    return subprocess.run([sys.executable, "-m", "tkernels", *args], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        (lambda service: service.scale(1), "n is 1, and was an i32 that is no multiple of 16$"),
        (lambda service: service.scale(64), "n is an i32 that is a multiple of 16, and was an i32 that is no multiple"),
        (lambda service: service.scale(9, torch.ones(10)[1:]), "x is an unaligned pointer to fp32, and was an aligned"),
        (
            lambda service: service.plain[(1,)](*[torch.ones(9)] * 2, 9, 1.0, 64, num_warps=2),
            "BLOCK is 64, and was 128$",
        ),
        (lambda service: service.plain[(1,)](*[torch.ones(9)] * 2, 9, 1.0, 128), "num_warps is 4, and was 2$"),
        (lambda service: service.triple[(1,)](torch.ones(1)), "`tkernels compile` has put no variant of it in"),
    ],
)
def test_a_refused_compile_names_what_was_new(project, launch, cause):
    with project.recording() as service:
        service.scale(100)
    project.compile()

    summary = ServingSummary()
    with standin(), watching(summary, "error"):
        service = project.load()
        service.scale(100)
        assert not summary.has_refused_a_compile
        for _ in range(2):  # A refused compile must not reach the cache, or the next run would pass.
            with pytest.raises(RuntimeError, match=f"^service.* would be compiled at run time: {cause}"):
                launch(service)
    assert summary.has_refused_a_compile


def test_a_warning_names_an_edit_another_target_and_a_moved_folder(project, tmp_path, monkeypatch):
    with project.recording() as service:
        service.scale(100)
    project.compile()

    def warns(cause, target="sm_90"):
        with standin(target), watching(ServingSummary(), "warn"), pytest.warns(RuntimeWarning, match=cause):
            project.load().scale(100)

    warns("the target is sm80, and was sm90$", target="sm_80")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.cache.rename(tmp_path / "moved")))
    warns("the folder has been moved")
    project.edit("scale * tl.load", "2 * scale * tl.load")
    warns("its source is version")


def test_a_config_that_can_never_compile_is_not_refused(project):
    with standin(), watching(summary := ServingSummary(), "error"):
        tuner = project.load().tuned.fn
        with pytest.raises(Exception, match="static_assert"):
            run_config(
                tuner, tuner.configs[-1], (*[torch.ones(9)] * 2, None, 9, False), {"grid": (1,), "warmup": False}
            )
    assert not summary.has_refused_a_compile


def test_a_config_that_the_assembler_rejects_is_passed_over_without_a_compile(project):
    invalid = 'tl.inline_asm_elementwise("no.such.op $0, $1;", "=r,r", [at], tl.int32, False, 1)'
    project.edit("    tl.static_assert(BLOCK < 4096)\n", "")
    store = "tl.store(out + at, tl.load(x + at, at < n) + 1"
    project.edit(store, f"if BLOCK == 32:\n        at = {invalid}\n    {store}")
    project.edit("(32, 64, 128, 256, 512, 4096)", "(32, 64)")
    with project.recording() as service:
        service.increment(1000)
    assert "1 compiled, 1 that Triton rejects" in project.compile().output

    with standin() as gpu, watching(summary := ServingSummary(), "error"):
        project.load().increment(1000)
    assert [launch.arguments["BLOCK"] for launch in gpu.launches] == [64]
    assert "launches: 1; compiles: 0;" in str(summary)


def test_a_refused_compile_is_held_against_no_config(project, tuning_dir):
    with execute(), watching(ServingSummary(), "error"), tk.triton.enabled(on_miss="tune") as summary:
        service = project.load()
        with pytest.warns(RuntimeWarning, match="not tuned"), suppress(RuntimeError):
            service.increment(1000)
    assert (summary.studies, list(tuning_dir.glob("*.table.json"))) == ([], [])


def test_the_summary_counts_the_programs_launches_and_not_those_of_trials(project):
    with execute(), tk.triton.enabled(on_miss="tune") as summary, watching(summary, "allow"):
        service = project.load()
        for _ in range(3):
            service.scale(100)
            service.increment(1000)

    plain, tuned = (summary.kernels[f"service.{name}"].work.counts for name in ("plain", "tuned"))
    assert (plain[Work.LAUNCHES], plain[Work.COMPILES], plain[Work.TUNING_US]) == (3, 1, 0)
    assert (tuned[Work.LAUNCHES], tuned[Work.COMPILES] >= 5) == (3, True)
    assert min(plain[Work.COMPILING_US], tuned[Work.TUNING_US]) > 0
    assert re.search(r"service.plain\n  launches: 3; compiles: 1; compiling: [\d.]+ s; tuning: 0.0 s", str(summary))


@pytest.mark.ecosystem
def test_a_script_is_compiled_without_being_run_and_then_starts_with_no_compile(project, monkeypatch):
    project.edit('if __name__ == "__main__":\n    main()', 'print("it ran")\nmain()\ndef report(): pass')
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TRITON_CACHE_DIR", "recording-cache")
        recorded = tkernels("record", "--execute", "--", sys.executable, "service.py", "1000")
    assert "recorded 2 distinct launches of 2 Triton kernels in shapes.json" in recorded.stderr

    compiled = tkernels("compile", "--shapes", "shapes.json", "--target", "sm_90")
    assert (compiled.returncode, "it ran" in compiled.stdout) == (0, False), compiled.stdout + compiled.stderr

    # The shell hides the error, as a server that catches it would.
    run = ("run", "--execute", "--on-compile", "error", "--", "sh", "-c", '"$0" service.py $1; true', sys.executable)
    started, refused = tkernels(*run, "1000"), tkernels(*run, "1024")
    assert (started.returncode, started.stderr.count("launches: 1; compiles: 0;")) == (0, 2), started.stderr
    assert (refused.returncode, "n is an i32 that is a multiple of 16" in refused.stderr) == (1, True)


def test_a_kernel_that_inductor_has_stripped_is_still_counted(project):
    x = torch.ones(9)
    with standin() as gpu, watching(summary := ServingSummary(), "allow"):
        kernel = project.load().plain
        compiled = kernel.warmup(x, x, 9, 1.0, 128, grid=(1,))
        kernel.fn = None
        compiled[(1, 1, 1)](x, x, 9, 1.0, 128)
    assert summary.kernels["plain"].work.counts[Work.LAUNCHES] == len(gpu.launches) == 1
