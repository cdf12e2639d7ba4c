"""Tuning a call there and then, on its own arguments, inside the program that made it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tkernels.autotune import studying
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.racing import FINALISTS, SHORTEST_US, winner_of
from tkernels.autotune.measuring.workers import Failure
from tkernels.autotune.storing import entries
from tkernels.autotune.storing.studies import SharedStudy as SharedStudy  # So that importing this module loads Optuna.
from tkernels.autotune.storing.summary import StudySummary, TrialSummary
from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.files.json_files import FileError
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config, listed_space
from tkernels.core.tables import lookup, table_files
from tkernels.core.tables.table_files import Entry
from tkernels.triton.calls import Call
from tkernels.triton.comparing import voting
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.entries import Entries
from tkernels.triton.settings import Settings
from tkernels.triton.summary import Summary, TunedKey, warn
from tkernels.triton.trials.launches import CannotTry, ConfigFailed, DeviceLost, Trials, trials_of
from tkernels.triton.trials.timing import stopwatch_for


@dataclass(frozen=True)
class Tuned:
    """`evidence` is that of a vote on this very call. It is None if the verdict is another call's."""

    entry: Entry
    evidence: Evidence | None


class _TimeAll(Exception):
    """The configs cannot be compared, so the choice must be Triton's: the fastest of them all."""


def tune(call: Call, device: Device | None, settings: Settings, summary: Summary, votes_anew: bool) -> Tuned | None:
    """Tune and store the call's key, and leave its arguments as they were. If that fails, a warning says why."""
    note = partial(warn, summary, call.kernel.name)
    try:
        if device is None:
            raise CannotTry("there is no GPU, and this is outside `execute()` and `simulate()`")
        with trials_of(call) as trials:
            tuning = _Tuning(trials, device, note)
            study, verdict = tuning.run(settings, votes_anew)
    except (studying.Fatal, DeviceLost) as error:
        # Putting the arguments back fails too, and the first error is the one that names the config.
        cause = error.__context__ if isinstance(error.__context__, studying.Fatal) else error
        raise RuntimeError(f"tuning {call}: {cause}; run again, and a config that does so twice is left out") from error
    except (CannotTry, OSError, ValueError, RuntimeError) as error:  # The rest are the storage's.
        note(f"not tuned, so Triton's own autotuner runs: {error}")
        return None
    summary.of(call.kernel.name).add(TunedKey(study, tuning.timed, len(call.legal)))
    if verdict is None:
        note(f"not tuned, so Triton's own autotuner runs: {study.failure or 'time ran out'}")
        return None
    entry = entries.entry_of(call.kernel, study, verdict)
    store(Entries(call, device.model).with_pruned_configs(entry), summary)
    return Tuned(entry, tuning.evidence)


def store(entry: Entry, summary: Summary) -> None:
    try:
        entries.store(entry)
    except FileError as error:
        lookup.warn_once(
            table_files.table_path(table_files.user_folder(), entry.device), f"{error}; nothing is stored in it"
        )
    except OSError as error:
        warn(summary, entry.op, f"tuned, but not stored: {error}")


