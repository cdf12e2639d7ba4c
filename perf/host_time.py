"""Measures the host's share of a GPU call: the time that the CPU spends before the kernel is queued.

Each row sets our path against a "bare" one that does the same launch without tkernels. With no GPU, both run on the
stand-in driver, which goes through Triton's real C launcher but launches nothing.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch

import tkernels as tk
from tkernels.core.dispatch import MAX_PLANS
from tkernels.core.measuring.timers import Samples, time_on_cpu
from tkernels.core.private.optional_triton import tl
from tkernels.language.definitions import Value, device_function
from tkernels.perf.measuring.empty_tables import empty_tables
from tkernels.perf.results import AUTO, Row, Timing
from tkernels.testing import execute
from tkernels.testing.standin.device import standin
from tkernels.triton.summary import CHECKS, Source

OPS = ("index_select", "bucketize")
BARE = "bare"
# One call is too short to time alone.
_CALLS_PER_ROUND = 100
_LENGTH = 1000


@device_function
def _bare_kernel(out_ptr: Value, source_ptr: Value, index_ptr: Value, count: Value, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + position, mask=position < count)
    tl.store(out_ptr + position, tl.load(source_ptr + index, mask=position < count), mask=position < count)


def host_rows(op: str, rounds: int) -> Iterator[Row]:
    """Time an op against a `torch.empty` and a plain launch: once at one length, and once at ever new lengths."""
    device = gpu_or_cpu()
    table = torch.rand(_LENGTH, 4, device=device)
    boundaries = torch.rand(255, device=device).sort().values

    # There are more lengths than remembered plans, so each length is new every time that it comes round.
    lengths = range(_LENGTH, _LENGTH + 4 * MAX_PLANS)
    indices = torch.zeros(lengths.stop, dtype=torch.int64, device=device)
    operand = indices if op == "index_select" else indices.float()
    operands = itertools.cycle([operand[:length] for length in lengths])

    def ours(operand: torch.Tensor) -> torch.Tensor:
        return tk.index_select(table, 0, operand) if op == "index_select" else tk.bucketize(operand, boundaries)

    def bare() -> None:
        out = torch.empty((_LENGTH, 4), dtype=table.dtype, device=device)
        _bare_kernel[(1,)](out, table, indices, _LENGTH, BLOCK=1024, enable_fp_fusion=False)

    calls = {"repeated": lambda: ours(operand), "new length": lambda: ours(next(operands))}
    for kind, call in calls.items():
        with _gpu_or_standin(), tk.backend("triton"):
            samples = time_on_cpu({AUTO: _repeated(call), BARE: _repeated(bare)}, rounds)
        yield _host_row(op, kind, samples)


def served_rows(rounds: int) -> Iterator[Row]:
    """Time another library's autotuned kernel with its config from our table, against one from Triton's own cache."""
    yield _served_row("stored config", rounds, tuned_length=_LENGTH)
    yield _served_row("checked config", rounds, tuned_length=_LENGTH - 1)
    with _autotuner_under_a_lock():
        row = _served_row("stored config under a library's wrapper", rounds, tuned_length=_LENGTH)
    yield row


def _served_row(kind: str, rounds: int, *, tuned_length: int) -> Row:
    """A config that was tuned at another length than the timed one is borrowed, so its first use checks it."""
    import triton

    from tkernels.core.private.triton_internals import STAND_IN, TABLES, autotuner_run

    table = torch.rand(_LENGTH, device=gpu_or_cpu())
    tensors = (torch.empty_like(table), table, torch.arange(_LENGTH, device=table.device))
    configs = [triton.Config({"BLOCK": block}) for block in (1024, 2048)]
    kernel = triton.autotune(configs, ["count"], do_bench=constant_time)(_bare_kernel)
    calls = _repeated(lambda: kernel[(1,)](*tensors, _LENGTH))

    def calls_without_our_hooks() -> None:
        with autotuner_run(TABLES, None), autotuner_run(STAND_IN, None):
            calls()

    with empty_tables():
        with gpu_or_executor(), tk.triton.enabled("tune"):
            kernel[(1,)](*tensors, tuned_length)
        with tk.triton.enabled("error") as summary:
            with gpu_or_executor():  # A check needs the kernel's real results.
                kernel[(1,)](*tensors, _LENGTH)
            with _gpu_or_standin():
                samples = time_on_cpu({AUTO: calls, BARE: calls_without_our_hooks}, rounds)

    (served,) = summary.kernels.values()
    expected_checks = 0 if tuned_length == _LENGTH else 1
    if served.calls[Source.TRITON] or served.calls[CHECKS] != expected_checks:
        raise RuntimeError(f"the calls did not get a {kind}: {summary}")
    return _host_row("triton.autotune", kind, samples)


def _autotuner_under_a_lock() -> AbstractContextManager[object]:
    """Wrap `Autotuner.run` in a lock, as flash-linear-attention does."""
    import triton

    run = triton.runtime.Autotuner.run
    lock = threading.RLock()

    def locked(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return run(tuner, *args, **kwargs)

    return mock.patch.object(triton.runtime.Autotuner, "run", locked)


def _repeated(call: Callable[[], Any]) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(_CALLS_PER_ROUND):
            call()

    return calls


def _host_row(op: str, kind: str, samples: dict[str, Samples]) -> Row:
    timings = {}
    for name, rounds in samples.items():
        timings[name] = Timing.on_host([round_us / _CALLS_PER_ROUND for round_us in rounds.wall_us])
    return Row(
        name=f"{op}, host time, {kind}",
        op=op,
        group="host",
        shapes="on the GPU" if torch.cuda.is_available() else "on the stand-in driver",
        route="triton",
        timings=timings,
    )


def constant_time(launch: Callable[[], object], quantiles: object) -> float:
    """A `do_bench` for `triton.autotune` that times nothing. It does not matter here which config wins."""
    return 1.0


def gpu_or_cpu() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def gpu_or_executor() -> AbstractContextManager[object]:
    """Return a context in which kernels compute their results."""
    return nullcontext() if torch.cuda.is_available() else execute()


def _gpu_or_standin() -> AbstractContextManager[object]:
    """Return a context in which a launch goes through Triton's real launcher."""
    return nullcontext() if torch.cuda.is_available() else standin(real_launcher=True, records=False)
