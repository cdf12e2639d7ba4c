"""The study of one kernel, key and device, from its first trial to its verdict. Every kernel is tuned here."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tkernels.autotune.estimating.ranking import ESTIMATE_VERSION
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.workers import Failure, WorkerLost, has_lost_a_worker, may_not_recur
from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.storing.earlier import nearest_earlier
from tkernels.autotune.storing.summary import StudySummary, TrialSummary
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import ABSENT, Config, Space, Tunable, config_at
from tkernels.core.tables import lookup, table_files

if TYPE_CHECKING:
    from tkernels.autotune.storing.storages import Storage
    from tkernels.autotune.storing.studies import Progress, SharedStudy

DEFAULT_TIMEOUT = 60.0
JOURNAL_NAME = "studies.journal"
# Part of a measured study's name. Raise it when costs stop being comparable with those already stored.
STUDY_VERSION = 1
# Part of a study's name since it changed what `kernel_hash` and a library's keys mean. Older studies have none.
STUDY_FORMAT = 2

# A new worker takes seconds to start, so a key that has only ever lost them is given up.
_MOST_LOST_WORKERS = 3
# A claim outlasts compiling ahead, starting a worker, and the trial itself.
_TIMEOUTS_IN_A_CLAIM = 4
_POLL_SECONDS = 0.1


class Fatal(Exception):
    """A config has left this process unable to go on, as a device fault does. It counts as a death."""


def cheapest(ranked: Sequence[TrialSummary], default: Config, failed: Sequence[Config] = ()) -> Verdict:
    usual = next((trial.cost for trial in ranked if trial.config == default), None)
    return Verdict(best_config=ranked[0].config, best_cost=ranked[0].cost or 0.0, default_cost=usual)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What to tune, and how to put a cost on a config. The functions are those of a `Judge`.

    Attributes:
        space: The configs that are legal for this key: the kernel's space, or one `restricted` from it.
        default: The config that is tried first, and that the gain is stated over.
        measure: Takes a config and the best cost so far. It raises `Failure` to fail the config. Any other exception
            passes through `run_study`, and leaves the config untried unless it is `Fatal`.
        decide: Takes the trials that passed, cheapest first, the default, and the configs that failed.
        in_process: Whether configs run in this process, so that one is to blame if the process dies in its trial.
        released: A function to the `key` and the `kernel_hash` that a study of the first format has for this task.
            What it leaves out is as it is today, and a `kernel_hash` of None matches any.
        decides_anew: Whether to set aside a verdict that the study has stored.
    """

    kernel: Tunable
    key: Key
    device: str
    space: Space
    default: Config
    measure: Callable[[Config, float], float]
    decide: Callable[[Sequence[TrialSummary], Config, Sequence[Config]], Verdict] = cheapest
    begin: Callable[[], None] = lambda: None
    expect: Callable[[Sequence[Config]], None] = lambda configs: None
    guesses: int = 0
    kind: Literal["measured", "estimated"] = "measured"
    in_process: bool = True
    released: Callable[[], dict[str, Any]] = dict
    decides_anew: bool = False

    def __post_init__(self) -> None:
        for name, values in self.kernel.space.choices.items():
            if not all(value is None or value is ABSENT or isinstance(value, (int, float, str)) for value in values):
                raise ValueError(
                    f"a table can hold only numbers, strings, booleans and None, but {name} lists {values}"
                )
        if next(iter(self.space), None) is None:
            raise ValueError(f"no legal config was found in {self.space}")


