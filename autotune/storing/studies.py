"""The Optuna study of one kernel and key, which any number of processes fill together and any later run resumes.

A process *claims* a config by making a trial, and sampling the config for it. Trials are sampled in the order of their
numbers, so each process sees all the claims before its own, and no config is tried twice.

A trial has these attributes:

    owner       A lease (see `leases.py`), from the moment when the trial is made.
    claim       A second copy of the lease, once the trial has its config.
    failure     Why the config failed. If a trial fails with no `failure`, its config is free to be tried again.
    unfit       The failure is that the config does not compile, or does not fit the GPU.
    died        The config cost a process its life.
    given_up    The trial's own process has abandoned it, as after Ctrl-C.

The study has the attributes `about`, `verdict`, the seconds of each run and, if it has stopped early, `stop`.

Optuna lets no study change its choices, so an edited space gets a new study. The studies that differ only in their
space or their format are *editions* of each other, and each inherits the others' trials.
"""

import json
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from time import sleep
from typing import Any, NamedTuple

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
from tkernels.autotune.storing.progress import EarlyStop, Progress
from tkernels.autotune.storing.storages import Storage
from tkernels.autotune.storing.study_names import configs_outside, describe_space, study_name
from tkernels.autotune.storing.summary import SECONDS_PREFIX, TrialSummary
from tkernels.core.space import Config, Point, Space, config_at, point_of

KILLED = "its process died or hung while it ran"
# One death may have come from outside, as from a scheduler. A config is banned at its second.
_DEATHS_TO_BAN = 2
# Sampling takes milliseconds. A process that is still at it after this many polls is taken to have died.
_POLL_SECONDS = 0.01
_MOST_POLLS = 1000


class _Claim(NamedTuple):
    trial_id: int
    lease: leases.Lease


