"""Times a call's configs, with the kernel's own `do_bench` if it has one, and else with the device's timer.

An argument that a kernel both reads and writes is its *state*. A kernel that advances an index, for example, cannot run
twice on the same state. So the state is put back before every timed launch, and the times leave that out.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tkernels.autotune.measuring.trials import FINAL_ROUNDS, median_us
from tkernels.core.devices import Device
from tkernels.core.measuring.noise import Time, interquartile_range
from tkernels.core.private import autotuner_internals
from tkernels.core.space import Config
from tkernels.triton.trials.launches import CannotTry, Trials
from tkernels.triton.trials.snapshot import SavedChunk

T = TypeVar("T")

# A `do_bench` takes many samples by itself, so a race needs only a few rounds of it.
_RACE_ROUNDS = 3
# Triton's autotuner asks a `do_bench` for these.
_QUANTILES = (0.5, 0.2, 0.8)


def stopwatch_for(trials: Trials, device: Device) -> "Stopwatch":
    do_bench = autotuner_internals.own_benchmarker(trials.call.tuner)
    if do_bench is None:
        return _DeviceStopwatch(trials, device)
    return _DoBenchStopwatch(trials, do_bench)


class Stopwatch:
    """The base of the two ways to time configs. All times are in microseconds."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        # The chunks to put back before every launch, by the names of the arguments that make up the state.
        self._state_chunks: dict[frozenset[str], list[SavedChunk]] = {}

    def time(self, config: Config, best_us: float) -> float:
        """Time one config. The time may be rough if it is far above `best_us`."""
        raise NotImplementedError

    def race(self, configs: Sequence[Config]) -> list[Time]:
        """Time several configs in turns, so that a drift in the GPU's clock affects them all alike."""
        raise NotImplementedError

    def within_benchmarker(self, work: Callable[[], T]) -> T:
        """Run `work`, which launches configs but needs no timing, where the kernel expects its trials to run."""
        return work()

    def _state_of(self, config: Config) -> list[SavedChunk]:
        """Prepare a config, and return the chunks to put back before each of its launches."""
        trials = self._trials
        trials.prepare(config)
        names = frozenset(name for name in trials.written if trials.is_read(name))
        if names not in self._state_chunks:
            self._state_chunks[names] = self.within_benchmarker(partial(self._find_state, config, names))
        trials.restore()
        return self._state_chunks[names]

    def _find_state(self, config: Config, names: frozenset[str]) -> list[SavedChunk]:
        """Launch once to see which chunks change. An argument of one chunk that the IR writes is taken in any case."""
        trials = self._trials
        chunks = [chunk for chunk in trials.outputs() if chunk.name in names]
        always_restored = set()
        if trials.prepare(config).written is not None:
            chunk_names = [chunk.name for chunk in chunks]
            always_restored = {name for name in names if chunk_names.count(name) == 1}

        with trials.launched(config):
            return [chunk for chunk in chunks if chunk.name in always_restored or chunk.is_changed()]


class _DeviceStopwatch(Stopwatch):
    """Times with the device's timer, which can put the state back outside the timed region."""

    def __init__(self, trials: Trials, device: Device) -> None:
        super().__init__(trials)
        try:
            self._timer = device.timer()
        except torch.OutOfMemoryError:
            raise CannotTry("there is no memory for the timer to clear the GPU's cache with") from None
        except RuntimeError as error:
            raise CannotTry(f"there is no GPU, and the kernel has no do_bench: {error}") from None

    def time(self, config: Config, best_us: float) -> float:
        reset = partial(_restore, self._state_of(config))
        return median_us(partial(self._timer, reset=reset), self._trials.launcher(config), best_us)

    def race(self, configs: Sequence[Config]) -> list[Time]:
        chunks = [chunk for config in configs for chunk in self._state_of(config)]
        reset = partial(_restore, list(dict.fromkeys(chunks)))
        launchers = {str(at): self._trials.launcher(config) for at, config in enumerate(configs)}
        samples = self._timer(launchers, FINAL_ROUNDS, reset=reset)
        return [Time.of(samples[name].device_us) for name in launchers]


class _DoBenchStopwatch(Stopwatch):
    """Times with the `do_bench` that the kernel's author chose.

    Every trial is launched inside the `do_bench`, as Triton's are, because its job may be to undo what a launch leaves.
    """

    def __init__(self, trials: Trials, do_bench: Callable[..., Any]) -> None:
        super().__init__(trials)
        self._do_bench = do_bench
        # How long it takes to put each state back.
        self._restore_us: dict[tuple[SavedChunk, ...], float] = {}

    def time(self, config: Config, best_us: float) -> float:
        return self._time_without_restore(config).us

    def race(self, configs: Sequence[Config]) -> list[Time]:
        rounds = []
        for _ in range(_RACE_ROUNDS):
            rounds.append([self._time_without_restore(config) for config in configs])
        return [_over_rounds(times) for times in zip(*rounds, strict=True)]

    def within_benchmarker(self, work: Callable[[], T]) -> T:
        results: list[T] = []

        def work_once() -> None:
            if not results:
                results.append(work())

        try:
            self._do_bench(work_once, quantiles=_QUANTILES)
        except Exception:
            # Once the work is done, the `do_bench` has only failed to time further calls that did nothing.
            if not results:
                raise
        work_once()  # The `do_bench` may never have called it.
        return results[0]

    def _time_without_restore(self, config: Config) -> Time:
        """A `do_bench` also times putting the state back. To find what that costs, time a call that does it twice."""
        state = tuple(self._state_of(config))
        time = self._benchmark(config, state, restores=1)
        if state and state not in self._restore_us:
            extra_us = self._benchmark(config, state, restores=2).us - time.us
            is_plausible = 0 < extra_us < time.us
            self._restore_us[state] = extra_us if is_plausible else 0.0
        return time._replace(us=time.us - self._restore_us.get(state, 0.0))

    def _benchmark(self, config: Config, state: Sequence[SavedChunk], *, restores: int) -> Time:
        launch = self._trials.launcher(config)

        def restore_and_launch() -> None:
            for _ in range(restores):
                _restore(state)
            launch()

        # A `do_bench` may ignore the quantiles, and return a single number.
        milliseconds = np.ravel(self._do_bench(restore_and_launch, quantiles=_QUANTILES))
        median_time, *outer_quantiles = 1e3 * milliseconds
        spread = np.ptp(outer_quantiles) if outer_quantiles else 0.0
        return Time(float(median_time), float(spread))


def _over_rounds(times: Sequence[Time]) -> Time:
    """Combine one config's rounds. The spread is that within a round or that between rounds, whichever is larger."""
    medians = [time.us for time in times]
    spread_within = statistics.median(time.spread_us for time in times)
    return Time(statistics.median(medians), max(spread_within, interquartile_range(medians)))


def _restore(chunks: Sequence[SavedChunk]) -> None:
    for chunk in reversed(chunks):
        chunk.restore()
