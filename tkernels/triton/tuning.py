"""Tunes a library's kernel on one call's own arguments, inside the program that made the call.

`autotune/studying.py` runs the search. This module gives it the two functions that it needs:

1. Measure. Time one config.
2. Decide. Hold a vote to find the configs that are right, and race the fastest of those.

Meanwhile, spare cores compile the configs that the search or the vote will need next (`trials/compiling.py`).
The terms are defined in `__init__.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tkernels.autotune import studying
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.racing import FINALISTS, SHORTEST_US, winner_of
from tkernels.autotune.measuring.workers import Failure, Unfit
from tkernels.autotune.storing import entries

# Unused, but it loads Optuna now, while `choosing.py` imports this module on a thread of its own.
from tkernels.autotune.storing.studies import SharedStudy as SharedStudy
from tkernels.autotune.storing.summary import WRONG_RESULT, StudySummary, TrialSummary
from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.files.json_files import FileError
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config, listed_space
from tkernels.core.tables import lookup, table_files
from tkernels.core.tables.table_files import Entry
from tkernels.triton.calls import KernelCall
from tkernels.triton.comparing import voting
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.entries import KernelEntries
from tkernels.triton.settings import ServingSettings
from tkernels.triton.summary import ServingSummary, TunedKey
from tkernels.triton.trials.compiling import LOST
from tkernels.triton.trials.launches import CannotTry, ConfigFailed, DeviceLost, Trials, trials_of
from tkernels.triton.trials.timing import stopwatch_for


@dataclass(frozen=True)
class Tuned:
    """The result of tuning a call."""

    entry: Entry
    # What the vote on this very call showed. It is None if the study already had a verdict from another call.
    evidence: Evidence | None


class _MustTimeAll(Exception):
    """The configs cannot be compared. So we must choose as Triton would, which is to take the fastest of them all."""


def tune(
    call: KernelCall, device: Device | None, settings: ServingSettings, summary: ServingSummary, *, votes_anew: bool
) -> Tuned | None:
    """Tune the call's key and store its entry. The arguments are left as they were.

    If that fails, warn and return None. With `votes_anew`, a verdict that the study has stored is set aside.
    """
    warn = partial(summary.warn, call.kernel.name)
    try:
        if device is None:
            raise CannotTry("there is no GPU, and this is outside `execute()` and `simulate()`")
        with trials_of(call, settings.fork_timeout) as trials:
            tuner = _CallTuner(trials, device, warn)
            study, verdict = tuner.run_study(settings, votes_anew=votes_anew)
            for trial in study.trials:  # Those of other processes and earlier runs are among them.
                if trial.failure is not None and LOST in trial.failure:
                    trials.forbid(trial.config, trial.failure)
    except (studying.Fatal, DeviceLost) as error:
        # After a device fault, putting the arguments back fails too. The first error is the one that names the config.
        cause = error.__context__ if isinstance(error.__context__, studying.Fatal) else error
        raise RuntimeError(f"tuning {call}: {cause}; run again, and a config that does so twice is left out") from error
    except (CannotTry, OSError, ValueError, RuntimeError) as error:  # The last three come from the storage.
        warn(f"not tuned, so Triton's own autotuner runs: {error}")
        return None

    summary.of(call.kernel.name).add(TunedKey(study, timed=tuner.configs_timed, legal=len(call.legal)))
    if verdict is None:
        warn(f"not tuned, so Triton's own autotuner runs: {study.failure or 'time ran out'}")
        return None

    entry = entries.entry_of(call.kernel, study, verdict)
    store(KernelEntries(call, device.model).with_pruned_configs(entry), summary)
    return Tuned(entry, tuner.evidence)


def store(entry: Entry, summary: ServingSummary) -> None:
    """Write an entry to the user's table. A failure only warns, since the program can go on without it."""
    try:
        entries.store(entry)
    except FileError as error:
        path = table_files.table_path(table_files.user_folder(), entry.device)
        lookup.warn_once(path, f"{error}; nothing is stored in it")
    except OSError as error:
        summary.warn(entry.op, f"tuned, but not stored: {error}")


