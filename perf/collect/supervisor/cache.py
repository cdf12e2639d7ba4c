"""The stage in which the real GPU starts from a cache that `tkernels compile` has built with the GPU hidden."""

import sys
import tempfile
from pathlib import Path

import torch

from tkernels.core.devices import real_gpu
from tkernels.perf.collect.supervisor.collection import Collection
from tkernels.testing import TARGETS

TITLE = "Compiled ahead"

_SERVICE = Path(__file__).resolve().parents[3] / "examples" / "service" / "serve.py"
_RECORDED_LENGTHS = ("100", "300")
_SERVED_LENGTHS = ("100", "1", "64", "333")
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def start_from_cache(collection: Collection, deadline: float) -> None:
    """Record the example service, compile it, run it at other lengths, and count what that run adds to the cache."""
    passed_earlier = collection.job.out / "compiled-ahead.txt"
    if passed_earlier.exists():
        collection.conclude(TITLE, passed_earlier.read_text(encoding="utf-8"), is_finished=True)
        return
    has_gpu = torch.cuda.is_available()
    target = real_gpu(0).arch if has_gpu else "sm_90"
    if target not in TARGETS:
        collection.skip(TITLE, f"tkernels compile has no target {target}")
        return

    with tempfile.TemporaryDirectory() as scratch:
        shapes = f"{scratch}/shapes.json"
        cache = Path(scratch, "cache")
        service = [*([] if has_gpu else ["--execute"]), "--", sys.executable, str(_SERVICE)]

        def passes(step: str, *options: str, **variables: str) -> bool:
            command = [sys.executable, "-m", "tkernels", step, *options]
            (status,) = collection.run([command], lambda: collection.is_past_grace(deadline), variables)
            if status != 0:
                collection.conclude(TITLE, f"tkernels {step} did not pass", is_finished=status is not None)
            if status:
                collection.problems.append(f"{TITLE}: tkernels {step} exited {status}; see the log")
            return status == 0

        compiling = ["--shapes", shapes, "--target", target, "--module", str(_SERVICE)]
        if not passes("record", "--out", shapes, *service, *_RECORDED_LENGTHS):
            return
        if not passes("compile", *compiling, TRITON_CACHE_DIR=str(cache), **_NO_GPU):
            return
        ahead = _count_kernels(cache)
        if not passes("run", "--on-compile", "warn", *service, *_SERVED_LENGTHS, TRITON_CACHE_DIR=str(cache)):
            return
        at_run_time = _count_kernels(cache) - ahead

    result = f"{ahead} compiles ahead, and {at_run_time} on {'the GPU' if has_gpu else 'the executor'}"
    collection.conclude(TITLE, result, is_finished=True)
    if at_run_time:
        collection.problems.append(f"{TITLE}: {result}; the log says what was new")
    else:
        passed_earlier.write_text(result, encoding="utf-8")


def _count_kernels(cache: Path) -> int:
    """Triton's own files are counted, so that the count does not rest on our hooks."""
    return len([*cache.glob("*/*.cubin"), *cache.glob("*/*.hsaco")])
