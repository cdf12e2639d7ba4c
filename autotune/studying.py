"""Runs the study of one kernel, key and device. Every kernel is tuned here, whether it is an op's or a library's.

1. Open. `run_study` finds the study in the storage, with the trials of earlier runs and of other processes.
2. Search. `_search` claims a config, measures it and stores its cost, until the budget is spent or the
   favourite of the earlier studies is confirmed.
3. Decide. `_decide` asks the task for a verdict on the trials, and stores that too.

The terms are defined in `__init__.py`. Modules that load Optuna are imported only when they are needed.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tkernels.autotune.estimating.ranking import ESTIMATE_VERSION
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.workers import Failure, Unfit, WorkerLost, has_lost_a_worker, may_not_recur
from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.storing.earlier import nearest_earlier
from tkernels.autotune.storing.progress import NO_STOP, EarlyStop, Progress, budget_used
from tkernels.autotune.storing.summary import StudySummary, TrialSummary
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import ABSENT, Config, Point, Space, Tunable, config_at
from tkernels.core.tables import lookup, table_files

if TYPE_CHECKING:
    from tkernels.autotune.storing.catalogue import About
    from tkernels.autotune.storing.storages import Storage
    from tkernels.autotune.storing.studies import SharedStudy

DEFAULT_TIMEOUT = 60.0
JOURNAL_NAME = "studies.journal"
# Part of a measured study's name. Raise it when new costs can no longer be compared with those already stored.
STUDY_VERSION = 1
# Part of every study's name. Studies of the first format lack it, and their hashes and keys mean other things.
STUDY_FORMAT = 2

# A new worker takes seconds to start, so a key is given up after it has lost this many and no config has passed.
_MOST_LOST_WORKERS = 3
# A trial's lease lasts this many timeouts. It must cover compiling, the worker's start and the run.
_TIMEOUTS_IN_A_LEASE = 4
_POLL_SECONDS = 0.1


class Fatal(Exception):
    """A config has left this process unable to go on, as a device fault does. It counts as if it had killed it."""


def cheapest(ranked: Sequence[TrialSummary], default: Config, failed: Sequence[Config] = ()) -> Verdict:
    """The simplest `Task.decide`: the cheapest trial wins."""
    best = ranked[0]
    default_cost = next((trial.cost for trial in ranked if trial.config == default), None)
    return Verdict(best_config=best.config, best_cost=best.cost or 0.0, default_cost=default_cost)


def _do_nothing(*args: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Task:
    """What to tune, and how to put a cost on a config. For an op, the functions come from a `Judge`.

    Attributes:
        space: The configs that are legal for this key. It is the kernel's space, or one `restricted` from it.
        default: The config that is tried first, and against which the gain is stated.
        measure: Takes a config and the best cost so far, and returns the config's cost. It raises `Failure` to fail the
            config, or `Unfit` if it does not compile or fit. Any other exception passes through `run_study`, and leaves
            the config untried unless it is `Fatal`.
        decide: Takes the trials that passed, cheapest first, then the default, and then the configs that failed.
        begin: Is called once, before the first call of `measure` or `decide`.
        expect: Is told the configs that are likely to be measured next, so that it can compile them ahead.
        guesses: How many configs to pass to `expect`, beyond those that are certain to be measured.
        in_process: Whether configs run in this process. If so, a config is blamed when the process dies in its trial.
        released: Returns the `key` and the `kernel_hash` that a study of the first format would have for this task.
            A field that it leaves out is the same in both formats, and a `kernel_hash` of None matches any.
        decides_anew: Whether to set aside a verdict that the study has stored.
    """

    kernel: Tunable
    key: Key
    device: str
    space: Space
    default: Config
    measure: Callable[[Config, float], float]
    decide: Callable[[Sequence[TrialSummary], Config, Sequence[Config]], Verdict] = cheapest
    begin: Callable[[], None] = _do_nothing
    expect: Callable[[Sequence[Config]], None] = _do_nothing
    guesses: int = 0
    kind: Literal["measured", "estimated"] = "measured"
    in_process: bool = True
    released: Callable[[], dict[str, Any]] = dict
    decides_anew: bool = False

    def __post_init__(self) -> None:
        for name, values in self.kernel.space.choices.items():
            if not all(map(_fits_in_a_table, values)):
                raise ValueError(
                    f"a table can hold only numbers, strings, booleans and None, but {name} lists {values}"
                )
        if next(iter(self.space), None) is None:
            raise ValueError(f"no legal config was found in {self.space}")


def _fits_in_a_table(value: object) -> bool:
    return value is None or value is ABSENT or isinstance(value, (int, float, str))


# 1. Open


def open_storage(location: str | None = None) -> AbstractContextManager["Storage"]:
    """Open a database by its URL, or a journal by its path. The default is the journal beside the tables."""
    from tkernels.autotune.storing import storages

    return storages.opened(location or str(table_files.user_folder() / JOURNAL_NAME))


def run_study(
    task: Task,
    storage: "Storage",
    *,
    budget: int,
    seed: int = 0,
    deadline: float = math.inf,
    timeout: float = DEFAULT_TIMEOUT,
) -> tuple[StudySummary, Verdict | None]:
    """Try configs until the study has `budget` of them, counting those of earlier runs and of other processes.

    Unfit configs do not count, up to the limit in `progress.py`. A study that stops early is finished for this budget,
    and goes on for a larger one.

    Configs that were added to the space since the last run are tried beyond that, up to `budget` more. No trial starts
    after `deadline`, which is by `time.monotonic`. A study that is already finished measures and decides nothing.

    The verdict is None if the study failed, or if time ran out before its first trial.
    """
    from tkernels.autotune.storing.studies import SharedStudy

    started = time.monotonic()
    about = _about(task)
    study = SharedStudy(storage, task.space, about, continues=partial(_is_first_format_study, task, about))
    finished_before = study.progress().finished
    summary, verdict = _finish_study(task, study, about, budget=budget, seed=seed, deadline=deadline, timeout=timeout)
    if study.progress().finished != finished_before:
        study.add_seconds(time.monotonic() - started)
    return replace(summary, seconds=study.seconds()), verdict


def _finish_study(
    task: Task, study: "SharedStudy", about: "About", *, budget: int, seed: int, deadline: float, timeout: float
) -> tuple[StudySummary, Verdict | None]:
    inherited = study.inherited
    added = study.added_configs()[:budget]
    with_added = budget_used(len(inherited.finished), len(inherited.unfit)) + len(added)
    if added:
        budget = max(budget, with_added)
    proposer = Proposer(task.space, budget, seed, first=[task.default, *added])
    if inherited.stop is not None and study.progress().stop is None:
        study.store_stop(inherited.stop._replace(after=max(inherited.stop.after, with_added)))

    search = partial(_search, task, study, proposer, budget=budget, deadline=deadline, timeout=timeout)
    try:
        progress = study.progress()
        verdict = _stored_verdict(task, study, progress)
        if verdict is None or not progress.is_finished(budget, proposer.size):
            task.begin()
            proposer.learn_from(nearest_earlier(study, about))
            progress = search()
            if not progress.finished:
                return _summary(task, trials=[]), None
            # Another process may have reached the verdict meanwhile.
            verdict = _stored_verdict(task, study, progress)

        if verdict is None and _has_stopped_early(progress, budget, proposer.size):
            verdict = _decide_if_undisputed(task, study, progress)
            if verdict is None:
                study.store_stop(NO_STOP)
                progress = search()
                verdict = _stored_verdict(task, study, progress)
        verdict = verdict or _decide(task, study, progress)
    except Failure as failure:
        trials = list(study.progress().finished.values())
        return _summary(task, trials, failure=str(failure)), None

    verdict = replace(verdict, budget_met=progress.budget_met(proposer.size))
    summary = _summary_with_verdict(task, progress, verdict)
    return replace(summary, is_cut_short=not progress.is_finished(budget, proposer.size)), verdict


def _about(task: Task) -> "About":
    """What identifies a task's study, apart from its space. The study's name is made from this."""
    return {
        "version": STUDY_VERSION if task.kind == "measured" else ESTIMATE_VERSION,
        "format": STUDY_FORMAT,
        "op": task.kernel.name,
        "key": task.key,
        "device": task.device,
        "kind": task.kind,
        "triton": lookup.triton_version(),
        "kernel_hash": task.kernel.kernel_hash,
    }


def _is_first_format_study(task: Task, about: "About", other: "About") -> bool:
    """Whether `other` describes the study that a release with the first format made for this task."""
    if "format" in other:
        return False
    expected = about | task.released()
    del expected["format"]
    return all(value is None or other[name] == value for name, value in expected.items())


def _stored_verdict(task: Task, study: "SharedStudy", progress: Progress) -> Verdict | None:
    return None if task.decides_anew else study.verdict(len(progress.finished))


# 2. Search


def _search(
    task: Task, study: "SharedStudy", proposer: Proposer, *, budget: int, deadline: float, timeout: float
) -> Progress:
    # Whoever resumes a study that was decided, or edits its space, is asking for more trials.
    may_stop_early = not study.was_ever_decided() and not study.inherited.finished
    lost_workers = 0
    while True:
        progress = study.progress()
        has_room = progress.has_room(budget, proposer.size)
        if may_stop_early and has_room and progress.stop is None and proposer.is_confirmed(progress.costs):
            _stop_early(study, budget)
            continue

        is_hopeless = lost_workers >= _MOST_LOST_WORKERS and not progress.ranked
        if progress.is_finished(budget, proposer.size) or time.monotonic() >= deadline or is_hopeless:
            break

        try:
            point = None
            if has_room:
                point = study.claim(proposer, budget, _TIMEOUTS_IN_A_LEASE * timeout, in_process=task.in_process)
            if point is None:
                time.sleep(_POLL_SECONDS)  # Other processes are running the last trials.
            else:
                study.finish(_measure(task, point, proposer, progress))
        except WorkerLost as failure:
            lost_workers += 1
            study.finish(None, str(failure), has_died=True)
        except Failure as failure:
            study.finish(None, str(failure), is_unfit=isinstance(failure, Unfit))
        except Fatal as error:
            study.finish(None, str(error), has_died=True)
            raise
        finally:
            # After any other exception, free the config for a later run. An error of the storage must not take the
            # place of that exception, which may be Ctrl-C.
            with suppress(Exception):
                study.give_up()

    task.expect(())
    return progress


def _stop_early(study: "SharedStudy", budget: int) -> None:
    """Let no more trials start. Another process may claim one as we do so, and the verdict must wait for that too."""
    while True:
        progress = study.progress()
        stop = EarlyStop(after=budget_used(len(progress.taken), len(progress.unfit)), budget=budget)
        if progress.stop is not None and (progress.stop.budget != budget or progress.stop.after >= stop.after):
            return
        study.store_stop(stop)


def _measure(task: Task, point: Point, proposer: Proposer, progress: Progress) -> float:
    costs = progress.costs
    upcoming = [point, *proposer.certain(progress.taken), *proposer.likely(costs, task.guesses)]
    task.expect([config_at(task.space, each) for each in upcoming])

    best_cost = min((cost for cost in costs.values() if cost is not None), default=math.inf)
    cost = task.measure(config_at(task.space, point), best_cost)
    if not 0 <= cost < math.inf:
        raise Failure(f"a cost of {cost}")
    return round(cost, 3)


# 3. Decide


def _has_stopped_early(progress: Progress, budget: int, size: int) -> bool:
    return progress.is_finished(budget, size) and not replace(progress, stop=None).is_finished(budget, size)


def _decide_if_undisputed(task: Task, study: "SharedStudy", progress: Progress) -> Verdict | None:
    """Return None at any sign of a wrong config. A vote on which are wrong needs all the voters of the full budget."""
    try:
        verdict = _ask_for_verdict(task, progress)
    except Failure:
        return None
    if verdict.rejected:
        return None
    study.store_verdict(verdict, len(progress.finished))
    return verdict


def _ask_for_verdict(task: Task, progress: Progress) -> Verdict:
    trials = list(progress.finished.values())
    if not progress.ranked:
        raise Failure(f"all {len(trials)} configs failed; {keys.describe(trials[0].config)}: {trials[0].failure}")

    failed = [trial.config for trial in trials if trial.cost is None]
    return task.decide(progress.ranked, task.default, failed)


def _decide(task: Task, study: "SharedStudy", progress: Progress) -> Verdict:
    verdict = _ask_for_verdict(task, progress)

    # If a rejection may have been the machine's fault, the verdict is not stored, so the next run decides again.
    causes = [trial.failure or "" for trial in verdict.rejected]
    if not any(may_not_recur(cause) or has_lost_a_worker(cause) for cause in causes):
        study.store_verdict(verdict, len(progress.finished))
    return verdict


def _summary(task: Task, trials: list[TrialSummary], *, failure: str | None = None) -> StudySummary:
    return StudySummary(
        op=task.kernel.name,
        key=task.key,
        device=task.device,
        kind=task.kind,
        trials=trials,
        default_config=task.default,
        failure=failure,
    )


def _summary_with_verdict(task: Task, progress: Progress, verdict: Verdict) -> StudySummary:
    # A config that the verdict has rejected is shown as failed, although its trial passed.
    trials = []
    for trial in progress.finished.values():
        rejections = [rejected for rejected in verdict.rejected if rejected.config == trial.config]
        trials.append(rejections[0] if rejections else trial)

    return replace(
        _summary(task, trials),
        best_config=verdict.best_config,
        winner=verdict.winner,
        default_cost=verdict.default_cost,
        best_cost=verdict.best_cost,
        torch_cost=verdict.torch_cost,
    )