class _CallTuner:
    """Runs the study of one call, and measures and decides for it."""

    def __init__(self, trials: Trials, device: Device, warn: Callable[[str], None]) -> None:
        self._trials = trials
        self._call = trials.call
        self._device = device
        self._warn = warn
        self._stopwatch = stopwatch_for(trials, device)
        self.configs_timed = 0
        self.evidence: Evidence | None = None

    def run_study(self, settings: ServingSettings, *, votes_anew: bool) -> tuple[StudySummary, Verdict | None]:
        call = self._call
        legal = listed_space(call.legal)
        task = studying.Task(
            kernel=call.kernel,
            key=call.key,
            device=self._device.model,
            space=call.kernel.space.restricted(lambda config: config in legal),
            default=call.legal[0],
            measure=self._measure,
            decide=self._decide,
            expect=partial(self._trials.compiles.expect, are_certain=len(call.legal) <= settings.budget),
            guesses=self._trials.compiles.guesses,
            released=lambda: {"key": call.released_key, "kernel_hash": call.autotuned.released_hash},
            decides_anew=votes_anew,
        )
        with studying.open_storage(settings.storage) as storage:
            # A trial's lease is several of these timeouts, and must outlast its compile.
            timeout = max(studying.DEFAULT_TIMEOUT, settings.compile_timeout / 3)
            run = partial(
                studying.run_study, task, storage, seed=settings.seed, deadline=settings.deadline, timeout=timeout
            )
            with suppress(_MustTimeAll):
                return run(budget=settings.budget)
            with suppress(_MustTimeAll):  # It is raised again only if the deadline has cut this run short.
                return run(budget=len(call.legal))
        raise CannotTry("time ran out")

    @contextmanager
    def _as_trial(self, activity: str) -> Iterator[None]:
        """Put the arguments back after the block, and translate its errors into those that a study understands."""
        try:
            try:
                yield
            finally:
                self._trials.restore()
        except ConfigFailed as failure:
            kind = Unfit if failure.is_compile_error else Failure
            raise kind(str(failure)) from None
        except DeviceLost as error:
            raise studying.Fatal(f"after {activity}, {error}") from error

    # 1. Measure

    def _measure(self, config: Config, best_us: float) -> float:
        with self._as_trial(f"the trial of {keys.describe(config)}"), self._trials.blaming(config):
            us = self._stopwatch.time(config, best_us)
        self.configs_timed += 1
        return max(us, SHORTEST_US)

    # 2. Decide

    def _decide(self, ranked: Sequence[TrialSummary], default: Config, failed: Sequence[Config]) -> Verdict:
        timed = [trial.config for trial in ranked]
        untimed = [config for config in self._call.legal if config not in timed and config not in failed]

        with self._as_trial("comparing the configs"):
            try:
                majority = self._vote(timed, untimed)
            except voting.NoVerdict as disagreement:
                raise Failure(f"its configs give different results: {disagreement}") from None
            except voting.Incomparable as reason:
                if untimed:
                    raise _MustTimeAll from None
                return self._fastest_without_vote(ranked, default, str(reason))

            right = [trial for trial in ranked if trial.config in majority.right]
            if not right:
                raise Failure("the configs that were timed give other results than the rest; raise the budget")
            verdict = self._race(right, default)
        return self._with_vote(verdict, majority)

    def _vote(self, timed: list[Config], untimed: list[Config]) -> voting.Majority:
        """Hold a vote among the timed configs, which come fastest first, and the witnesses of the fastest.

        The search crowds around what is fast, and skipping work is fast. So the timed configs alone may share a fault.
        """
        untimed = list(untimed)
        while True:
            witnesses = witnesses_of(self._call, timed[0], [*timed, *untimed])
            voters = timed + [config for config in witnesses if config in untimed]
            self._trials.compiles.expect(voters)
            fastest_of_all = None if untimed else timed[0]
            try:
                with self._trials.blaming(timed[0]):
                    vote = partial(voting.vote, self._trials, voters, fastest=fastest_of_all)
                    return self._stopwatch.within_benchmarker(vote)
            except ConfigFailed as failure:
                if failure.config not in untimed:
                    raise
                untimed.remove(failure.config)  # A witness failed on its first run, so pick another.

    def _fastest_without_vote(self, ranked: Sequence[TrialSummary], default: Config, reason: str) -> Verdict:
        """Take the fastest config, as Triton does. It is trusted at this call, and is never borrowed for another."""
        self._warn(f"its configs are not compared, and its entries never borrowed, as {reason}")
        self.evidence = Evidence.FULL
        verdict = studying.cheapest(ranked, default)
        return replace(verdict, trusted=[self._trials.facts(verdict.best_config)], is_comparable=False)

    def _race(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        """Time the fastest few configs and the default again, side by side."""
        if len(ranked) == 1:
            return studying.cheapest(ranked, default)

        finalists = [trial.config for at, trial in enumerate(ranked) if at < FINALISTS or trial.config == default]
        with self._trials.blaming(finalists[0]):
            times = self._stopwatch.race(finalists)

        costs = [max(round(time.us, 3), SHORTEST_US) for time in times]
        best = winner_of(finalists, times, default)
        default_cost = costs[finalists.index(default)] if default in finalists else None
        return Verdict(best_config=finalists[best], best_cost=costs[best], default_cost=default_cost)

    def _with_vote(self, verdict: Verdict, majority: voting.Majority) -> Verdict:
        """Add to the race's verdict what the vote found: the wrong configs, the trust, and the winner's witnesses."""
        if majority.wrong:
            names = "; ".join(keys.describe(wrong.config) for wrong in majority.wrong)
            self._warn(f"results differ from those of most other tilings, so these never win: {names}")
        rejected = [
            TrialSummary(config=config, failure=f"{WRONG_RESULT}: {output} differs from that of most other tilings")
            for config, output in majority.wrong
        ]

        self.evidence = Evidence.FULL if self._call.has_one_tiling else majority.evidence
        trusted = [self._trials.facts(verdict.best_config)] if self.evidence is Evidence.FULL else []
        witnesses = witnesses_of(self._call, verdict.best_config, majority.right)
        return replace(verdict, rejected=rejected, trusted=trusted, is_comparable=True, witnesses=witnesses)
