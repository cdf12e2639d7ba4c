"""The judge for a machine with a GPU.

One worker process checks and times the configs (`trials.py`), while the spare cores compile those that it will need
next (`compilers.py`). At the end, the best few are checked again, and race each other and torch (`racing.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.bucket_ends import BucketEnds, Sizes
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.op_source import OpSource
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

T = TypeVar("T")

# The search and the measuring worker each keep a core to themselves.
_RESERVED_CORES = 2


class Measurer:
    """A `Judge` for one GPU. `where` is the torch device of the inputs. `Judge` describes the methods."""

    kind: Literal["measured", "estimated"] = "measured"

    def __init__(self, gpu: Device, where: torch.device, seed: int, timeout: float) -> None:
        self.device = gpu.model
        self._where = where
        self._seed = seed
        self._timeout = timeout
        self._worker = Worker(environment={})

        # Compiling ahead needs spare cores, and an architecture for which there is a stand-in.
        spare_cores = compilers.usable_cores() - _RESERVED_CORES
        self._compilers = None
        self.guesses = 0
        if spare_cores > 0 and gpu.arch in TARGETS:
            self._compilers = compilers.Compilers(spare_cores, gpu.arch, _compile, timeout)
            self.guesses = self._compilers.guesses

    def space_for(self, op: Op, key: Key) -> Space:
        return op.space_for(key)

    def begin(self, source: OpSource, key: Key) -> None:
        self._source = source
        self._key = key
        # Start all the processes before waiting for any, so that they start side by side.
        self._worker.start()
        if self._compilers:
            self._compilers.start()

        outlined = self._prepare()
        if self._compilers:
            self._compilers.begin(source, outlined)

    def expect(self, configs: Sequence[Config]) -> None:
        if self._compilers:
            self._compilers.expect(configs)

    def cost(self, config: Config, best: float) -> float:
        # Compiling ahead only saves time. If it has not begun, or has failed, the worker compiles the config itself.
        if self._compilers:
            self._compilers.wait_if_begun(config)
        return self._call(self._timeout, trials.measure, config, best)

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        self.expect(())  # Nothing more needs compiling.
        ends = BucketEnds(self._key, default, self._compare)

        # The finalists are the default and the fastest configs, as far as they pass a second check.
        finalists: dict[str, Config] = {}
        trusted: dict[str, list[Facts]] = {}
        rejected = []
        for trial in ranked:
            if len(finalists) >= FINALISTS and trial.config != default:
                continue
            name = keys.describe(trial.config)
            try:
                trusted[name] = self._check_again(trial.config, ends)
                finalists[name] = trial.config
            except Failure as error:
                rejected.append(TrialSummary(config=trial.config, failure=str(error)))
        if not finalists:
            raise Failure(f"no config passed its second check: {rejected[-1].failure}")

        runners = len(finalists) + 1  # torch takes part too.
        samples = self._call(self._timeout * runners, trials.race, finalists)
        verdict = verdict_of(samples, finalists, default)
        return replace(verdict, rejected=rejected, trusted=trusted[keys.describe(verdict.best_config)])

    def close(self) -> None:
        self._worker.close()
        if self._compilers:
            self._compilers.close()

    def _check_again(self, config: Config, ends: BucketEnds) -> list[Facts]:
        """Return where the config is trusted, or raise `Failure` if it is wrong."""
        # Its trial may have been part of another run, and a kernel with a data race can be right once by luck.
        self._call(self._timeout, trials.check, config)
        if self._source.op.is_built_in:  # A built-in op is right in every config.
            return []
        return ends.trusted_facts(config)

    # Calls of the measuring worker

    def _prepare(self) -> tuple[Any, ...]:
        return self._worker.call(SETUP_SECONDS, trials.prepare, self._source, self._key, self._where, self._seed)

    def _call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        self._prepare()  # The worker may be new, and its start must not count against the config's timeout.
        return self._worker.call(timeout, function, *args)

    def _compare(self, config: Config, sizes: Sizes) -> Facts:
        return self._call(self._timeout, trials.compare_on_gpu, config, sizes, self._where, self._seed)


def verdict_of(samples: dict[str, Samples], finalists: dict[str, Config], default: Config) -> Verdict:
    """Judge a race. torch wins if it beats the best config on the device, or with the host's time included."""
    configs = list(finalists.values())
    finalist_samples = [samples[name] for name in finalists]
    best = winner_of(configs, [Time.of(each.device_us) for each in finalist_samples], default)

    ours = finalist_samples[best]
    theirs = samples[trials.TORCH]
    torch_wins_on_device = is_faster(Time.of(theirs.device_us), Time.of(ours.device_us))
    torch_wins_overall = is_faster(Time.of(theirs.wall_us), Time.of(ours.wall_us), clock="wall")

    default_cost = None
    if default in configs:
        default_cost = round(finalist_samples[configs.index(default)].device_median, 3)
    return Verdict(
        best_config=configs[best],
        best_cost=round(ours.device_median, 3),
        winner="torch" if torch_wins_on_device or torch_wins_overall else "triton",
        default_cost=default_cost,
        torch_cost=round(theirs.device_median, 3),
    )


def _compile(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> None:
    """Fill Triton's cache. The launches are dropped, so that the compiling worker has nothing to send back."""
    compilers.launches_of(source, outlined, target, config)
