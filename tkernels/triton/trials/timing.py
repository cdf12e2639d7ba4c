"""Timing a call's configs: with the kernel's own `do_bench` if it has one, else with the device's timer."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tkernels.autotune.measuring import trials as rounds
from tkernels.core.devices import Device
from tkernels.core.measuring.noise import Time, interquartile_range
from tkernels.core.private import autotuner_internals
from tkernels.core.space import Config
from tkernels.triton.trials.launches import CannotTry, Trials
from tkernels.triton.trials.snapshot import Piece

Found = TypeVar("Found")

# A `do_bench` takes many samples by itself, so a race has few rounds of it.
_RACE_ROUNDS = 3


def _restore(pieces: Sequence[Piece]) -> None:
    for piece in reversed(pieces):
        piece.restore()


class Stopwatch:
    """Times with the device's timer. Times are in microseconds, and leave out putting the arguments back."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        # For each set of arguments that configs both read and write: the pieces to put back before every launch.
        self._state: dict[frozenset[str], list[Piece]] = {}

    def within_benchmarker(self, work: Callable[[], Found]) -> Found:
        """Do some work that launches configs and needs no time."""
        return work()

    def _changing_state(self, config: Config) -> list[Piece]:
        """A kernel that advances an index could not run twice without this. Of a large cache it takes what changes."""
        trials = self._trials
        is_known = trials.prepare(config).written is not None
        names = frozenset(filter(trials.is_read, trials.written))

        def probe() -> list[Piece]:
            pieces = [piece for piece in trials.outputs() if piece.name in names]
            whole = {name for name in names if is_known and sum(piece.name == name for piece in pieces) == 1}
            with trials.launched(config):
                return [piece for piece in pieces if piece.name in whole or piece.is_changed()]

        if names not in self._state:
            self._state[names] = self.within_benchmarker(probe)
        trials.restore()
        return self._state[names]

    def time(self, config: Config, best_us: float) -> float:
        raise NotImplementedError

    def race(self, configs: Sequence[Config]) -> list[Time]:
        """The configs take turns, so that a drift in the GPU's clock falls on all alike."""
        raise NotImplementedError


class _DeviceTimer(Stopwatch):
    def __init__(self, trials: Trials, device: Device) -> None:
        super().__init__(trials)
        try:
            self._timer = device.timer()
        except torch.OutOfMemoryError:
            raise CannotTry("there is no memory for the timer to clear the GPU's cache with") from None
        except RuntimeError as error:
            raise CannotTry(f"there is no GPU, and the kernel has no do_bench: {error}") from None

    def time(self, config: Config, best_us: float) -> float:
        timer = partial(self._timer, reset=partial(_restore, self._changing_state(config)))
        return rounds.median_us(timer, self._trials.launcher(config), best_us)

    def race(self, configs: Sequence[Config]) -> list[Time]:
        state = [*dict.fromkeys(piece for config in configs for piece in self._changing_state(config))]
        calls = {str(at): self._trials.launcher(config) for at, config in enumerate(configs)}
        samples = self._timer(calls, rounds.FINAL_ROUNDS, reset=partial(_restore, state))
        return [Time.of(samples[name].device_us) for name in calls]


class _OwnBenchmarker(Stopwatch):
    """Every launch is made inside the `do_bench`, as Triton makes it. It may be there to undo what a launch leaves."""

    def __init__(self, trials: Trials, do_bench: Callable[..., Any]) -> None:
        super().__init__(trials)
        self._do_bench = do_bench
        self._restoring_us: dict[tuple[Piece, ...], float] = {}

    def within_benchmarker(self, work: Callable[[], Found]) -> Found:
        found: list[Found] = []

        def once() -> None:
            if not found:
                found.append(work())

        try:
            self._do_bench(once, quantiles=(0.5, 0.2, 0.8))
        except Exception:
            if not found:  # Otherwise it has only failed to time calls that do nothing.
                raise
        once()
        return found[0]

    def _benchmark(self, config: Config, state: Sequence[Piece], restores: int) -> Time:
        launch = self._trials.launcher(config)

        def call() -> None:
            for _ in range(restores):
                _restore(state)
            launch()

        median, *outer = 1e3 * np.ravel(self._do_bench(call, quantiles=(0.5, 0.2, 0.8)))
        return Time(float(median), float(np.ptp(outer or [0.0])))

    def _time(self, config: Config) -> Time:
        """A `do_bench` times all that its call does. What putting back costs shows when that is done twice."""
        state = tuple(self._changing_state(config))
        time = self._benchmark(config, state, restores=1)
        if state and state not in self._restoring_us:
            extra_us = self._benchmark(config, state, restores=2).us - time.us
            self._restoring_us[state] = extra_us if 0 < extra_us < time.us else 0.0
        return time._replace(us=time.us - self._restoring_us.get(state, 0.0))

    def time(self, config: Config, best_us: float) -> float:
        return self._time(config).us

    def race(self, configs: Sequence[Config]) -> list[Time]:
        def over_rounds(times: Sequence[Time]) -> Time:
            medians = [time.us for time in times]
            within_a_round = statistics.median(time.spread_us for time in times)
            return Time(statistics.median(medians), max(within_a_round, interquartile_range(medians)))

        each_round = [[self._time(config) for config in configs] for _ in range(_RACE_ROUNDS)]
        return [over_rounds(times) for times in zip(*each_round, strict=True)]


def stopwatch_for(trials: Trials, device: Device) -> Stopwatch:
    do_bench = autotuner_internals.own_benchmarker(trials.call.tuner)
    return _DeviceTimer(trials, device) if do_bench is None else _OwnBenchmarker(trials, do_bench)
