"""Chooses and launches a config for a call whose exact key has no final choice yet. Read it from top to bottom.

1. Serve. `Chooser.serve` launches the first candidate that passes step 3 and compiles.
2. Candidates. They come from the key's own entries, from tuning, and from other entries.
3. Evidence. A trusted config needs no check. A borrowed config must first give the same result as its witnesses.
4. Refusal. If a candidate fails step 3, no other is tried, and Triton's own autotuner takes the key.

Triton's autotuner also takes the key if there is no candidate. The terms are defined in `__init__.py`.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tkernels.core import keys
from tkernels.core.devices import Device, is_capturing
from tkernels.core.measuring.agreement import MOST_CHECKS, Evidence
from tkernels.core.private import autotuner_internals, triton_internals
from tkernels.core.private.triton_internals import Run
from tkernels.core.processes.imports import import_apart
from tkernels.core.space import Config
from tkernels.core.tables.table_files import MOST_TRUSTED, Entry, Facts
from tkernels.triton.calls import KernelCall
from tkernels.triton.comparing.checking import Refused, check
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.entries import KernelEntries
from tkernels.triton.settings import ServingSettings
from tkernels.triton.summary import CHECKS, ServingSummary, Source
from tkernels.triton.trials.launches import release_frames

# This module loads Optuna, so it is imported only when a call is tuned.
_TUNING_MODULE = "tkernels.triton.tuning"


class Served(NamedTuple):
    """A call that has been launched."""

    launched: Any  # What Triton's launch returned.
    run: Run  # Launches another call with the same config.
    source: Source
    is_final: bool  # Whether later calls with this exact key may use `run` without choosing again.


@dataclass(frozen=True)
class _Candidate:
    """A config that might serve the call."""

    config: Config
    source: Source
    entry: Entry | None = None
    # Set if tuning has just compared the configs on this very call.
    evidence: Evidence | None = None


@dataclass
class CheckHistory:
    """The checks of one exact key so far. Each passed, but showed too little to make the choice final."""

    count: int = 0
    # The config that was checked last, and the best evidence since it became the one that is checked.
    config: Config | None = None
    evidence: Evidence = Evidence.NONE

    def add(self, config: Config, evidence: Evidence) -> None:
        self.count += 1
        if config == self.config:
            self.evidence = max(self.evidence, evidence)
        else:
            self.config = config
            self.evidence = evidence


class Chooser:
    """Makes the choice for one call."""

    def __init__(
        self,
        call: KernelCall,
        device: Device | None,
        settings: ServingSettings,
        summary: ServingSummary,
        checks: CheckHistory,
    ) -> None:
        self._call = call
        self._device = device
        self._settings = settings
        self._summary = summary
        self._checks = checks

        # Checking and tuning need extra launches, which two kinds of call rule out. A CUDA graph that is being captured
        # would record them. And `kernel.warmup` only compiles, so it may have no real tensors.
        self._is_capturing = is_capturing()
        self._only_compiles = bool(call.kwargs.get("warmup"))
        self._may_run_trials = not self._is_capturing and not self._only_compiles
        self._may_tune = settings.on_miss == "tune" and self._may_run_trials and time.monotonic() < settings.deadline

    # 1. Serve

    def serve(self) -> Served:
        """Launch the call, with a config of ours or else through Triton's autotuner."""
        try:
            served = self._launch_first_usable(self._candidates())
        except Refused as refusal:
            served = self._after_refusal(str(refusal))
        if served is not None:
            return served

        run = triton_internals.run_without_tables
        return Served(self._launch(run), run, Source.TRITON, is_final=self._may_run_trials)

    def _launch_first_usable(self, candidates: Iterable[_Candidate]) -> Served | None:
        """Skip the candidates that the kernel has pruned or that do not compile. Return None if none is left."""
        call = self._call
        tried: list[Config] = []
        for candidate in candidates:
            if candidate.config in tried or not call.is_legal(candidate.config):
                continue
            tried.append(candidate.config)

            evidence = self._evidence_for(candidate)
            if evidence is None:  # Its check found that it does not compile.
                continue

            run = autotuner_internals.runner_of(call.triton_config(candidate.config), call.tuner)
            is_final = evidence is Evidence.FULL and not self._is_provisional(candidate)
            try:
                return Served(self._launch(run), run, candidate.source, is_final)
            except Exception as error:
                if not triton_internals.is_compile_error(error):
                    raise
                release_frames(error)
        return None

    def _launch(self, run: Run) -> Any:
        return run(self._call.tuner, self._call.args, self._call.kwargs)

    def _is_provisional(self, candidate: _Candidate) -> bool:
        """Whether a later call should choose again, because it will be able to tune or time and this call is not."""
        would_have_tuned = self._settings.on_miss == "tune" and self._is_capturing
        return self._only_compiles or would_have_tuned or candidate.source is Source.CAPTURE

    # 2. Candidates

    def _candidates(self) -> Iterator[_Candidate]:
        """Yield the candidates, best first. This is lazy, so tuning and errors happen only if they are reached."""
        call = self._call
        entries = self._read_entries()
        own = [_Candidate(choice.config, Source.ENTRY, choice.entry) for choice in entries.own_choices()]

        if self._may_tune:
            # An entry whose study is finished for this budget is not tuned again, unless none of its configs is usable.
            entry = entries.current_entry()
            if entry is not None and (entry.trials or 0) >= min(self._settings.budget, len(call.legal)):
                yield from (candidate for candidate in own if candidate.entry is entry)
            tuned = self._tune(votes_anew=False)
            if not tuned:  # Tuning failed, and has warned. We do not borrow from other keys in its place.
                yield from own
                return
            yield from tuned

        yield from own

        if self._settings.on_miss == "error":
            reason = "its entry has no config that this call can use" if own else "it has no entry"
            device = self._device.model if self._device else "this device"
            raise RuntimeError(
                f"{call}, the key of a call{self._at_sizes()}, is not tuned for {device}: {reason}; "
                "run `tkernels tune -- COMMAND`"
            )

        for choice in entries.other_choices():
            source = Source.NEIGHBOUR if choice.source == "nearest" else Source.ENTRY
            yield _Candidate(choice.config, source, choice.entry)

        # Triton's autotuner cannot time configs during graph capture. Unless it has chosen already, offer them all.
        if self._is_capturing and not self._triton_has_chosen():
            for config in call.legal:
                yield _Candidate(config, Source.CAPTURE)

    def _at_sizes(self) -> str:
        """The sizes as the caller gave them, for a message. Those of the key are rounded."""
        sizes = keys.describe(self._call.exact_sizes())
        return f" at {sizes}" if sizes else ""

    def _tune(self, *, votes_anew: bool) -> list[_Candidate]:
        """Tune on this call, and return the new entry's configs. If tuning fails, it warns and returns none."""
        try:
            tuning = import_apart(_TUNING_MODULE)
        except ImportError as error:
            self._summary.warn(self._call.kernel.name, f"not tuned, so Triton's own autotuner runs: {error}")
            release_frames(error)
            return []

        with self._summary.tuning(self._call.kernel.name):
            tuned = tuning.tune(self._call, self._device, self._settings, self._summary, votes_anew=votes_anew)
        if tuned is None:
            return []
        return [_Candidate(config, Source.ENTRY, tuned.entry, tuned.evidence) for config in tuned.entry.configs]

    def _read_entries(self) -> KernelEntries:
        """The result is not kept, because tuning changes the tables."""
        return KernelEntries(self._call, self._device.model if self._device else None)

    def _triton_has_chosen(self) -> bool:
        return autotuner_internals.has_cached_choice(self._call.tuner, self._call.arguments)

    # 3. Evidence

    def _evidence_for(self, candidate: _Candidate) -> Evidence | None:
        """Return the evidence that a candidate is right at this exact key. The first rule that applies decides.

        With any evidence the candidate is launched, but only `FULL` makes the choice final. None means that the config
        does not compile. Raises `Refused` if the config must not be launched.
        """
        call = self._call
        entry = candidate.entry
        if candidate.evidence is not None:
            return self._count_check(candidate.config, candidate.evidence)
        if entry is not None and call.is_trusted(candidate.config, entry, may_read_tensors=self._may_run_trials):
            return Evidence.FULL

        # From here on, the config is borrowed.
        if entry is not None and entry.is_comparable is False:
            raise Refused("its configs cannot be compared, so an entry serves only the call that it was tuned on")
        if self._settings.trust or call.has_one_tiling:
            return Evidence.FULL
        if self._only_compiles:
            self._compile_witnesses(candidate)
            return Evidence.NONE
        if self._is_capturing:
            return self._evidence_during_capture(candidate.config)
        return self._check(candidate)

    def _check(self, candidate: _Candidate) -> Evidence | None:
        self._summary.of(self._call.kernel.name).calls[CHECKS] += 1
        with self._summary.tuning(self._call.kernel.name):
            agreed = self._call.agreed_in(candidate.entry)
            passed = check(self._call, self._device, candidate.config, agreed, self._settings.fork_timeout)
        if passed is None:
            return None
        if passed.evidence is Evidence.FULL and self._may_tune:  # Only tuning may write to the tables.
            self._store_trust(passed.facts)
        return self._count_check(candidate.config, passed.evidence)

    def _count_check(self, config: Config, evidence: Evidence) -> Evidence:
        """Note a comparison that passed, and return the evidence that now holds.

        A key is not checked for ever. After `MOST_CHECKS`, weak evidence counts as full, and none is a refusal.
        """
        checks = self._checks
        checks.add(config, evidence)
        if checks.count < MOST_CHECKS or evidence is Evidence.FULL:
            return evidence
        if checks.evidence is Evidence.NONE:
            raise Refused(f"{MOST_CHECKS} calls had constant outputs, on which a borrowed config cannot be checked")
        return Evidence.FULL

    def _evidence_during_capture(self, config: Config) -> Evidence:
        """No check can run now, so rely on an earlier one. Failing that, use Triton's earlier choice, or raise."""
        checks = self._checks
        if checks.config == config and checks.evidence is Evidence.WEAK:
            return Evidence.WEAK
        if self._triton_has_chosen():
            raise Refused("a borrowed config cannot be checked during graph capture")

        advice = "make the call once before the capture"
        if checks.count:
            advice += ", on inputs that give more than a constant output"
        raise RuntimeError(
            f"{self._call} has no config that is known to be right, and none can be checked during graph capture; "
            + advice
        )

    def _compile_witnesses(self, candidate: _Candidate) -> None:
        """Warm up the witnesses too, so that the check on the first real call has nothing to compile."""
        call = self._call
        for witness in witnesses_of(call, candidate.config, call.agreed_in(candidate.entry), call.legal):
            with suppress(Exception):  # If a witness does not compile, the check will pick another.
                autotuner_internals.run_config(call.tuner, call.triton_config(witness), call.args, call.kwargs)

    def _store_trust(self, facts: Facts) -> None:
        """Record a passed check in the key's entry, so that later processes need not repeat it."""
        entry = self._read_entries().current_entry()
        if entry is not None and len(entry.trusted) < MOST_TRUSTED:
            updated = replace(entry, trusted=[*entry.trusted, facts])
            import_apart(_TUNING_MODULE).store(updated, self._summary)

    # 4. Refusal

    def _after_refusal(self, reason: str) -> Served | None:
        """Warn, and return None to leave the key to Triton's autotuner, unless a new vote gives a usable config."""
        entry = self._read_entries().current_entry()
        # An entry that is trusted nowhere was voted on inputs that showed too little. This call's may show more.
        if self._may_tune and entry is not None and not entry.trusted:
            with suppress(Refused):
                return self._launch_first_usable(self._tune(votes_anew=True))

        self._summary.warn(self._call.kernel.name, f"Triton's own autotuner runs{self._at_sizes()}: {reason}")
        return None
