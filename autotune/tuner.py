"""From ops and keys to tuning tables."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch

from tkernels.autotune.estimating.ranking import Estimator
from tkernels.autotune.measuring.judges import Judge
from tkernels.autotune.measuring.portable import OpSource, stop_if_in_worker
from tkernels.autotune.measuring.timing import Measurer
from tkernels.autotune.reachable_keys import reachable
from tkernels.autotune.searching.search import check_budget
from tkernels.autotune.storing.entries import entry_of, store
from tkernels.autotune.storing.summary import StudySummary
from tkernels.autotune.studying import DEFAULT_TIMEOUT, JOURNAL_NAME, Task, open_storage, run_study
from tkernels.bridge.op import Op
from tkernels.core.devices import placement, real_gpu
from tkernels.core.keys import Key
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import table_files
from tkernels.testing.standin.device import check_target

__all__ = ["DEFAULT_TARGET", "DEFAULT_TIMEOUT", "JOURNAL_NAME", "tune"]

DEFAULT_TARGET = "sm_90"


def tune(
    jobs: Sequence[tuple[Op, Key]],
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
        jobs: The ops and keys, the most important first.
        budget: The most configs for one key, those of earlier runs and of other workers included.
        minutes: No trial starts after this long. The key in progress is settled on the trials that it has.
        target: Estimate for this architecture. By default the GPU measures, or with none sm_90 is estimated.
        storage: A database URL or a journal's path. By default, a journal beside the tables.
        modules: Files or modules for the workers to import first.
        seed: Seeds the inputs and the search.
        timeout: The seconds after which a config counts as hung.
    """
    stop_if_in_worker()
    check_budget(budget)
    for name, value in (("minutes", minutes), ("timeout", timeout)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a number above 0, not {value}")
    if target is not None:
        check_target(target)
    if not HAS_TRITON:
        raise RuntimeError("tuning needs Triton, which is not installed; it is in the extra [triton]")

    def studies() -> Iterator[StudySummary]:
        deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
        with closing(_judge(target, seed, timeout)) as judge:
            table = table_files.table_path(table_files.user_folder(), judge.device)
            if table.exists():
                table_files.read_table(table)  # A table that is corrupt should stop the run now, not at its end.
            with open_storage(storage) as opened:
                for op, key in jobs:
                    if time.monotonic() >= deadline:
                        return
                    try:
                        task = _task(judge, op, key, modules)
                    except Exception as error:  # The op's own functions, on a key that may come from a file.
                        unstarted = partial(StudySummary, op=op.name, key=key, trials=[], default_config={})
                        yield unstarted(
                            device=judge.device, kind=judge.kind, failure=f"{type(error).__name__}: {error}"
                        )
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


def _judge(target: str | None, seed: int, timeout: float) -> Judge:
    if target is None and placement.on_cpu is not None and placement.on_cpu.is_gpu:
        return Measurer(placement.on_cpu, torch.device("cpu"), seed, timeout)
    if target is None and torch.cuda.is_available():
        index = torch.cuda.current_device()
        return Measurer(real_gpu(index), torch.device("cuda", index), seed, timeout)
    return Estimator(target or DEFAULT_TARGET, seed, timeout)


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
        released=lambda: {"kernel_hash": None if op.is_built_in else op.released_hash},
    )