def open_storage(location: str | None = None) -> AbstractContextManager["Storage"]:
    """A database by its URL or a journal by its path; by default the journal beside the tables."""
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

    Configs that the space has gained since are tried beyond that, up to `budget` more. No trial starts after
    `deadline`, by `time.monotonic`. A finished study calls none of the task's functions.
    """
    from tkernels.autotune.storing.studies import SharedStudy

    about = {
        "version": STUDY_VERSION if task.kind == "measured" else ESTIMATE_VERSION,
        "format": STUDY_FORMAT,
        "op": task.kernel.name,
        "key": task.key,
        "device": task.device,
        "kind": task.kind,
        "triton": lookup.triton_version(),
        "kernel_hash": task.kernel.kernel_hash,
    }
    study = SharedStudy(storage, task.space, about, partial(_continues, task, about))
    added = study.added()[:budget]
    budget = max(budget, len(study.inherited) + len(added)) if added else budget
    proposer = Proposer(task.space, budget, seed, [task.default, *added])
    budget = min(budget, proposer.size)
    summary = partial(
        StudySummary, op=task.kernel.name, key=task.key, device=task.device, kind=task.kind, default_config=task.default
    )
    try:
        progress = study.progress()
        verdict = None if task.decides_anew else study.verdict(len(progress.finished))
        if verdict is None or len(progress.finished) < budget:
            task.begin()
            proposer.learn_from(nearest_earlier(study, about))
            progress = _search(task, study, proposer, budget, deadline, timeout)
            if not progress.finished:
                return summary(trials=[]), None
            verdict = None if task.decides_anew else study.verdict(len(progress.finished))
            verdict = verdict or _decide(task, study, progress)
    except Failure as failure:
        return summary(trials=[*study.progress().finished.values()], failure=str(failure)), None
    rejected = verdict.rejected
    trials = [next((r for r in rejected if r.config == trial.config), trial) for trial in progress.finished.values()]
    found = summary(
        trials=trials,
        best_config=verdict.best_config,
        winner=verdict.winner,
        default_cost=verdict.default_cost,
        best_cost=verdict.best_cost,
        torch_cost=verdict.torch_cost,
    )
    return found, verdict


def _continues(task: Task, about: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether `other` is about the study that an earlier release made for this task."""
    if "format" in other:
        return False
    released = about | task.released() | {"format": None}
    return all(value is None or other[name] == value for name, value in released.items())


def _search(
    task: Task, study: "SharedStudy", proposer: Proposer, budget: int, deadline: float, timeout: float
) -> "Progress":
    lost_workers = 0
    while len((progress := study.progress()).finished) < budget and time.monotonic() < deadline:
        if lost_workers >= _MOST_LOST_WORKERS and not progress.ranked:
            break
        seconds, costs = _TIMEOUTS_IN_A_CLAIM * timeout, progress.costs
        try:
            point = study.claim(proposer, budget, seconds, task.in_process) if len(progress.taken) < budget else None
            if point is None:
                time.sleep(_POLL_SECONDS)  # Other workers have the last trials.
                continue
            upcoming = [point, *proposer.certain(progress.taken), *proposer.likely(costs, task.guesses)]
            task.expect([config_at(task.space, each) for each in upcoming])
            best = min((cost for cost in costs.values() if cost is not None), default=math.inf)
            cost = task.measure(config_at(task.space, point), best)
            if not 0 <= cost < math.inf:
                raise Failure(f"a cost of {cost}")
            study.finish(round(cost, 3))
        except Failure as failure:
            lost_workers += isinstance(failure, WorkerLost)
            study.finish(None, str(failure), has_died=isinstance(failure, WorkerLost))
        except Fatal as error:
            study.finish(None, str(error), has_died=True)
            raise
        finally:
            with suppress(Exception):  # The storage's error must not take the place of Ctrl-C.
                study.give_up()
    task.expect(())
    return progress


def _decide(task: Task, study: "SharedStudy", progress: "Progress") -> Verdict:
    if not progress.ranked:
        first = next(iter(progress.finished.values()))
        raise Failure(f"all {len(progress.finished)} configs failed; {keys.describe(first.config)}: {first.failure}")
    failed = [trial.config for trial in progress.finished.values() if trial.cost is None]
    verdict = task.decide(progress.ranked, task.default, failed)
    # If a rejection may have been the machine's fault, the next run decides again.
    causes = [trial.failure or "" for trial in verdict.rejected]
    if not any(may_not_recur(cause) or has_lost_a_worker(cause) for cause in causes):
        study.store_verdict(verdict, len(progress.finished))
    return verdict
