"""`tkernels record` notes a program's launches, and `tkernels compile` leaves that program nothing to compile."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import tkernels as tk
from tkernels.autotune.recording import launches
from tkernels.autotune.recording.shapes_file import read_recording
from tkernels.testing import execute

RELEASED = Path(__file__).parents[2] / "released"


# Recording


def test_a_recording_holds_each_distinct_launch_and_no_data_or_path(project):
    with project.recording() as service:
        for n in (100, 100, 256):
            service.scale(n, torch.full((n + 1,), 12345.0)[1:])

    first, second = read_recording(project.shapes).launches
    assert (first.name, first.kwargs, first.options) == ("service:plain", {"BLOCK": 128}, {"num_warps": 2})
    assert first.args["x"] == {"tensor": "float32", "shape": [100], "offset": 1}
    assert (first.args["n"], second.args["n"], first.args["scale"]) == (100, 256, {"float": "0.5"})
    assert not any(text in project.shapes.read_text() for text in ("12345", "/", ".py"))


def test_a_program_with_a_new_length_at_every_step_gets_a_small_recording(project):
    with project.recording() as service:
        for n in range(1000, 3000):
            service.scale(n)
    recording = read_recording(project.shapes)
    lengths = [launch.args["n"] for launch in recording.launches]
    assert launches.ALL_KEPT < len(lengths) < 2 * launches.ALL_KEPT
    assert {n % 16 == 0 for n in lengths if n > 2048} == {True, False}
    assert not recording.cut_short


def test_a_recording_that_was_cut_short_says_so(project, monkeypatch):
    monkeypatch.setattr(launches, "MOST_KEPT", 2)
    with project.recording() as service:
        for n in (100, 200, 300):
            service.scale(n)
    assert "service.plain: a process recorded only the first" in project.compile().output


# Lengths


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_no_length_compiles_after_two_were_recorded(project, target):
    with project.recording() as service:
        service.scale(100)
        service.scale(300)
    assert "service.plain: 3 compiled" in project.compile(target=target).output
    assert "service.plain: 3 in the cache\nCompiled 0 " in project.compile(target=target).output

    with project.compiles(target) as (service, compiled):
        for n in (1, 5, 100, 4096):
            service.scale(n)
        assert compiled == []
        service.scale(100, torch.ones(100, dtype=torch.float16))
        assert compiled == ["plain"]


def test_integers_that_were_always_equal_go_together(project):
    with project.recording() as service:
        for a, c, seed in ((20, 30, 17), (40, 50, 99)):
            service.many[(1,)](torch.empty(1), a, a, c, c, 7, seed)
    assert "service.many: 9 compiled" in project.compile().output


def test_too_many_variants_leave_the_recorded_ones(project):
    with project.recording() as service:
        service.many[(1,)](torch.empty(1), 21, 22, 23, 24, 25, 0)
        service.many[(1,)](torch.empty(1), 32, 33, 34, 35, 36, 0)
    result = project.compile()
    assert result.exit_code == 0
    assert "2 compiled\nservice.many: 5 of its integers vary apart, which makes more than 81 variants" in result.output


def test_a_large_tensor_gets_rocms_other_code_and_takes_no_memory(project):
    with project.recording() as service:
        service.plain[(1,)](torch.empty(2**29 + 1), torch.empty(8), 8, 2.0, BLOCK=128)
    project.compile(target="gfx942")
    with project.compiles("gfx942") as (service, compiled):
        service.plain[(1,)](torch.empty(2**29 + 1), torch.empty(8), 8, 2.0, BLOCK=128)
        assert compiled == []
        service.plain[(1,)](torch.empty(8), torch.empty(8), 8, 2.0, BLOCK=128)
        assert compiled == ["plain"]


# Arguments and kernels of every kind


def test_descriptors_tuples_functions_and_a_factorys_kernel(project):
    def program(service):
        service.pass_all_kinds()
        service.triple[(1,)](torch.ones(1))
        service.plain.warmup(torch.float16, torch.float16, 64, 1.0, BLOCK=64, grid=(1,))

    with project.recording() as service:
        program(service)
    assert project.compile().exit_code == 0
    with project.compiles() as (service, compiled):
        program(service)
    assert compiled == []


def test_a_recording_outlives_an_edit(project):
    with project.recording() as service:
        service.scale(100)
    project.edit("def plain(out, x, n, scale, BLOCK", "def plain(out, n, x, BLOCK")
    project.edit("scale * tl.load", "3 * tl.load")
    assert project.compile().exit_code == 0
    with project.compiles() as (service, compiled):
        service.plain[(1,)](torch.empty(100), 100, torch.empty(100), BLOCK=128, num_warps=2)
    assert compiled == []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def plain(", "def renamed(", "not found: service has no plain once imported"),
        ("scale * tl.load", "unknown * tl.load", "a recorded launch does not compile"),
        ("n, scale, BLOCK", "n, scale, shift, BLOCK", "a recorded launch raises TypeError"),
        ("tl.store(out + at, scale *", "tl.static_assert(False); tl.store(out + at, scale *", "does not compile"),
    ],
)
def test_a_kernel_that_fails_is_named_and_the_rest_go_on(project, old, new, cause):
    with project.recording() as service:
        service.scale(100)
        service.triple[(1,)](torch.ones(1))
    project.edit(old, new)
    result = project.compile()
    (failure,) = [line for line in result.output.splitlines() if line.startswith("service.plain: FAILED")]
    assert (result.exit_code, cause in failure, project.count_compiled("times")) == (1, True, 1)


def test_a_kernel_that_no_name_leads_to_is_named(project):
    with project.recording() as service:
        service.with_factor(5)[(1,)](torch.ones(1))
    result = project.compile()
    assert result.exit_code == 1
    assert "service.with_factor.<locals>.times: FAILED: not found: a function makes it" in result.output


def test_a_heuristic_may_read_what_a_recording_lacks(project):
    project.edit('arguments["bias"] is not None', 'arguments["out"].data_ptr() == arguments["x"].data_ptr()')
    x = torch.ones(1000)
    with project.recording() as service:
        service.tuned[(1,)](x, x, None, 1000)
    project.compile()
    with project.compiles() as (service, compiled):
        service.tuned[(1,)](x, x, None, 1000)
    assert compiled == []


def test_a_heuristic_may_ask_whether_a_block_divides_the_length(project):
    project.edit('arguments["BLOCK"] > 100', 'arguments["n"] % 64 == 0')
    project.edit("(32, 64, 128, 256, 512, 4096)", "(32,)")
    with project.recording() as service:
        service.increment(100)
        service.increment(300)
    project.compile()
    with project.compiles() as (service, compiled):
        for n in (1, 33, 48, 640):
            service.increment(n)
    assert compiled == []


def test_a_parameter_that_is_gone_is_named(project):
    with project.recording() as service:
        service.scale(100)
    project.edit("n, scale, BLOCK: tl.constexpr):", "n, scale, BLOCK_SIZE: tl.constexpr = 8):")
    assert "it no longer has the parameter BLOCK; if that was renamed, record again" in project.compile().output


# Configs


def test_an_autotuner_that_a_wrapper_calls_gets_every_config(project):
    with project.recording() as service:
        service.tuned.run(*[torch.ones(9)] * 2, None, 1000, grid=(1,), warmup=False)
    assert "service.tuned: 5 compiled" in project.compile().output


def test_an_autotuner_that_no_global_holds_is_named(project):
    with project.recording() as service:
        tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], [])(service.plain)
        tuner[(1,)](*[torch.ones(9)] * 2, 9, 1.0)
    result = project.compile()
    assert (result.exit_code, "no global holds its autotuner" in result.output) == (1, True)


def test_with_no_table_every_config_is_compiled_through_the_decorators(project):
    with project.recording() as service:
        service.increment(2 * 10**6)
    result = project.compile()
    # Pruning drops the first config at this length, and a static assert the last.
    assert (result.exit_code, result.output.splitlines()[0]) == (0, "service.tuned: 4 compiled, 1 that Triton rejects")


def test_with_a_table_only_what_it_serves_and_checks_is_compiled(project, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TRITON_CACHE_DIR", str(tmp_path / "tuning-cache"))
        with execute(model="Z1"), tk.triton.enabled(on_miss="tune"):
            project.load().increment(1000)
    with project.recording() as service:
        service.increment(1000)

    # The winner and its witness, and the witness for the lengths at which pruning drops that one.
    assert "service.tuned: 3 compiled\n" in project.compile("--gpu", "Z1").output
    with project.compiles(model="Z1") as (service, compiled), tk.triton.enabled() as summary:
        for n in (1000, 1001, 70_001, 2_000_001):
            service.increment(n)
    assert (compiled, summary.kernels["service.tuned"].calls[:3]) == ([], [2, 2, 0])
    with pytest.raises(ValueError, match="no table is for the GPU 'Z2'; there are tables for: Z1"):
        project.compile("--gpu", "Z2")


# Ops


def compile_in_new_process():
    """Other tests leave our ops' kernels compiled in this one."""
    command = [sys.executable, "-m", "tkernels", "compile", "--shapes", "shapes.json", "--target", "sm_90"]
    return subprocess.run(command, capture_output=True, text=True)


