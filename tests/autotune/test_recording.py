import json
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import torch
from typer.testing import CliRunner

import tkernels as tk
from tkernels import ops
from tkernels.autotune.recording.shapes_file import read_recording
from tkernels.cli import build_app
from tkernels.core.context import observers

PROGRAM = """
import os, sys
from sitecustomize import SETTING
assert "torch" not in sys.modules and os.environ["OWN_SITECUSTOMIZE"] == "ran"
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, at):
        return torch.bucketize(torch.rand(64), torch.tensor([0.5]))

for batch in torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=2, multiprocessing_context="fork"):
    torch.cat([batch, batch])
print(sys.argv[1:], flush=True)
os._exit(7)
"""


def calls_in(path):
    return [(usage.op, usage.calls) for usage in read_recording(path).shapes]


def record_command(*args):
    return CliRunner().invoke(build_app(), ["record", *map(str, args)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.json"


def test_tkernels_and_plain_torch_calls_count_once_each_costliest_first(path, device):
    x, index = torch.full((1000, 64), 12345.0, device=device), torch.arange(500, device=device)
    with tk.autotune.record(path):
        tk.factorize(index)
        for picks in (490, 500):
            assert torch.equal(tk.index_select(x, 0, index[:picks]), x[:picks])
        torch.index_select(x, 0, index)
        x[index]
        tk.explain(tk.factorize, index)
        thread = threading.Thread(target=torch.cat, args=[[x[:100], x[:100]]])
        thread.start()
        thread.join()
    assert calls_in(path) == [("index_select", 4), ("cat", 1), ("factorize", 1)]
    assert read_recording(path).shapes[0].key == ops.index_select.key(x, 0, index, False)
    assert read_recording(path).shapes[0].bytes_moved == (490 + 3 * 500) * (2 * 256 + 8)
    assert "12345" not in path.read_text()


def test_empty_and_bad_calls_are_left_out_and_the_file_outlives_an_error(path):
    def program():
        torch.cat([torch.ones(2), torch.ones(2)])
        torch.cat([torch.ones(0), torch.ones(0)])
        torch.cat([torch.ones(2), torch.ones(2, 2)])

    python_path = os.environ["PYTHONPATH"]
    with pytest.raises(RuntimeError, match="same number of dimensions"), tk.autotune.record(path):
        program()
    assert calls_in(path) == [("cat", 1)]
    assert (observers, os.environ["PYTHONPATH"]) == ([], python_path)


def test_a_later_recording_replaces_and_one_at_the_same_time_adds(path):
    for _ in range(2):
        with tk.autotune.record(path):
            tk.factorize(torch.arange(9))
    assert calls_in(path) == [("factorize", 1)]
    other_rank = tk.autotune.record(path)
    other_rank.__enter__()
    tk.factorize(torch.arange(9))
    with tk.autotune.record(path):
        other_rank.__exit__(None, None, None)
        tk.factorize(torch.arange(9))
    assert calls_in(path) == [("factorize", 2)]


def test_the_command_covers_ranks_and_loader_workers_and_keeps_arguments_and_exit_code(path, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['OWN_SITECUSTOMIZE'] = SETTING = 'ran'")
    for name in ("shapes", "perf", "autotune"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    # The second rank reaches torch by way of tkernels.
    ranks = '"$0" train.py "$@" & "$0" -c "import tkernels.ops, torch; torch.cat([torch.ones(64).long()] * 2)"; wait $!'
    arguments = ["--out", "a b", "--", "--help", "$HOME"]
    done = subprocess.run(
        [sys.executable, "-m", "tkernels", "record", "--", "sh", "-c", ranks, sys.executable, *arguments],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (7, f"{arguments}\n"), done.stderr
    assert calls_in(path) == [("cat", 7), ("bucketize", 6)]
    assert "recorded 13 calls" in done.stderr


def test_a_command_that_fails_before_any_call_keeps_the_last_recording(path):
    with tk.autotune.record(path):
        tk.factorize(torch.arange(9))
    assert record_command("--out", path, "--", "sh", "-c", "kill -TERM $$").exit_code == 128 + signal.SIGTERM
    assert "cannot run no-such-program" in str(record_command("--out", path, "--", "no-such-program").exception)
    assert calls_in(path) == [("factorize", 1)]


def test_a_hangup_goes_to_the_command_and_its_calls_are_saved(path):
    program = "import os, time, torch; torch.cat([torch.ones(9)] * 2); os.kill(os.getppid(), 1); time.sleep(60)"
    program = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {program}"
    assert record_command("--out", path, "--", sys.executable, "-c", program).exit_code == 128 + signal.SIGHUP
    assert calls_in(path) == [("cat", 1)]


def test_calls_made_while_the_disk_was_full_are_kept(path, capsys):
    x, limits = torch.rand(100, 16), resource.getrlimit(resource.RLIMIT_FSIZE)
    with tk.autotune.record(path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            for pieces in (2, 3, 2, 3):
                torch.cat([x] * pieces, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        torch.cat([x] * 4, 1)
    assert {usage.key["pieces"]: usage.calls for usage in read_recording(path).shapes} == {2: 2, 3: 2, 4: 1}
    assert capsys.readouterr().err.count("no room") == 1


def test_another_kind_of_file_is_not_overwritten_and_the_command_not_run(path, tmp_path):
    path.write_text(json.dumps({"learning_rate": 0.1}))
    result = record_command("--out", path, "--", "touch", tmp_path / "ran")
    assert "will not be overwritten" in str(result.exception)
    assert json.loads(path.read_text()) == {"learning_rate": 0.1}
    assert not (tmp_path / "ran").exists()


def test_an_option_is_never_taken_from_the_command(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tkernels", "record", "true", "--out", str(path)])
    assert "then --, then the command" in str(record_command(*sys.argv[2:]).exception)
