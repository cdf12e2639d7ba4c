"""One kernel and key's Optuna study, which any number of workers fill together and any later run resumes."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from time import sleep
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.workers import may_not_recur
from tkernels.autotune.searching.proposals import Proposer
from tkernels.autotune.searching.sampler import ConfigSampler, quiet_optuna
from tkernels.autotune.storing import leases
from tkernels.autotune.storing.catalogue import About
from tkernels.autotune.storing.storages import Storage
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.space import ABSENT, Config, Point, Space, config_at, point_of

KILLED = "its process died or hung while it ran"
# One death may come from outside, as from a scheduler. A config is banned at the second.
_DEATHS_TO_BAN = 2
# A worker samples in milliseconds. One on another machine that is waited for this long has died at it.
_POLL_SECONDS, _MOST_POLLS = 0.01, 1000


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


def _has_died(trial: FrozenTrial) -> bool:
    return "died" in trial.user_attrs or trial.user_attrs.get("failure", "").startswith(KILLED)


def _config_text(trial: FrozenTrial) -> str:
    return json.dumps(trial.params, sort_keys=True)


def _banned(trials: list[FrozenTrial]) -> set[str]:
    deaths = Counter(_config_text(trial) for trial in trials if _has_died(trial))
    return {config for config, count in deaths.items() if count >= _DEATHS_TO_BAN}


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


def _id_of_study(storage: BaseStorage, name: str, may_exist: bool) -> int:
    """It is made if need be. To look a name up, Optuna's journal goes through every study."""
    if may_exist:
        with suppress(KeyError):
            return storage.get_study_id_from_name(name)
    with quiet_optuna(), suppress(DuplicatedStudyError):
        return storage.create_new_study([StudyDirection.MINIMIZE], name)
    return storage.get_study_id_from_name(name)


