"""How a call gets its config, the first time that its exact key is met.

A config is *trusted* at a call for which its entry says that it was found right. At any other call it is *borrowed*,
and must pass a check first. If it fails, or if there is no config to offer, Triton's own autotuner takes the key.
"""

import time
from collections.abc import Iterator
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
from tkernels.triton.calls import Call
from tkernels.triton.comparing.checking import Refused, check
from tkernels.triton.comparing.witnesses import witnesses_of
from tkernels.triton.entries import Entries
from tkernels.triton.settings import Settings
from tkernels.triton.summary import CHECKS, Source, Summary, warn
from tkernels.triton.trials.launches import release_frames


@dataclass(frozen=True)
class _Offer:
    """A config that might serve the call. It has `evidence` if it has just been compared on this very call."""

    config: Config
    source: Source
    entry: Entry | None = None
    evidence: Evidence | None = None


class Served(NamedTuple):
    """What a call's launch returned, and how it was made. If that `is_final`, later calls of its key do the same."""

    launched: Any
    run: Run
    source: Source
    is_final: bool


@dataclass
class OpenChecks:
    """The checks of an exact key that passed, but showed too little to be the last."""

    count: int = 0
    # The config whose checks showed the most, and how much.
    config: Config | None = None
    evidence: Evidence = Evidence.NONE

    def add(self, config: Config, evidence: Evidence) -> None:
        self.count += 1
        self.evidence = max(self.evidence, evidence) if config == self.config else evidence
        self.config = config