def run_in_new_process(code):
    """Returns the names of the kernels that `code` had to compile."""
    program = f"""if True:
        import torch, triton, tkernels as tk
        names = []
        triton.knobs.compilation.listener = lambda *, src, cache_hit, **_: cache_hit or names.append(src.name)
        with tk.testing.standin(), tk.backend("triton"):
            {code}
        print(*names)
    """
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()


def test_ops_recorded_on_a_cpu_are_compiled_for_other_lengths(project):
    with tk.autotune.record(project.shapes):
        for n in (100, 300):
            torch.index_select(torch.ones(500, 64), 0, torch.arange(n))
            tk.factorize(torch.arange(n))
    assert compile_in_new_process().returncode == 0

    calls = "tk.index_select(torch.ones(500, 64), 0, torch.zeros(n).long()), tk.factorize(torch.arange(n))"
    code = f"[({calls}) for n in (1, 100, 4096, 300_001)]; tk.bucketize(torch.ones(9), torch.ones(3))"
    (compiled,) = run_in_new_process(code)
    assert "search" in compiled


def test_a_recording_of_the_first_format_compiles_its_keys(project):
    project.shapes.write_bytes((RELEASED / "31740e3" / "shapes.json").read_bytes())
    printed = compile_in_new_process().stdout
    assert "index_select: 1 compiled\nindex_select: only its keys were recorded" in printed
    assert "no op is named released_row_sums; give the file that declares it with --module" in printed


