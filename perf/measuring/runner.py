"""Measures one case: it checks the result of every contender, and then times them all in turns."""

import time
from collections.abc import Mapping
from functools import partial

import torch

from tkernels.autotune.estimating.on_paper import CHIPS
from tkernels.autotune.measuring.workers import one_line
from tkernels.bridge.explain import explain
from tkernels.core.context import backend
from tkernels.core.devices import Device, real_gpu
from tkernels.core.measuring.timers import Timer, time_on_cpu
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import lookup
from tkernels.perf.measuring.bounds import bound_of
from tkernels.perf.measuring.checking import check_case
from tkernels.perf.measuring.contenders import Contender, our_variant
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Row, Timing
from tkernels.perf.rivals.peers import peers_of
from tkernels.perf.workloads.cases import Case
from tkernels.testing import TARGETS, compile_for
from tkernels.testing.blanks import blank_copy_of

_FEWEST_ROUNDS = 5


def this_gpu() -> Device | None:
    """Return the current GPU, or None if there is no GPU or no Triton."""
    if HAS_TRITON and torch.cuda.is_available():
        return real_gpu(torch.cuda.current_device())
    return None


def measure(
    case: Case, *, rounds: int, target: str | None = "sm_90", with_compile: bool = False, seconds: float = 2.0
) -> Row:
    """Check and time a case. An error is not raised, but noted in the row's `failure`.

    Args:
        rounds: The most times that each contender is timed.
        target: With no GPU, the architecture that the row's compiled facts are for. None leaves the facts out.
        with_compile: Also time the baseline under `torch.compile`.
        seconds: There are fewer rounds if they would take longer than this.
    """
    row = row_for(case)
    try:
        _fill(row, case, rounds=rounds, target=target, with_compile=with_compile, seconds=seconds)
    except Exception as error:
        row.failure = describe_failure(error)
    return row


def row_for(case: Case) -> Row:
    """Return the case's row, with no measurements in it yet."""
    return Row(
        name=case.name,
        op=case.op,
        group=case.group,
        shapes=case.shapes,
        scale=case.scale,
        target=case.target,
        streams=case.streams,
    )


def _fill(row: Row, case: Case, *, rounds: int, target: str | None, with_compile: bool, seconds: float) -> None:
    gpu = this_gpu()

    # A case may call several ops. The bytes are those of all the calls, and the other fields describe the last.
    op_calls = case.op_calls()
    op, op_args = op_calls[-1]
    key = op.key(*op_args)
    row.is_users_op = not op.is_built_in
    row.bytes_moved = sum(called.bytes_moved(*args) for called, args in op_calls)
    row.flops = None if op.flops is None else int(op.flops(*op_args))
    row.default_config = op.default_for(key)
    with backend("auto"):
        row.route = explain(case.function, *case.args).route

    contenders = {AUTO: our_variant(case, AUTO), TORCH: Contender(partial(case.baseline, *case.args))}
    if gpu is not None:
        contenders[DEFAULT] = our_variant(case, DEFAULT)
        choice = lookup.choose(op, key, gpu.model, gpu.arch)
        if choice.source in ("measured", "nearest"):
            row.tuned_config = choice.config
            contenders[TUNED] = our_variant(case, TUNED)
    contenders |= peers_of(case, with_compile=with_compile)

    check_case(case, contenders, gpu)
    row.timings = _time_in_turns(contenders, rounds, seconds)

    arch = target if gpu is None else gpu.arch
    if HAS_TRITON and target is not None and arch in TARGETS:
        facts = compile_for(arch, op.kernels.run, *blank_copy_of(op_args))
        facts_by_kernel = {kernel.name: kernel for kernel in facts}  # A kernel may be launched more than once.
        row.facts = list(facts_by_kernel.values())


def _time_in_turns(contenders: Mapping[str, Contender], most_rounds: int, seconds: float) -> dict[str, Timing]:
    slowest_seconds = 0.0
    for contender in contenders.values():
        start = time.perf_counter()
        contender.call()
        slowest_seconds = max(slowest_seconds, time.perf_counter() - start)
    affordable_rounds = int(seconds / slowest_seconds / len(contenders))
    rounds = min(most_rounds, max(affordable_rounds, _FEWEST_ROUNDS))

    calls = {name: contender.call for name, contender in contenders.items()}
    return {name: Timing.of(samples) for name, samples in _timer()(calls, rounds).items()}


def _timer() -> Timer:
    gpu = this_gpu()
    return time_on_cpu if gpu is None else gpu.timer()


def check_kernels(case: Case) -> None:
    """Raise unless the kernels, with their default config, are right when launched, recorded and replayed."""
    check_case(case, {DEFAULT: our_variant(case, DEFAULT)}, this_gpu())


def add_bound(row: Row, case: Case, target: str) -> None:
    """Add the bound on paper: for this GPU if we have a model of its architecture, and otherwise for `target`.

    Counting the bound executes the kernels. A fault in one of them is noted in the row's `failure`.
    """
    if row.failure is not None:
        row.bound = None
        return
    gpu = this_gpu()
    try:
        if gpu is not None and gpu.arch in CHIPS:
            row.bound = bound_of(case, gpu.arch, gpu.model)
        else:
            row.bound = bound_of(case, target)
    except Exception as error:
        row.failure = describe_failure(error)


def copy_bandwidth() -> float:
    """Measure a copy that is far larger than the cache, in GB/s of reads plus writes."""
    if this_gpu() is None:
        device, size, rounds = "cpu", 2**27, _FEWEST_ROUNDS
    else:
        free_bytes, _ = torch.cuda.mem_get_info()
        device, size, rounds = "cuda", min(2**30, free_bytes // 4), 15
    source = torch.rand(size // torch.float32.itemsize, device=device)
    copy = torch.empty_like(source)
    samples = _timer()({"copy": lambda: copy.copy_(source)}, rounds)["copy"]
    return round(2 * source.nbytes / samples.device_median / 1e3, 1)


def describe_failure(error: BaseException) -> str:
    """Describe an error in one line. The message of a failed check explains itself, so it gets no prefix."""
    if not isinstance(error, AssertionError):
        return one_line(error)
    lines = str(error).strip().splitlines()
    return lines[0] if lines else ""