class Chooser:
    """For one call."""

    def __init__(
        self, call: Call, device: Device | None, settings: Settings, summary: Summary, checks: OpenChecks
    ) -> None:
        self._call, self._device, self._settings, self._summary, self._checks = call, device, settings, summary, checks
        self._is_capturing = is_capturing()
        # `kernel.warmup` only compiles, and may have no real tensors.
        self._only_compiles = bool(call.kwargs.get("warmup"))
        self._may_launch = not (self._is_capturing or self._only_compiles)
        self._tunes = settings.on_miss == "tune" and self._may_launch and time.monotonic() < settings.deadline

    @property
    def _entries(self) -> Entries:
        """Tuning changes them."""
        return Entries(self._call, self._device.model if self._device else None)

    def serve(self) -> Served:
        try:
            served = self._serve_first_viable(self._offers())
        except Refused as refusal:
            served = self._after(str(refusal))
        if served is None:
            run = triton_internals.run_without_tables
            served = Served(self._launch(run), run, Source.TRITON, is_final=self._may_launch)
        return served

    def _after(self, refusal: str) -> Served | None:
        entry = self._entries.tuned()
        if self._tunes and entry is not None and not entry.trusted:  # Its vote was held on inputs that showed nothing.
            with suppress(Refused):
                return self._serve_first_viable(self._tune(votes_anew=True))
        sizes = keys.describe(self._call.exact_sizes())
        warn(self._summary, self._call.kernel.name, f"Triton's own autotuner runs{sizes and ' at '}{sizes}: {refusal}")
        return None

    def _launch(self, run: Run) -> Any:
        return run(self._call.tuner, self._call.args, self._call.kwargs)

    def _serve_first_viable(self, offers: Iterator[_Offer]) -> Served | None:
        call, tried = self._call, []
        for offer in offers:
            if offer.config in tried or (live := call.live(offer.config)) is None:
                continue
            tried.append(offer.config)
            if (evidence := self._evidence_for(offer)) is None:
                continue
            run = autotuner_internals.runner_of(live, call.tuner)
            is_final = evidence is Evidence.FULL and not self._may_do_better_later(offer)
            try:
                return Served(self._launch(run), run, offer.source, is_final)
            except Exception as error:
                if not triton_internals.is_compile_error(error):
                    raise
                release_frames(error)
        return None

    def _may_do_better_later(self, offer: _Offer) -> bool:
        """A call that can launch nothing else leaves the last word to one that can tune, or time."""
        could_tune = self._settings.on_miss == "tune" and self._is_capturing
        return self._only_compiles or could_tune or offer.source is Source.CAPTURE

    def _offers(self) -> Iterator[_Offer]:
        """Best first. Each is made only if those before it were pruned or did not compile."""
        call, settings = self._call, self._settings
        entries = self._entries
        own = [_Offer(choice.config, Source.ENTRY, choice.entry) for choice in entries.own()]
        if self._tunes:
            entry = entries.tuned()
            if entry is not None and (entry.trials or 0) >= min(settings.budget, len(call.legal)):
                yield from (offer for offer in own if offer.entry is entry)
            tuned = list(self._tune(votes_anew=False))
            yield from [*tuned, *own]
            if not tuned:
                return
        yield from own
        if settings.on_miss == "error":
            lack = "its entry has no config that this call can use" if own else "it has no entry"
            where = self._device.model if self._device else "this device"
            raise RuntimeError(f"{call} is not tuned for {where}: {lack}; run `tkernels tune -- COMMAND`")
        for choice in entries.others():
            yield _Offer(choice.config, Source.NEIGHBOUR if choice.source == "nearest" else Source.ENTRY, choice.entry)
        if self._is_capturing and not autotuner_internals.has_cached_choice(call.tuner, call.arguments):
            yield from (_Offer(config, Source.CAPTURE) for config in call.legal)

    def _tune(self, votes_anew: bool) -> Iterator[_Offer]:
        try:
            tuning = import_apart("tkernels.triton.tuning")
        except ImportError as error:
            warn(self._summary, self._call.kernel.name, f"not tuned, so Triton's own autotuner runs: {error}")
            release_frames(error)
            return
        if (tuned := tuning.tune(self._call, self._device, self._settings, self._summary, votes_anew)) is not None:
            yield from (_Offer(config, Source.ENTRY, tuned.entry, tuned.evidence) for config in tuned.entry.configs)

    def _evidence_for(self, offer: _Offer) -> Evidence | None:
        """How sure it is that a config is right for this key. None if it does not compile. Raises `Refused`."""
        call, config, entry = self._call, offer.config, offer.entry
        if offer.evidence is not None:
            return self._noted(config, offer.evidence)
        if entry is not None and call.is_trusted(config, entry, may_wait=self._may_launch):
            return Evidence.FULL
        if entry is not None and entry.is_comparable is False:
            raise Refused("its configs cannot be compared, so an entry serves only the call that it was tuned on")
        if self._settings.trust or call.has_one_tiling:
            return Evidence.FULL
        if self._only_compiles:
            self._compile_witnesses(offer)
            return Evidence.NONE
        if self._is_capturing:
            return self._during_capture(config)
        self._summary.of(call.kernel.name).calls[CHECKS] += 1
        if (passed := check(call, self._device, config, self._agreed_with(offer))) is None:
            return None
        if passed.evidence is Evidence.FULL and self._tunes:
            self._store_trust(passed.facts)
        return self._noted(config, passed.evidence)

    def _noted(self, config: Config, evidence: Evidence) -> Evidence:
        """A key is not checked for ever. Many weak checks count as a full one, and many empty ones as a failure."""
        checks = self._checks
        checks.add(config, evidence)
        if checks.count < MOST_CHECKS or evidence is Evidence.FULL:
            return evidence
        if checks.evidence is Evidence.NONE:
            raise Refused(f"{MOST_CHECKS} calls had constant outputs, on which a borrowed config cannot be checked")
        return Evidence.FULL

    def _during_capture(self, config: Config) -> Evidence:
        call, checks = self._call, self._checks
        if checks.config == config and checks.evidence is Evidence.WEAK:
            return Evidence.WEAK
        if autotuner_internals.has_cached_choice(call.tuner, call.arguments):
            raise Refused("a borrowed config cannot be checked during graph capture")
        inputs = ", on inputs that give more than a constant output" if checks.count else ""
        raise RuntimeError(
            f"{call} has no config that is known to be right, and none can be checked during graph capture; "
            f"make the call once before the capture{inputs}"
        )

    def _agreed_with(self, offer: _Offer) -> list[Config]:
        """The configs that agreed in tuning. They say nothing of another list, which may have gained the right one."""
        entry = offer.entry
        if entry is None or not entry.witnesses or entry.space_hash != self._call.space_hash:
            return []
        return [config for config in (*entry.witnesses, *entry.configs) if self._call.live(config) is not None]

    def _compile_witnesses(self, offer: _Offer) -> None:
        """So that the first real call, which will check the config, compiles nothing."""
        call = self._call
        for witness in witnesses_of(call, offer.config, self._agreed_with(offer), call.legal):
            with suppress(Exception):  # The check will take another.
                autotuner_internals.run_config(call.tuner, call.live(witness), call.args, call.kwargs)

    def _store_trust(self, facts: Facts) -> None:
        entry = self._entries.tuned()
        if entry is not None and len(entry.trusted) < MOST_TRUSTED:
            trusting = replace(entry, trusted=[*entry.trusted, facts])
            import_apart("tkernels.triton.tuning").store(trusting, self._summary)
