"""Measuring one case: every variant is checked, then all are timed in turns."""

import contextvars
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from tkernels.autotune.estimating.on_paper import CHIPS
from tkernels.autotune.measuring.workers import one_line
from tkernels.bridge.explain import explain
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry
from tkernels.core.context import backend, context_with
from tkernels.core.devices import Device, real_gpu
from tkernels.core.measuring.timers import Timer, time_on_cpu
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import lookup
from tkernels.perf.measuring.bounds import bound_of
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Row, Timing
from tkernels.perf.rivals.peers import Peer, peers_of
from tkernels.perf.workloads.cases import Case
from tkernels.testing import TARGETS, compile_for
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.running import blank_copy_of, poisoned_outputs
from tkernels.testing.comparing import assert_same, copy_of

_FEWEST_ROUNDS = 5
_OUR_VARIANTS: dict[str, dict[str, Any]] = {
    AUTO: {"backend": "auto"},
    DEFAULT: {"backend": "triton", "choose_config": lambda op, key: op.default_for(key)},
    TUNED: {"backend": "triton"},
}
# The second call with a signature records a replay. The third runs it, as every timed call will.
_CHECKED_CALLS = ("result", "second result", "third result")


def this_gpu() -> Device | None:
    return real_gpu(torch.cuda.current_device()) if HAS_TRITON and torch.cuda.is_available() else None


def _timer() -> Timer:
    gpu = this_gpu()
    return time_on_cpu if gpu is None else gpu.timer()


def copy_bandwidth() -> float:
    """GB/s, counting reads and writes, of a copy far larger than the cache."""
    on_gpu = this_gpu() is not None
    size = min(2**30, torch.cuda.mem_get_info()[0] // 4) if on_gpu else 2**27
    source = torch.rand(size // 4, device="cuda" if on_gpu else "cpu")
    copy = torch.empty_like(source)
    samples = _timer()({"copy": lambda: copy.copy_(source)}, 15 if on_gpu else _FEWEST_ROUNDS)["copy"]
    return round(2 * source.nbytes / samples.device_median / 1e3, 1)


def _variant(case: Case, name: str) -> Callable[[], Any]:
    """The call in a context made once, so that choosing the backend is not timed."""
    with context_with(**_OUR_VARIANTS[name]):
        return partial(contextvars.copy_context().run, case.function, *case.args)


def _check_against_baseline(op: Op, case: Case, contenders: dict[str, Peer], gpu: Device | None) -> None:
    expected = case.baseline(*case.args)
    for name, contender in contenders.items():
        for call in _CHECKED_CALLS if name in _OUR_VARIANTS else _CHECKED_CALLS[:1]:
            with nullcontext() if gpu is None else poisoned_outputs(gpu):
                assert_same(*contender.comparable(contender.call(), expected), op.tolerance, f"the {call} of {name}")


def _check_against_declaration(op: Op, case: Case, variants: list[str], gpu: Device | None) -> None:
    """A user's op may write in place, or have a `verify` of its own, so each call gets a copy of the arguments."""
    oracle = Oracle(op, case.args)
    for name in variants:
        for _ in _CHECKED_CALLS:
            args = copy_of(case.args)
            with context_with(**_OUR_VARIANTS[name]), nullcontext() if gpu is None else poisoned_outputs(gpu):
                result = op.apply(*args)
            oracle.assert_right(result, args)


def _check(op: Op, case: Case, contenders: dict[str, Peer]) -> None:
    if case.function == op.apply:
        _check_against_declaration(op, case, [name for name in contenders if name in _OUR_VARIANTS], this_gpu())
    else:
        _check_against_baseline(op, case, contenders, this_gpu())


def check_kernels(case: Case) -> None:
    """Raise unless the kernels, with their default config, are right when launched, recorded and replayed."""
    _check(registry[case.op], case, {DEFAULT: Peer(_variant(case, DEFAULT))})


def _fill(row: Row, case: Case, rounds: int, target: str | None, with_compile: bool, seconds: float) -> None:
    gpu, op_calls = this_gpu(), case.op_calls()
    op, op_args = op_calls[-1]
    key = op.key(*op_args)
    row.bytes_moved = sum(called.bytes_moved(*args) for called, args in op_calls)
    row.flops = None if op.flops is None else int(op.flops(*op_args))
    row.default_config = op.default_for(key)
    with backend("auto"):
        row.route = explain(case.function, *case.args).route

    contenders = {AUTO: Peer(_variant(case, AUTO)), TORCH: Peer(partial(case.baseline, *case.args))}
    if gpu is not None:
        contenders[DEFAULT] = Peer(_variant(case, DEFAULT))
        choice = lookup.choose(op, key, gpu.model, gpu.arch)
        if choice.source in ("measured", "nearest"):
            row.tuned_config = choice.config
            contenders[TUNED] = Peer(_variant(case, TUNED))
    contenders |= peers_of(case, with_compile)

    _check(op, case, contenders)
    slowest = 0.0
    for contender in contenders.values():
        start = time.perf_counter()
        contender.call()
        slowest = max(slowest, time.perf_counter() - start)
    rounds = max(min(rounds, int(seconds / slowest / len(contenders))), min(rounds, _FEWEST_ROUNDS))
    samples = _timer()({name: contender.call for name, contender in contenders.items()}, rounds)
    row.timings = {name: Timing.of(taken) for name, taken in samples.items()}

    arch = target if gpu is None else gpu.arch
    if HAS_TRITON and target is not None and arch in TARGETS:
        facts = compile_for(arch, op.kernels.run, *blank_copy_of(op_args))
        row.facts = list({kernel.name: kernel for kernel in facts}.values())


def row_for(case: Case) -> Row:
    return Row(
        name=case.name,
        op=case.op,
        group=case.group,
        shapes=case.shapes,
        scale=case.scale,
        target=case.target,
        streams=case.streams,
    )


def describe_failure(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return lines[0] if isinstance(error, AssertionError) else one_line(error)


def measure(
    case: Case, *, rounds: int, target: str | None = "sm_90", with_compile: bool = False, seconds: float = 2.0
) -> Row:
    """Time up to `rounds` rounds, fewer where they would take over `seconds`. A failure is noted in the row.

    With no GPU the compiled facts are for `target`. None leaves them out.
    """
    row = row_for(case)
    try:
        _fill(row, case, rounds, target, with_compile, seconds)
    except Exception as error:
        row.failure = describe_failure(error)
    return row


def add_bound(row: Row, case: Case, target: str) -> None:
    """For this GPU where there is a model of it, and else for `target`. A fault in a kernel is noted in the row."""
    gpu = this_gpu()
    where = (gpu.arch, gpu.model) if gpu is not None and gpu.arch in CHIPS else (target,)
    try:
        row.bound = bound_of(case, *where) if row.failure is None else None
    except Exception as error:
        row.failure = describe_failure(error)
