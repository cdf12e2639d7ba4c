"""`tkernels.autotune.tune`, which runs a study for each op and key, and writes the winners to the user's table."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import torch

from tkernels.autotune.estimating.ranking import Estimator
from tkernels.autotune.measuring.judges import Judge
from tkernels.autotune.measuring.op_source import OpSource, stop_if_in_worker
from tkernels.autotune.measuring.timing import Measurer
from tkernels.autotune.reachable_keys import reachable
from tkernels.autotune.searching.search import check_budget
from tkernels.autotune.storing.entries import entry_of, store
from tkernels.autotune.storing.summary import StudySummary
from tkernels.autotune.studying import DEFAULT_TIMEOUT, JOURNAL_NAME, Task, open_storage, run_study
from tkernels.bridge.op import Op
from tkernels.bridge.registry import op_behind
from tkernels.core.declaration import Function
from tkernels.core.devices import placement, real_gpu
from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import table_files
from tkernels.testing.standin.device import check_target

__all__ = ["DEFAULT_TARGET", "DEFAULT_TIMEOUT", "JOURNAL_NAME", "tune"]

DEFAULT_TARGET = "sm_90"


def tune(
    jobs: Sequence[tuple[Function, Key]],
    *,
    budget: int,
    minutes: float | None = None,
    target: str | None = None,
    storage: str | None = None,
    modules: Sequence[str] = (),
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> Iterator[StudySummary]:
    """Tune each op and key in turn as the result is iterated, and write each to the user's table as it finishes.

    A key that cannot be tuned yields a summary with a `failure`, and the rest go on.

    Args:
        jobs: Pairs of an op and a key, the most important first. A function such as `tkernels.gather_nd` stands for
            the op that it runs on.
        budget: The most configs to time for one key, those of earlier runs and of other workers included.
        minutes: No trial starts after this long. The key in progress is decided on the trials that it has.
        target: Estimate for this architecture. The default is to measure on the GPU, or with none to use sm_90.
        storage: A database URL or a journal's path. By default, a journal beside the tables.
        modules: Files or modules for the workers to import first.
        seed: Seeds the inputs and the search.
        timeout: The seconds after which a config counts as hung.
    """
    stop_if_in_worker()
    check_budget(budget)
    _check_positive("minutes", minutes)
    _check_positive("timeout", timeout)
    if target is not None:
        check_target(target)
    if not HAS_TRITON:
        raise RuntimeError("tuning needs Triton, which is not installed; it is in the extra [triton]")
    ops_and_keys = [(_op_of(function), key) for function, key in jobs]

    # This is a generator of its own so that the checks above run at once, and not at the first iteration.
    def studies() -> Iterator[StudySummary]:
        deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
        with closing(_judge(target, seed, timeout)) as judge:
            _check_table(judge.device)
            with open_storage(storage) as opened:
                for op, key in ops_and_keys:
                    if time.monotonic() >= deadline:
                        return
                    try:
                        task = _task(judge, op, key, modules)
                    except Exception as error:  # The op's own functions may raise anything for a key from a file.
                        yield _failed_before_any_trial(judge, op, key, error)
                        continue

                    summary, verdict = run_study(
                        task, opened, budget=budget, seed=seed, deadline=deadline, timeout=timeout
                    )
                    if not summary.trials and summary.failure is None:  # Time ran out.
                        return
                    if verdict is not None:
                        store(entry_of(op, summary, verdict))
                    yield summary

    return studies()


def _op_of(function: Function) -> Op:
    op = op_behind(function)
    if op is None:
        raise TypeError(f"a job needs a function of tkernels, or one made by tkernels.op, not {function!r}")
    return op


def _check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value}")


def _check_table(device: str) -> None:
    """A table that is corrupt should stop the run now, and not when the first entry is to be stored."""
    path = table_files.table_path(table_files.user_folder(), device)
    if path.exists():
        table_files.read_table(path)


def _judge(target: str | None, seed: int, timeout: float) -> Judge:
    if target is not None:
        return Estimator(target, seed, timeout)
    if placement.on_cpu is not None and placement.on_cpu.is_gpu:  # A stand-in that acts as a GPU, on CPU tensors.
        return Measurer(placement.on_cpu, torch.device("cpu"), seed, timeout)
    if torch.cuda.is_available():
        index = torch.cuda.current_device()
        return Measurer(real_gpu(index), torch.device("cuda", index), seed, timeout)
    return Estimator(DEFAULT_TARGET, seed, timeout)


def _task(judge: Judge, op: Op, key: Key, modules: Sequence[str]) -> Task:
    key = reachable(op, key)
    return Task(
        kernel=op,
        key=key,
        device=judge.device,
        kind=judge.kind,
        default=op.default_for(key),
        space=judge.space_for(op, key),
        measure=judge.cost,
        decide=lambda ranked, default, failed: judge.decide(ranked, default),
        begin=lambda: judge.begin(OpSource.of(op, modules), key),
        expect=judge.expect,
        guesses=judge.guesses,
        in_process=False,
        # A built-in op continues its study of the first format whatever hash that has.
        released=lambda: {"kernel_hash": None if op.is_built_in else op.released_hash},
    )


def _failed_before_any_trial(judge: Judge, op: Op, key: Key, error: Exception) -> StudySummary:
    return StudySummary(
        op=op.name,
        key=key,
        device=judge.device,
        kind=judge.kind,
        trials=[],
        default_config={},
        failure=f"{type(error).__name__}: {error}",
    )