class _Tuning:
    """The functions of one call's `Task`."""

    def __init__(self, trials: Trials, device: Device, note: Callable[[str], None]) -> None:
        self._trials, self._call, self._device, self._note = trials, trials.call, device, note
        self._stopwatch = stopwatch_for(trials, device)
        self.timed = 0
        self.evidence: Evidence | None = None

    def run(self, settings: Settings, votes_anew: bool) -> tuple[StudySummary, Verdict | None]:
        call = self._call
        task = studying.Task(
            kernel=call.kernel,
            key=call.key,
            device=self._device.model,
            space=call.kernel.space.restricted(listed_space(call.legal).__contains__),
            default=call.legal[0],
            measure=self._measure,
            decide=self._decide,
            released=lambda: {"key": call.released_key, "kernel_hash": call.autotuned.released_hash},
            decides_anew=votes_anew,
        )
        with studying.open_storage(settings.storage) as storage:
            study = partial(studying.run_study, task, storage, seed=settings.seed, deadline=settings.deadline)
            for budget in (settings.budget, len(call.legal)):
                with suppress(_TimeAll):
                    return study(budget=budget)
        raise CannotTry("time ran out")

    @contextmanager
    def _as_trial(self, doing: str) -> Iterator[None]:
        """Puts the arguments back after the block, and tells the study in its own terms what went wrong."""
        try:
            try:
                yield
            finally:
                self._trials.restore()
        except ConfigFailed as failure:
            raise Failure(str(failure)) from None
        except DeviceLost as error:
            raise studying.Fatal(f"after {doing}, {error}") from error

    def _measure(self, config: Config, best_us: float) -> float:
        self.timed += 1
        with self._as_trial(f"the trial of {keys.describe(config)}"), self._trials.blaming(config):
            return max(self._stopwatch.time(config, best_us), SHORTEST_US)

    def _decide(self, ranked: Sequence[TrialSummary], default: Config, failed: Sequence[Config]) -> Verdict:
        call, timed = self._call, [trial.config for trial in ranked]
        untimed = [config for config in call.legal if config not in timed and config not in failed]
        with self._as_trial("comparing the configs"):
            try:
                majority = self._vote(timed, untimed)
            except voting.NoVerdict as disagreement:
                raise Failure(f"its configs give different results: {disagreement}") from None
            except voting.Incomparable as reason:
                if untimed:
                    raise _TimeAll from None
                self._note(f"its configs are not compared, and its entries never borrowed, as {reason}")
                self.evidence = Evidence.FULL
                return replace(
                    studying.cheapest(ranked, default), trusted=[self._trials.facts(timed[0])], is_comparable=False
                )
            right = [trial for trial in ranked if trial.config in majority.right]
            if not right:
                raise Failure("the configs that were timed give other results than the rest; raise the budget")
            verdict = self._race(right, default)
        if majority.wrong:
            wrong = "; ".join(keys.describe(config) for config, _ in majority.wrong)
            self._note(f"results differ from those of most other tilings, so these never win: {wrong}")
        self.evidence = Evidence.FULL if call.has_one_tiling else majority.evidence
        return replace(
            verdict,
            rejected=[
                TrialSummary(config=config, failure=f"a wrong result: {name} differs from that of most other tilings")
                for config, name in majority.wrong
            ],
            trusted=[self._trials.facts(verdict.best_config)] if self.evidence is Evidence.FULL else [],
            is_comparable=True,
            witnesses=witnesses_of(call, verdict.best_config, majority.right),
        )

    def _vote(self, timed: list[Config], untimed: list[Config]) -> voting.Majority:
        """The search crowds around what is fast, and skipping work is fast. So the fastest's witnesses vote too."""
        untimed = list(untimed)
        while True:
            witnesses = witnesses_of(self._call, timed[0], [*timed, *untimed])
            voters = [*timed, *(config for config in witnesses if config in untimed)]
            fastest = None if untimed else timed[0]
            try:
                with self._trials.blaming(timed[0]):
                    return self._stopwatch.within_benchmarker(partial(voting.vote, self._trials, voters, fastest))
            except ConfigFailed as failure:
                if failure.config not in untimed:
                    raise
                untimed.remove(failure.config)

    def _race(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        if len(ranked) == 1:
            return studying.cheapest(ranked, default)
        finalists = [trial.config for at, trial in enumerate(ranked) if at < FINALISTS or trial.config == default]
        with self._trials.blaming(finalists[0]):
            times = self._stopwatch.race(finalists)
        costs = [max(round(time.us, 3), SHORTEST_US) for time in times]
        best = winner_of(finalists, times, default)
        default_cost = costs[finalists.index(default)] if default in finalists else None
        return Verdict(best_config=finalists[best], best_cost=costs[best], default_cost=default_cost)
