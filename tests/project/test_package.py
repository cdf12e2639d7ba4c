"""The package as a whole: what importing it needs and loads, its backends, its build and `tkernels check`."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import tkernels as tk
from tkernels.core.context import current_backend
from tkernels.core.tables import table_files

ROOT = Path(__file__).parents[2]
EVERY_OP = """
from tkernels.core import keys
from tkernels.bridge.registry import registry
from tkernels.testing import assert_same
from tkernels.testing.check.function_check import ways_to_call
from tkernels.testing.check.oracle import Oracle
for op in registry.values():
    args = op.inputs(keys.shrink(op.examples[0], 2**11), torch.device("cpu"), 0)
    call = next(way for way in ways_to_call(op) if not way.is_override)
    Oracle(op, args).check_call(call) if op.mutated else assert_same(call(*args), op.reference(*args))
"""


def python(*args, cwd=None, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True, check=False)


def test_it_imports_lightly_and_works_without_triton():
    script = f"""
import sys
sys.modules["triton"] = None
import torch, tkernels as tk
loaded = {{"optuna", "plotly", "typer", "jinja2", "scipy", "numba", "pydantic", "torch._dynamo"}} & sys.modules.keys()
assert not loaded, loaded
{EVERY_OP}
with tk.backend("triton"):
    tk.factorize(torch.arange(3))
"""
    assert "cannot serve factorize: Triton is not installed" in python("-c", script).stderr.splitlines()[-1]


def test_it_imports_with_triton_where_there_is_no_fork():
    script = """
import concurrent.futures.thread, os, torch, triton
del os.register_at_fork
import tkernels, tkernels.cpu.threads, tkernels.triton.trials.launches
"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr


def test_every_kernel_runs_in_the_stock_interpreter():
    script = f"""
import torch, tkernels as tk
from triton.runtime.interpreter import GridExecutor
launches, run = [], GridExecutor.__call__
GridExecutor.__call__ = lambda self, *args, **kwargs: (launches.append(self), run(self, *args, **kwargs))
{EVERY_OP}
    assert launches, op
    launches.clear()
print("all ran")
tk.index_select(torch.ones(3), 0, torch.tensor([3]))
"""
    finished = python("-c", script, TRITON_INTERPRET="1", TKERNELS_BACKEND="triton")
    assert finished.stdout == "all ran\n", finished.stderr
    assert "IndexError: index out of range" in finished.stderr


def test_the_triton_backend_says_why_it_cannot_serve():
    with tk.backend("triton"), pytest.raises(RuntimeError, match=r"on cpu, not on a GPU; set TRITON_INTERPRET=1"):
        tk.cat([torch.ones(2)])


def test_the_backend_is_per_thread_and_per_task():
    seen = []

    async def task(name):
        with tk.backend(name):
            await asyncio.sleep(0)
            return current_backend()

    async def both():
        return await asyncio.gather(task("torch"), task("triton"))

    with tk.backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(current_backend()))
        thread.start()
        thread.join()
    assert seen == ["auto"]
    assert asyncio.run(both()) == ["torch", "triton"]


def test_a_wrong_backend_is_named():
    with pytest.raises(ValueError, match="not 'cuda'"), tk.backend("cuda"):
        pass
    finished = python("-m", "tkernels", "check", TKERNELS_BACKEND="cuda")
    assert finished.stderr == "tkernels: TKERNELS_BACKEND must be one of auto, triton, torch, not 'cuda'\n"


def test_tensors_on_two_devices_are_refused_before_any_launch(device, kernels):
    with kernels(must_launch=False) as launched, pytest.raises(RuntimeError, match=r"on one device.*meta"):
        tk.gather_cat([torch.ones(2, 2, device=device)], [torch.zeros(1, dtype=torch.int64, device="meta")])
    assert not launched


def test_a_clone_without_links_refuses_to_build(tmp_path):
    shutil.copy(ROOT / "setup.py", tmp_path)
    (tmp_path / "tkernels").mkdir()
    (tmp_path / "tkernels" / "shapes").write_text("../shapes")
    pytest.importorskip("setuptools")
    assert "tkernels/shapes must be a symbolic link" in python("setup.py", "--version", cwd=tmp_path).stderr


def test_only_measurements_ship():
    for path in table_files.table_paths(table_files.SHIPPED_FOLDER):
        assert {entry.kind for entry in table_files.read_table(path)} == {"measured"}


def test_check_passes_and_fails(tmp_path):
    guide = (ROOT / "examples" / "custom_kernel.py").read_text()
    (tmp_path / "broken.py").write_text(guide.replace("tl.store(", "tl.store(1 + "))
    passed = python(
        "-m", "tkernels", "check", "--op", "gather_nd", "--target", "sm_80", "--configs=1", TRITON_INTERPRET="1"
    )
    assert passed.returncode == 3, passed.stdout + passed.stderr
    assert "128 ok in part" in " ".join(passed.stdout.split())
    if not torch.cuda.is_available():
        failed = python("-m", "tkernels", "check", "--module", tmp_path / "broken.py")
        assert failed.returncode == 1
        assert "store out of bounds" in failed.stdout
