"""The host's share of a call, against a bare `torch.empty` and `kernel[grid](...)`.

With no GPU it runs on the stand-in driver, through Triton's real C launcher.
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
from tkernels.perf.against_autotune import empty_tables
from tkernels.perf.results import AUTO, Row, Timing
from tkernels.testing import execute
from tkernels.testing.standin.device import standin
from tkernels.triton.summary import CHECKS, Source

OPS = ("index_select", "bucketize")
_CALLS_PER_ROUND = 100


@device_function
def _bare_kernel(out_ptr: Value, source_ptr: Value, index_ptr: Value, count: Value, BLOCK: tl.constexpr) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + position, mask=position < count)
    tl.store(out_ptr + position, tl.load(source_ptr + index, mask=position < count), mask=position < count)


def _repeated(call: Callable[[], Any]) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(_CALLS_PER_ROUND):
            call()

    return calls


def _per_call(samples: Samples) -> Timing:
    each = [elapsed / _CALLS_PER_ROUND for elapsed in samples.wall_us]
    return Timing.of(Samples(each, each))


def host_rows(op: str, rounds: int) -> Iterator[Row]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    table, boundaries = torch.rand(1000, 4, device=device), torch.rand(255, device=device).sort().values
    # More lengths than there are plans, so each is new every time that it comes round.
    lengths = range(1000, 1000 + 4 * MAX_PLANS)
    indices = torch.zeros(lengths.stop, dtype=torch.int64, device=device)
    operand = indices if op == "index_select" else indices.float()
    operands = itertools.cycle([operand[:length] for length in lengths])

    def ours(operand: torch.Tensor) -> torch.Tensor:
        return tk.index_select(table, 0, operand) if op == "index_select" else tk.bucketize(operand, boundaries)

    def bare() -> None:
        out = torch.empty((1000, 4), dtype=table.dtype, device=device)
        _bare_kernel[(1,)](out, table, indices, 1000, BLOCK=1024, enable_fp_fusion=False)

    for kind, call in (("repeated", lambda: ours(operand)), ("new length", lambda: ours(next(operands)))):
        with nullcontext() if on_gpu else standin(real_launcher=True, records=False), tk.backend("triton"):
            samples = time_on_cpu({AUTO: _repeated(call), "bare": _repeated(bare)}, rounds)
        yield Row(
            name=f"{op}, host time, {kind}",
            op=op,
            group="host",
            shapes="on the GPU" if on_gpu else "on the stand-in driver",
            route="triton",
            timings={name: _per_call(taken) for name, taken in samples.items()},
        )


def _served_row(name: str, rounds: int, *, tuned_count: int, wrapped: bool = False) -> Row:
    """A config from a table, through `tkernels.triton`, against one from the cache of Triton's own autotuner."""
    import triton

    from tkernels.core.private.triton_internals import STAND_IN, TABLES, autotuner_run

    on_gpu = torch.cuda.is_available()
    table = torch.rand(1000, device="cuda" if on_gpu else "cpu")
    tensors = (torch.empty_like(table), table, torch.arange(1000, device=table.device))
    configs = [triton.Config({"BLOCK": block}) for block in (1024, 2048)]
    kernel = triton.autotune(configs, ["count"], do_bench=lambda launch, quantiles: 1.0)(_bare_kernel)
    calls = _repeated(lambda: kernel[(1,)](*tensors, 1000))

    def bare() -> None:
        with autotuner_run(TABLES, None), autotuner_run(STAND_IN, None):
            calls()

    with empty_tables(), _under_a_lock() if wrapped else nullcontext():
        with nullcontext() if on_gpu else execute(), tk.triton.enabled("tune"):
            kernel[(1,)](*tensors, tuned_count)
        with tk.triton.enabled("error") as summary:
            with nullcontext() if on_gpu else execute():
                kernel[(1,)](*tensors, 1000)
            with nullcontext() if on_gpu else standin(real_launcher=True, records=False):
                samples = time_on_cpu({AUTO: calls, "bare": bare}, rounds)
    (served,) = summary.kernels.values()
    if served.calls[Source.TRITON] or served.calls[CHECKS] != (tuned_count != 1000):
        raise RuntimeError(f"the calls did not get a {name}: {summary}")
    return Row(
        name=f"triton.autotune, host time, {name}",
        op="triton.autotune",
        group="host",
        shapes="on the GPU" if on_gpu else "on the stand-in driver",
        route="triton",
        timings={name: _per_call(taken) for name, taken in samples.items()},
    )


def _under_a_lock() -> AbstractContextManager[object]:
    """Wraps `Autotuner.run` as flash-linear-attention does."""
    import triton

    run, lock = triton.runtime.Autotuner.run, threading.RLock()

    def locked(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return run(tuner, *args, **kwargs)

    return mock.patch.object(triton.runtime.Autotuner, "run", locked)


def served_rows(rounds: int) -> Iterator[Row]:
    yield _served_row("stored config", rounds, tuned_count=1000)
    yield _served_row("checked config", rounds, tuned_count=999)
    yield _served_row("stored config under a library's wrapper", rounds, tuned_count=1000, wrapped=True)
