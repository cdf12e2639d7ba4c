"""One kernel and key's Optuna study, which any number of workers fill together and any later run resumes."""

import hashlib
import json
import os
import re
import socket
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from time import sleep, time
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.searching.sampler import ConfigSampler, quiet_optuna
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.space import ABSENT, Config, Point, Space, config_at, point_of

# A failure for lack of disk or memory says nothing about the config, so the next run tries it again. The
# assembler and the C compiler fail in their own words then, so any failure of theirs counts.
_SHORTAGE = re.compile(
    r"OSError|MemoryError|Errno|no space left|disk quota|file too large|file size limit|out of memory|"
    r"can(no|')t allocate|bad_alloc|output stream|PTXASError|CalledProcessError|cuobjdump",
    re.IGNORECASE,
)
KILLED = "its process died or hung while it ran"
# A worker samples in milliseconds. One that is waited for this long has died at it.
_POLL_SECONDS, _MOST_POLLS = 0.01, 1000

# The tokens of the claims that this process holds, on any thread. An earlier process may have had the same pid.
_held: set[str] = set()


@dataclass
class Progress:
    finished: dict[Point, TrialSummary] = field(default_factory=dict)
    busy: set[Point] = field(default_factory=set)

    @property
    def taken(self) -> set[Point]:
        return self.finished.keys() | self.busy

    @property
    def costs(self) -> dict[Point, float | None]:
        return {point: trial.cost for point, trial in self.finished.items()}

    @property
    def ranked(self) -> list[TrialSummary]:
        passed = [trial for trial in self.finished.values() if trial.cost is not None]
        return sorted(passed, key=lambda trial: trial.cost or 0.0)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _is_abandoned(claim: dict[str, Any]) -> bool:
    if time() > claim["until"]:
        return True
    if claim["host"] != socket.gethostname():
        return False
    return claim.get("token") not in _held if claim["pid"] == os.getpid() else not _is_running(claim["pid"])


def _outline(space: Space) -> dict[str, Any]:
    """A space as a study stores it. The list is text, as Optuna copies every study's attributes to find one."""
    choices = [[name, [value for value in values if value is not ABSENT]] for name, values in space.choices.items()]
    return {"choices": choices} | ({"listed": json.dumps(space.listed)} if space.listed else {})


def _has(outline: dict[str, Any], configs: list[Config]) -> list[bool]:
    if "listed" in outline:
        listed = {frozenset(config.items()) for config in json.loads(outline["listed"])}
        return [frozenset(config.items()) in listed for config in configs]
    choices = dict(outline["choices"])
    return [all(value in choices.get(name, ()) for name, value in config.items()) for config in configs]


def _name(about: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:12]
    key = keys.describe(dict(sorted(about["key"].items())))
    return f"{about['op']} {key}, {about['kind']} for {about['device']}"[:400] + f" ({digest})"


