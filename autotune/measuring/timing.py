"""Timing configs on a GPU: one worker measures while the other cores compile what it will need next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.bucket_ends import BucketEnds, Sizes
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.portable import OpSource
from tkernels.autotune.measuring.racing import FINALISTS, is_faster, winner_of
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Failure, Worker
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.devices import Device
from tkernels.core.keys import Key
from tkernels.core.measuring.noise import Time
from tkernels.core.measuring.timers import Samples
from tkernels.core.space import Config, Space
from tkernels.core.tables.table_files import Facts
from tkernels.testing import TARGETS

Result = TypeVar("Result")

# The search and the measuring worker each keep a core to themselves.
_RESERVED_CORES = 2


def verdict_of(samples: dict[str, Samples], finalists: dict[str, Config], default: Config) -> Verdict:
    names, configs = list(finalists), list(finalists.values())
    best = winner_of(configs, [Time.of(samples[name].device_us) for name in names], default)
    ours, theirs = samples[names[best]], samples[trials.TORCH]
    torch_wins_on_device = is_faster(Time.of(theirs.device_us), Time.of(ours.device_us))
    torch_wins_overall = is_faster(Time.of(theirs.wall_us), Time.of(ours.wall_us), "wall")
    return Verdict(
        best_config=configs[best],
        best_cost=round(ours.device_median, 3),
        winner="torch" if torch_wins_on_device or torch_wins_overall else "triton",
        default_cost=round(samples[names[configs.index(default)]].device_median, 3) if default in configs else None,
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

    def _compare(self, config: Config, sizes: Sizes) -> Facts:
        return self._call(self._timeout, trials.compare_on_gpu, config, sizes, self._where, self._seed)

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        self.expect(())
        ends = BucketEnds(self._key, default, self._compare)
        finalists: dict[str, Config] = {}
        trusted: dict[str, list[Facts]] = {}
        rejected = []
        for trial in ranked:
            if len(finalists) < FINALISTS or trial.config == default:
                name = keys.describe(trial.config)
                try:
                    # Again, as the trial may be another run's, and a kernel with a race can be right by luck.
                    self._call(self._timeout, trials.check, trial.config)
                    trusted[name] = [] if self._source.op.is_built_in else ends.trusted_facts(trial.config)
                    finalists[name] = trial.config
                except Failure as error:
                    rejected.append(TrialSummary(config=trial.config, failure=str(error)))
        if not finalists:
            raise Failure(f"no config passed its second check: {rejected[-1].failure}")
        samples = self._call(self._timeout * (len(finalists) + 1), trials.race, finalists)
        verdict = verdict_of(samples, finalists, default)
        return replace(verdict, rejected=rejected, trusted=trusted[keys.describe(verdict.best_config)])

    def close(self) -> None:
        self._worker.close()
        if self._compilers:
            self._compilers.close()
