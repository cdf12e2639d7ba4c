"""Fresh interpreters, threads, forked workers and distributed ranks."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tkernels as tk

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
import tkernels as tk

x, rows = torch.arange(6.0).view(3, 2).requires_grad_(), torch.tensor([2, 2])
with tk.enabled():
    assert tk.cat([x, x]).shape == (6, 2)
    assert torch.ops.tkernels.gather_cat([x], [rows]).tolist() == [[4, 5]] * 2
    assert tk.reindex(rows[:1], rows, rows[:1])[2].tolist() == [2]
print(tk.explain(tk.cat, [x]).reason)
print([name for name in ("torch._dynamo", "optuna", "typer", "plotly", "sympy") if name in sys.modules])
"""


def python(*args, **variables):
    done = subprocess.run(
        [sys.executable, *args], env={**os.environ, **variables}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_import_is_light_and_needs_no_triton():
    done = python("-c", WITHOUT_TRITON)
    assert done.stdout.splitlines() == ["Triton is not installed", "[]"]


def test_a_job_under_the_stock_interpreter(tmp_path):
    job = Path(__file__).with_name("interpreted_job.py")
    variables = {"TRITON_INTERPRET": "1", "TKERNELS_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    done = python(job, tmp_path / "rendezvous", **variables, GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.split() == ["results", "errors", "threads", "workers", "ranks"]
    assert "Overriding" not in done.stderr


def test_threads_share_the_override_but_not_the_backend(device, kernels):
    table, together = torch.arange(64.0, device=device).view(16, 4), threading.Barrier(4)
    expected = table.tolist()

    def work(worker):
        with tk.backend("torch" if worker == 0 else "triton"):
            together.wait()
            for step in range(8):
                rows = torch.tensor([worker, step], device=device)
                for result in (tk.index_select(table, 0, rows), table[rows]):
                    assert result.tolist() == [expected[worker], expected[step]]

    with kernels() as launched, tk.enabled() as summary, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (len(launched), summary.served) == (48, {"index": 24})
    assert summary.passed_on["index", "the backend is torch"] == 8