# The cache

# It imports no tkernels. Triton asks a real driver nothing more than this on the way to its cache.
WITH_A_BARE_DRIVER = """if True:
    import sys, torch, triton, service
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self): return 0
        def get_current_stream(self, device): return 0
        def get_current_target(self): return GPUTarget(*eval(sys.argv[1]))

    triton.runtime.driver.set_active(Driver())
    x = torch.empty(100)
    service.plain.warmup(x, x, 100, 0.5, BLOCK=128, num_warps=2, grid=(1,))
"""


@pytest.mark.parametrize(
    ("target", "as_a_driver_says"), [("sm_90", "'cuda', 90, 32"), ("gfx942", "'hip', 'gfx942', 64")]
)
def test_nothing_of_the_stand_in_enters_the_keys_or_the_files(project, tmp_path, target, as_a_driver_says):
    with project.recording() as service:
        service.scale(100)
    project.compile(target=target)
    ours = project.cache.rename(tmp_path / "ours")
    subprocess.run([sys.executable, "-c", WITH_A_BARE_DRIVER, as_a_driver_says], check=True)

    def files_in(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}

    our_files = files_in(ours)
    (note,) = [path for path in our_files if path.suffix == ".specialisation"]
    assert b"stand-in" not in our_files.pop(note)
    assert our_files == files_in(project.cache)