class SharedStudy:
    """One process's handle on a study. Making it creates the study if the storage has none.

    `continues` says whether another study is this one's edition in an older format.

    Attributes:
        relatives: What each other study of the same kernel is about, by its id.
        inherited: The finished trials of the other editions, for the configs that this space has, and their stop.
    """

    def __init__(
        self, storage: Storage, space: Space, about: About, *, continues: Callable[[About], bool] | None = None
    ) -> None:
        self._storage = storage.optuna
        self._space = space
        self._claim: _Claim | None = None

        about_with_space = about | describe_space(space)
        self._name = study_name(about_with_space)
        catalogue = storage.catalogue
        catalogue.catch_up(self._storage)
        self._id = _find_or_create_study(self._storage, self._name, may_exist=self._name in catalogue.names)
        if "about" not in self._storage.get_study_user_attrs(self._id):
            self._storage.set_study_user_attr(self._id, "about", about_with_space)

        catalogue.catch_up(self._storage, up_to=self._id)
        self.relatives = dict(catalogue.by_kernel[about["op"]])
        self.relatives.pop(self._id, None)

        self._editions: dict[int, About] = {}
        self.inherited = Progress()
        for study_id, other in self.relatives.items():
            differs_only_in_space = about.items() <= other.items()
            if differs_only_in_space or (continues is not None and continues(other)):
                self._editions[study_id] = other
                edition = self._read(study_id, ignored=self._inconclusive_trials(study_id))
                self.inherited.finished |= edition.finished
                self.inherited.unfit |= edition.unfit
                self.inherited.stop = edition.stop or self.inherited.stop

        # These are fixed now, so a config that fails from here on is not tried again in this run.
        self._trials_to_retry = self._inconclusive_trials(self._id)

    # Reading

    def progress(self) -> Progress:
        """Read the study's present state, with the inherited trials."""
        progress = self._read(self._id, ignored=self._trials_to_retry)
        progress.finished = self.inherited.finished | progress.finished
        progress.unfit |= {point for point in self.inherited.unfit if progress.finished[point].cost is None}
        progress.busy -= progress.finished.keys()
        return progress

    def added_configs(self) -> list[Config]:
        """The configs that no older edition had in its space. If there is no older edition, none counts as added."""
        older = [about for study_id, about in self._editions.items() if study_id < self._id]
        if not older:
            return []
        added = list(self._space)
        for about in older:
            added = configs_outside(about, added)
        return added

    def trials_of(self, relative_id: int) -> list[TrialSummary]:
        """Another study's results, in its own space. A config that its verdict rejected counts as failed."""
        if not self._trials(relative_id):
            return []
        verdict = self._storage.get_study_user_attrs(relative_id).get("verdict", {})
        rejected = [trial["config"] for trial in verdict.get("rejected", ())]
        inconclusive = self._inconclusive_trials(relative_id)

        results = []
        for trial in self._trials(relative_id):
            has_failed = "failure" in trial.user_attrs and trial.number not in inconclusive
            if trial.state == TrialState.COMPLETE or has_failed:
                cost = None if trial.params in rejected else trial.value
                results.append(TrialSummary(config=trial.params, cost=cost))
        return results

    def _trials(self, study_id: int) -> list[FrozenTrial]:
        try:
            return self._storage.get_all_trials(study_id, deepcopy=False)
        except KeyError:  # The study has been deleted.
            return []

    def _attribute(self, study_id: int, name: str) -> Any:
        try:
            return self._storage.get_study_user_attrs(study_id).get(name)
        except KeyError:  # The study has been deleted.
            return None

    def _read(self, study_id: int, *, ignored: set[int]) -> Progress:
        """Read one edition's trials of configs in this space, but not those whose numbers are in `ignored`."""
        self._end_abandoned_trials(study_id)
        trials = self._trials(study_id)
        banned = _banned_configs(trials)

        stop = self._attribute(study_id, "stop")
        progress = Progress(stop=EarlyStop(**stop) if stop else None)
        for trial in trials:
            if "claim" not in trial.user_attrs or trial.number in ignored or trial.params not in self._space:
                continue
            point = point_of(self._space, trial.params)
            failure = trial.user_attrs.get("failure")
            if failure is None and _has_died(trial) and _config_text(trial) in banned:
                failure = f"{KILLED}, twice"

            if trial.state == TrialState.RUNNING:
                progress.busy.add(point)
            elif (trial.state == TrialState.COMPLETE or failure is not None) and point not in progress.finished:
                summary = TrialSummary(config=config_at(self._space, point), cost=trial.value, failure=failure)
                progress.finished[point] = summary
                if "unfit" in trial.user_attrs:
                    progress.unfit.add(point)
        return progress

    def _inconclusive_trials(self, study_id: int) -> set[int]:
        """The numbers of the failed trials that may have been the machine's fault, and so are worth repeating."""
        trials = self._trials(study_id)
        banned = _banned_configs(trials)
        # Where no config has ever passed, the machine is the likely cause of every failure.
        none_passed = not any(trial.state == TrialState.COMPLETE for trial in trials)

        numbers = set()
        for trial in trials:
            if "failure" not in trial.user_attrs:
                continue
            if _has_died(trial):
                is_inconclusive = _config_text(trial) not in banned
            else:
                is_inconclusive = none_passed or may_not_recur(trial.user_attrs["failure"])
            if is_inconclusive:
                numbers.add(trial.number)
        return numbers

    # Claiming a config

    def claim(self, proposer: Proposer, budget: int, seconds: float, *, in_process: bool = False) -> Point | None:
        """Return the point that this process is to try, or None if others have taken the last of the budget.

        The caller must then call `finish` within `seconds`, and `give_up` whatever happens. `in_process` says that the
        config will run in this process, and so is to blame if this process dies.
        """
        progress = Progress()
        study, cached_storage = self._for_sampling
        # The sampler reads `progress` only when it samples, by which time the variable has its real value.
        sampler = ConfigSampler(proposer, lambda: (progress.costs, progress.busy))
        study.sampler = sampler

        # The trial has its owner from the start, so that others can tell at once if we die before it has a config.
        lease = leases.Lease()
        try:
            template = optuna.create_trial(state=TrialState.RUNNING, user_attrs={"owner": lease.holder(seconds)})
            self._claim = _Claim(cached_storage.create_new_trial(self._id, template), lease)
        except BaseException:
            lease.release()
            raise
        trial = optuna.Trial(study, self._claim.trial_id)

        self._wait_for_turn(trial.number)
        progress = self.progress()
        if progress.has_room(budget, proposer.size):
            with suppress(UpdateFinishedTrialError):  # Another process has tired of waiting, and ended our trial.
                point = sampler.suggest(trial)
                trial.set_user_attr("claim", lease.holder(seconds) | {"in_process": in_process})
                return point
        self.give_up()
        return None

    @cached_property
    def _for_sampling(self) -> tuple[optuna.Study, BaseStorage]:
        """Optuna puts a cache in front of a database. A trial must be made through that cache to be sampled."""
        cached_storage = optuna.storages.get_storage(self._storage)
        return optuna.Study(self._name, cached_storage, optuna.samplers.RandomSampler()), cached_storage

    def _wait_for_turn(self, number: int) -> None:
        """Wait until every trial before ours has its config or has ended. If they make no headway, end them."""
        polls_without_change = 0
        last_count = 0
        while sampling := self._trials_still_sampling(before=number):
            if len(sampling) == last_count:
                polls_without_change += 1
            else:
                polls_without_change = 0
                last_count = len(sampling)

            if polls_without_change > _MOST_POLLS:
                for trial in sampling:
                    self._end_trial(self._trial_id(self._id, trial), cost=None, attributes={})
            sleep(_POLL_SECONDS)

    def _trials_still_sampling(self, *, before: int) -> list[FrozenTrial]:
        self._end_abandoned_trials(self._id)
        earlier = self._trials(self._id)[:before]
        return [trial for trial in earlier if trial.state == TrialState.RUNNING and "claim" not in trial.user_attrs]

    # Ending a trial

    def finish(
        self, cost: float | None, failure: str | None = None, *, has_died: bool = False, is_unfit: bool = False
    ) -> None:
        """Store the result of the claimed config. One that `has_died` is tried again by the next run, but only once."""
        assert self._claim is not None
        if self._trials_to_retry:
            # A retry leaves the number of trials as it was, so the stored verdict would still pass for current.
            self._storage.set_study_user_attr(self._id, "verdict", {})

        attributes: dict[str, Any] = {}
        if has_died:
            attributes["died"] = True
        if is_unfit:
            attributes["unfit"] = True
        if failure:
            attributes["failure"] = failure

        claim = self._claim
        self._end_trial(claim.trial_id, cost=cost, attributes=attributes)
        self._claim = None
        claim.lease.release()

    def give_up(self) -> None:
        """Free the claimed config, if there is one. Processes on this machine see that even if it cannot be written."""
        claim = self._claim
        if claim is None:
            return
        self._claim = None
        try:
            self._end_trial(claim.trial_id, cost=None, attributes={"given_up": True})
        finally:
            claim.lease.release()

    def _end_abandoned_trials(self, study_id: int) -> None:
        """End the running trials whose lease is gone. A config is blamed only if it ran in the lost process."""
        for trial in self._trials(study_id):
            holder = trial.user_attrs.get("claim") or trial.user_attrs.get("owner")
            if trial.state != TrialState.RUNNING or not holder:
                continue
            lease_state = leases.state_of(holder)
            if lease_state == "held":
                continue
            has_died = lease_state == "lost" and holder.get("in_process") and "given_up" not in trial.user_attrs
            self._end_trial(self._trial_id(study_id, trial), cost=None, attributes={"died": True} if has_died else {})

    def _trial_id(self, study_id: int, trial: FrozenTrial) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)

    def _end_trial(self, trial_id: int, *, cost: float | None, attributes: dict[str, Any]) -> None:
        with suppress(UpdateFinishedTrialError):  # Another process has taken it for abandoned, and ended it.
            for name, value in attributes.items():
                self._storage.set_trial_user_attr(trial_id, name, value)
            if cost is None:
                self._storage.set_trial_state_values(trial_id, TrialState.FAIL, None)
            else:
                self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [cost])

    # The time spent

    def add_seconds(self, seconds: float) -> None:
        """Each run has an attribute of its own, so that processes that end together lose none."""
        self._storage.set_study_user_attr(self._id, f"{SECONDS_PREFIX}{uuid.uuid4().hex[:8]}", round(seconds, 3))

    def seconds(self) -> float | None:
        total = 0.0
        for study_id in (*self._editions, self._id):
            with suppress(KeyError):  # The study has been deleted.
                attributes = self._storage.get_study_user_attrs(study_id)
                total += sum(value for name, value in attributes.items() if name.startswith(SECONDS_PREFIX))
        return round(total, 3) or None

    # The verdict

    def store_stop(self, stop: EarlyStop) -> None:
        """Store an early stop, and wait for the claims that were begun without knowing of it."""
        self._storage.set_study_user_attr(self._id, "stop", stop._asdict())
        self._wait_for_turn(len(self._trials(self._id)))

    def was_ever_decided(self) -> bool:
        return self._attribute(self._id, "verdict") is not None

    def store_verdict(self, verdict: Verdict, trial_count: int) -> None:
        stored = {**asdict(verdict), "trials": trial_count, "pruned": self._pruned_positions()}
        del stored["budget_met"]  # It follows from the trials.
        self._storage.set_study_user_attr(self._id, "verdict", stored)

    def verdict(self, trial_count: int) -> Verdict | None:
        """Return the stored verdict, if it was reached on this many trials and with the same configs pruned."""
        fields = dict(self._storage.get_study_user_attrs(self._id).get("verdict", {}))
        stored_count = fields.pop("trials", None)
        stored_pruned = fields.pop("pruned", [])
        if stored_count != trial_count or stored_pruned != self._pruned_positions():
            return None
        fields["rejected"] = [TrialSummary(**trial) for trial in fields.get("rejected", ())]
        return Verdict(**fields)

    def _pruned_positions(self) -> list[int]:
        """The positions, in the kernel's list of configs, of those that are not legal for this task."""
        return [at for at, config in enumerate(self._space.listed or ()) if config not in self._space]


def _find_or_create_study(storage: BaseStorage, name: str, *, may_exist: bool) -> int:
    """Return the study's id. `may_exist` spares a look-up, for which Optuna's journal goes through every study."""
    if may_exist:
        with suppress(KeyError):
            return storage.get_study_id_from_name(name)
    with quiet_optuna(), suppress(DuplicatedStudyError):  # Another process may have just made it.
        return storage.create_new_study([StudyDirection.MINIMIZE], name)
    return storage.get_study_id_from_name(name)


def _has_died(trial: FrozenTrial) -> bool:
    return "died" in trial.user_attrs or trial.user_attrs.get("failure", "").startswith(KILLED)


def _config_text(trial: FrozenTrial) -> str:
    return json.dumps(trial.params, sort_keys=True)


def _banned_configs(trials: list[FrozenTrial]) -> set[str]:
    deaths = Counter(_config_text(trial) for trial in trials if _has_died(trial))
    return {config for config, count in deaths.items() if count >= _DEATHS_TO_BAN}
