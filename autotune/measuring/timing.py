"""Timing configs on a GPU: one worker measures while the other cores compile what it will need next."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.portable import OpSource
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Failure, Worker
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.keys import Key
from tkernels.core.op import Op
from tkernels.core.space import Config, Space
from tkernels.core.timers import Samples
from tkernels.testing import TARGETS

Result = TypeVar("Result")

FINALISTS = 3
# A smaller share of a time is no difference, however steady the samples.
LEAST_GAIN = 0.02
# The search and the measuring worker each keep a core to themselves.
_RESERVED_CORES = 2


def is_faster(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the first median is the lower by more than noise: two standard errors, and `LEAST_GAIN`."""

    def standard_error(times: Sequence[float]) -> float:
        lower, _, upper = statistics.quantiles(times)
        return 0.93 * (upper - lower) / math.sqrt(len(times))  # Of a median, if the bulk of the samples is normal.

    noise = 2 * math.hypot(standard_error(first), standard_error(second))
    return statistics.median(second) - statistics.median(first) > max(noise, LEAST_GAIN * statistics.median(second))


def verdict_of(samples: dict[str, Samples], finalists: dict[str, Config], default: Config) -> Verdict:
    best = min(finalists, key=lambda name: samples[name].device_median)
    usual = next((name for name, config in finalists.items() if config == default), None)
    if usual is not None and not is_faster(samples[best].device_us, samples[usual].device_us):
        best = usual
    ours, theirs = samples[best], samples[trials.TORCH]
    torch_wins = is_faster(theirs.device_us, ours.device_us) or is_faster(theirs.wall_us, ours.wall_us)
    return Verdict(
        best_config=finalists[best],
        best_cost=round(ours.device_median, 3),
        winner="torch" if torch_wins else "triton",
        default_cost=None if usual is None else round(samples[usual].device_median, 3),
        torch_cost=round(theirs.device_median, 3),
    )


def _compile(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> None:
    compilers.launches_of(source, outlined, target, config)


class Measurer:
    kind: Literal["measured", "estimated"] = "measured"

    def __init__(self, gpu: Device, where: torch.device, seed: int, timeout: float) -> None:
        self.device, self._where, self._seed, self._timeout = gpu.model, where, seed, timeout
        self._worker = Worker({})
        spare_cores = compilers.usable_cores() - _RESERVED_CORES
        self._compilers = None
        if spare_cores > 0 and gpu.arch in TARGETS:
            self._compilers = compilers.Compilers(spare_cores, gpu.arch, _compile, timeout)
        self.guesses = self._compilers.guesses if self._compilers else 0

    def space_for(self, op: Op, key: Key) -> Space:
        return op.space_for(key)

    def begin(self, source: OpSource, key: Key) -> None:
        self._source, self._key = source, key
        self._worker.start()
        if self._compilers:
            self._compilers.start()
        outlined = self._prepare()
        if self._compilers:
            self._compilers.begin(source, outlined)

    def _prepare(self) -> tuple[Any, ...]:
        return self._worker.call(SETUP_SECONDS, trials.prepare, self._source, self._key, self._where, self._seed)

    def _call(self, timeout: float, function: Callable[..., Result], *args: Any) -> Result:
        self._prepare()  # The worker may be new, and its start is not the config's fault.
        return self._worker.call(timeout, function, *args)

    def expect(self, configs: Sequence[Config]) -> None:
        if self._compilers:
            self._compilers.expect(configs)

    def cost(self, config: Config, best: float) -> float:
        # Compiling ahead only saves time. What it has not begun, or has failed at, the worker compiles for itself.
        if self._compilers:
            self._compilers.wait_if_begun(config)
        return self._call(self._timeout, trials.measure, config, best)

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        self.expect(())
        finalists: dict[str, Config] = {}
        rejected = []
        for trial in ranked:
            if len(finalists) < FINALISTS or trial.config == default:
                try:
                    # Again, as the trial may be another run's, and a kernel with a race can be right by luck.
                    self._call(self._timeout, trials.check, trial.config)
                    finalists[keys.describe(trial.config)] = trial.config
                except Failure as error:
                    rejected.append(TrialSummary(config=trial.config, failure=str(error)))
        if not finalists:
            raise Failure(f"no config passed its second check: {rejected[-1].failure}")
        samples = self._call(self._timeout * (len(finalists) + 1), trials.race, finalists)
        return replace(verdict_of(samples, finalists, default), rejected=rejected)

    def close(self) -> None:
        self._worker.close()
        if self._compilers:
            self._compilers.close()