class SharedStudy:
    """A worker claims a config by asking for a trial. Trials are sampled in order, so each sees the claims before it.

    A trial that fails with no `failure` attribute is a claim that was given up, and says nothing about its config.
    Optuna lets no study change its choices, so an edited space gets a new one, which inherits the others' trials.
    """

    def __init__(self, storage: BaseStorage, space: Space, about: dict[str, Any]) -> None:
        self._storage, self._space = storage, space
        outline = _outline(space)
        name = self._name = _name(about | outline)
        try:
            self._id = storage.get_study_id_from_name(name)
        except KeyError:
            with quiet_optuna(), suppress(DuplicatedStudyError):
                created = storage.create_new_study([StudyDirection.MINIMIZE], name)
                storage.set_study_user_attr(created, "about", about | outline)
            self._id = storage.get_study_id_from_name(name)
        self._claim: int | None = None
        self._token = uuid.uuid4().hex
        # What each of the kernel's other studies is about, and of those, the ones that differ only in their space.
        self.relatives = {
            storage.get_study_id_from_name(study.study_name): study.user_attrs["about"]
            for study in storage.get_all_studies()
            if study.study_name != name and study.user_attrs.get("about", {}).get("op") == about["op"]
        }
        self._editions = {at: other for at, other in self.relatives.items() if about.items() <= other.items()}
        self.inherited: dict[Point, TrialSummary] = {}
        for at in self._editions:
            self.inherited |= self._read(at, self._inconclusive(at)).finished
        self._forgotten = self._inconclusive(self._id)

    def _inconclusive(self, study: int) -> set[int]:
        """The failed trials to try again. Where nothing ever passed, the machine was the likely cause."""
        trials = self._trials(study)
        has_passed = any(trial.state == TrialState.COMPLETE for trial in trials)
        failures = {trial.number: trial.user_attrs["failure"] for trial in trials if "failure" in trial.user_attrs}
        return {
            number
            for number, failure in failures.items()
            if not failure.startswith(KILLED) and (not has_passed or _SHORTAGE.search(failure))
        }

    def added(self) -> list[Config]:
        """The configs that the space has gained since this key was last tuned."""
        configs = list(self._space) if self._editions else []
        before = [_has(outline, configs) for at, outline in self._editions.items() if at < self._id]
        return [config for config, *had in zip(configs, *before, strict=True) if had and not any(had)]

    def _trials(self, study: int) -> list[FrozenTrial]:
        return self._storage.get_all_trials(study, deepcopy=False)

    def progress(self) -> Progress:
        progress = self._read(self._id, self._forgotten)
        progress.finished = self.inherited | progress.finished
        progress.busy -= progress.finished.keys()
        return progress

    def _read(self, study: int, forgotten: set[int]) -> Progress:
        progress = Progress()
        for trial in self._trials(study):
            claim, failure = trial.user_attrs.get("claim"), trial.user_attrs.get("failure")
            if claim is None or trial.number in forgotten or trial.params not in self._space:
                continue
            point = point_of(self._space, trial.params)
            if trial.state == TrialState.RUNNING:
                if not _is_abandoned(claim):
                    progress.busy.add(point)
                    continue
                failure = KILLED if claim.get("in_process") else None
                self._end(study, trial.number, None, failure)
            if trial.state == TrialState.COMPLETE or failure is not None:
                config = config_at(self._space, point)
                progress.finished.setdefault(point, TrialSummary(config=config, cost=trial.value, failure=failure))
        return progress

    def trials_of(self, relative: int) -> list[TrialSummary]:
        """Another study's results, in its own space."""
        verdict = self._storage.get_study_user_attrs(relative).get("verdict", {})
        wrong, inconclusive = [each["config"] for each in verdict.get("rejected", ())], self._inconclusive(relative)
        return [
            TrialSummary(config=trial.params, cost=None if trial.params in wrong else trial.value)
            for trial in self._trials(relative)
            if trial.state == TrialState.COMPLETE
            or ("failure" in trial.user_attrs and trial.number not in inconclusive)
        ]

    def claim(self, proposer: Proposer, budget: int, seconds: float, in_process: bool = False) -> Point | None:
        """The point that this worker is to try, or None if others have the last of the budget.

        It must then `finish` within `seconds`, or `give_up`. If it does neither, and the config ran `in_process`, the
        config is blamed and never tried again.
        """

        progress = Progress()
        sampler = ConfigSampler(proposer, lambda: (progress.costs, progress.busy))
        trial = optuna.Study(self._name, self._storage, sampler).ask()
        self._claim = trial.number
        self._wait_for_turn(trial.number)
        if len((progress := self.progress()).taken) < budget:
            with suppress(UpdateFinishedTrialError):  # Another worker tired of waiting for this one.
                point = sampler.suggest(trial)
                _held.add(self._token)
                owner = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
                trial.set_user_attr("claim", owner | {"until": time() + seconds, "in_process": in_process})
                return point
        self.give_up()
        return None

    def _wait_for_turn(self, number: int) -> None:
        def is_sampling(earlier: int) -> bool:
            trial = self._trials(self._id)[earlier]
            return trial.state == TrialState.RUNNING and "claim" not in trial.user_attrs

        for trial in self._trials(self._id)[:number]:
            polls = 0
            while trial.state == TrialState.RUNNING and is_sampling(trial.number):
                if (polls := polls + 1) > _MOST_POLLS:
                    self._end(self._id, trial.number, None, None)
                sleep(_POLL_SECONDS)

    def finish(self, cost: float | None, failure: str | None = None) -> None:
        if self._forgotten:  # The stored verdict may have been reached on as many trials, but on others.
            self._storage.set_study_user_attr(self._id, "verdict", {})
        self._release(cost, failure)

    def give_up(self) -> None:
        self._release(None, None)

    def _release(self, cost: float | None, failure: str | None) -> None:
        number, self._claim = self._claim, None
        if number is not None:
            self._end(self._id, number, cost, failure)
            _held.discard(self._token)

    def _end(self, study: int, number: int, cost: float | None, failure: str | None) -> None:
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study, number)
        with suppress(UpdateFinishedTrialError):  # Another worker took it for abandoned.
            if failure is not None:
                self._storage.set_trial_user_attr(trial_id, "failure", failure)
            state, values = (TrialState.FAIL, None) if cost is None else (TrialState.COMPLETE, [cost])
            self._storage.set_trial_state_values(trial_id, state, values)

    def verdict(self, trials: int) -> Verdict | None:
        """The stored verdict, if it was reached on this many trials and with the same configs pruned."""
        stored = dict(self._storage.get_study_user_attrs(self._id).get("verdict", {}))
        stored["rejected"] = [TrialSummary(**trial) for trial in stored.get("rejected", ())]
        is_alike = stored.pop("pruned", []) == self._pruned()
        return Verdict(**stored) if stored.pop("trials", None) == trials and is_alike else None

    def _pruned(self) -> list[int]:
        return [at for at, config in enumerate(self._space.listed or ()) if config not in self._space]

    def store_verdict(self, verdict: Verdict, trials: int) -> None:
        stored = {**asdict(verdict), "trials": trials, "pruned": self._pruned()}
        self._storage.set_study_user_attr(self._id, "verdict", stored)