class SharedStudy:
    """A worker claims a config by asking for a trial. Trials are sampled in order, so each sees the claims before it.

    A trial's attributes are its `owner` from the start, its `claim` once it has a config, its `failure`, and `died` if
    it cost a process its life. One that fails with no `failure` was given up, and its config is free again.

    Optuna lets no study change its choices, so an edited space gets a new one, which inherits the others' trials. So
    does one that `continues` a study of an older format.
    """

    def __init__(
        self, opened: Storage, space: Space, about: About, continues: Callable[[About], bool] = lambda other: False
    ) -> None:
        storage = self._storage = opened.optuna
        self._space = space
        outline = _outline(space)
        name = self._name = _name(about | outline)
        catalogue = opened.catalogue
        catalogue.catch_up(storage)
        self._id = _id_of_study(storage, name, may_exist=name in catalogue.names)
        if "about" not in storage.get_study_user_attrs(self._id):
            storage.set_study_user_attr(self._id, "about", about | outline)
        # The id of the trial in hand, and the lease on it.
        self._claim: tuple[int, leases.Lease] | None = None
        # What each of the kernel's other studies is about, and of those, the ones that this one inherits from.
        catalogue.catch_up(storage, up_to=self._id)
        self.relatives = {at: other for at, other in catalogue.by_kernel[about["op"]].items() if at != self._id}
        self._editions = {
            at: other for at, other in self.relatives.items() if about.items() <= other.items() or continues(other)
        }
        self.inherited: dict[Point, TrialSummary] = {}
        for at in self._editions:
            self.inherited |= self._read(at, self._inconclusive(at)).finished
        self._forgotten = self._inconclusive(self._id)

    def _inconclusive(self, study: int) -> set[int]:
        """The failed trials to try again. Where nothing ever passed, the machine was the likely cause."""
        trials = self._trials(study)
        has_passed, banned = any(trial.state == TrialState.COMPLETE for trial in trials), _banned(trials)

        def is_inconclusive(trial: FrozenTrial) -> bool:
            if _has_died(trial):
                return _config_text(trial) not in banned
            return not has_passed or may_not_recur(trial.user_attrs["failure"])

        return {trial.number for trial in trials if "failure" in trial.user_attrs and is_inconclusive(trial)}

    def added(self) -> list[Config]:
        """The configs that the space has gained since this key was last tuned."""
        configs = list(self._space) if self._editions else []
        before = [_has(outline, configs) for at, outline in self._editions.items() if at < self._id]
        return [config for config, *had in zip(configs, *before, strict=True) if had and not any(had)]

    def _trials(self, study: int) -> list[FrozenTrial]:
        try:
            return self._storage.get_all_trials(study, deepcopy=False)
        except KeyError:  # It has been deleted.
            return []

    def progress(self) -> Progress:
        progress = self._read(self._id, self._forgotten)
        progress.finished = self.inherited | progress.finished
        progress.busy -= progress.finished.keys()
        return progress

    def _end_abandoned(self, study: int) -> None:
        """End the trials whose workers have gone. Only a config that ran in its worker's process is blamed."""
        for trial in self._trials(study):
            claim = trial.user_attrs.get("claim")
            holder = claim or trial.user_attrs.get("owner")
            if trial.state == TrialState.RUNNING and holder and (state := leases.state_of(holder)) != "held":
                has_died = state == "lost" and holder.get("in_process") and "given_up" not in trial.user_attrs
                self._end(self._trial_id(study, trial), None, {"died": True} if has_died else {})

    def _read(self, study: int, forgotten: set[int]) -> Progress:
        self._end_abandoned(study)
        progress, trials = Progress(), self._trials(study)
        banned = _banned(trials)
        for trial in trials:
            if "claim" not in trial.user_attrs or trial.number in forgotten or trial.params not in self._space:
                continue
            point, failure = point_of(self._space, trial.params), trial.user_attrs.get("failure")
            if failure is None and _has_died(trial) and _config_text(trial) in banned:
                failure = f"{KILLED}, twice"
            if trial.state == TrialState.RUNNING:
                progress.busy.add(point)
            elif trial.state == TrialState.COMPLETE or failure is not None:
                config = config_at(self._space, point)
                progress.finished.setdefault(point, TrialSummary(config=config, cost=trial.value, failure=failure))
        return progress

    def trials_of(self, relative: int) -> list[TrialSummary]:
        """Another study's results, in its own space."""
        if not self._trials(relative):
            return []
        verdict = self._storage.get_study_user_attrs(relative).get("verdict", {})
        wrong, inconclusive = [each["config"] for each in verdict.get("rejected", ())], self._inconclusive(relative)
        return [
            TrialSummary(config=trial.params, cost=None if trial.params in wrong else trial.value)
            for trial in self._trials(relative)
            if trial.state == TrialState.COMPLETE
            or ("failure" in trial.user_attrs and trial.number not in inconclusive)
        ]

    @cached_property
    def _for_sampling(self) -> tuple[optuna.Study, BaseStorage]:
        """Optuna puts a cache before a database, which must see the making of each trial that it samples."""
        storage = optuna.storages.get_storage(self._storage)
        return optuna.Study(self._name, storage, optuna.samplers.RandomSampler()), storage

    def claim(self, proposer: Proposer, budget: int, seconds: float, in_process: bool = False) -> Point | None:
        """The point that this worker is to try, or None if others have the last of the budget.

        It must then `finish` within `seconds`, and in any case `give_up`. `in_process` says that the config will run
        in this process, and so may be what kills it.
        """
        progress = Progress()
        study, storage = self._for_sampling
        sampler = study.sampler = ConfigSampler(proposer, lambda: (progress.costs, progress.busy))
        # The trial is made with its owner, so that others can tell at once if that dies before it has a config.
        lease = leases.Lease()
        try:
            owned = optuna.create_trial(state=TrialState.RUNNING, user_attrs={"owner": lease.holder(seconds)})
            self._claim = storage.create_new_trial(self._id, owned), lease
        except BaseException:
            lease.release()
            raise
        trial = optuna.Trial(study, self._claim[0])
        self._wait_for_turn(trial.number)
        if len((progress := self.progress()).taken) < budget:
            with suppress(UpdateFinishedTrialError):  # Another worker tired of waiting for this one.
                point = sampler.suggest(trial)
                trial.set_user_attr("claim", lease.holder(seconds) | {"in_process": in_process})
                return point
        self.give_up()
        return None

    def _wait_for_turn(self, number: int) -> None:
        def still_sampling() -> list[FrozenTrial]:
            self._end_abandoned(self._id)
            running = (trial for trial in self._trials(self._id)[:number] if trial.state == TrialState.RUNNING)
            return [trial for trial in running if "claim" not in trial.user_attrs]

        polls, count = 0, 0
        while waited_for := still_sampling():
            polls, count = polls + 1 if len(waited_for) == count else 0, len(waited_for)
            if polls > _MOST_POLLS:
                for trial in waited_for:
                    self._end(self._trial_id(self._id, trial), None, {})
            sleep(_POLL_SECONDS)

    def finish(self, cost: float | None, failure: str | None = None, has_died: bool = False) -> None:
        """A config that `has_died` has failed for this run. The next one tries it again, unless that was twice."""
        assert self._claim is not None
        if self._forgotten:  # The stored verdict may have been reached on as many trials, but on others.
            self._storage.set_study_user_attr(self._id, "verdict", {})
        trial_id, lease = self._claim
        self._end(trial_id, cost, ({"died": True} if has_died else {}) | ({"failure": failure} if failure else {}))
        self._claim = None
        lease.release()

    def give_up(self) -> None:
        """Free the config in hand, if there is one. That takes effect on this machine even if it cannot be written."""
        claim, self._claim = self._claim, None
        if claim is not None:
            try:
                self._end(claim[0], None, {"given_up": True})
            finally:
                claim[1].release()

    def _trial_id(self, study: int, trial: FrozenTrial) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(study, trial.number)

    def _end(self, trial_id: int, cost: float | None, attributes: dict[str, Any]) -> None:
        with suppress(UpdateFinishedTrialError):  # Another worker took it for abandoned.
            for name, value in attributes.items():
                self._storage.set_trial_user_attr(trial_id, name, value)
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
