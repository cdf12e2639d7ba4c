"""Timing of rival calls. They take turns, so that a drift in clocks or load falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from tkernels.core.private import torch_internals

Calls = Mapping[str, Callable[[], object]]


@dataclass
class Samples:
    """Microseconds for each round: on the device alone, and from the call until its result is ready.

    Where the device cannot be timed alone, both are the wall time: on a CPU, and if any rival waits for the GPU.
    """

    device_us: list[float] = field(default_factory=list)
    wall_us: list[float] = field(default_factory=list)
    # Filled only if a rival waits for the GPU: the time without the host's work before its first wait.
    head_started_us: list[float] = field(default_factory=list)

    @property
    def device_median(self) -> float:
        return statistics.median(self.device_us)

    @property
    def wall_median(self) -> float:
        return statistics.median(self.wall_us)


class Timer(Protocol):
    def __call__(self, calls: Calls, rounds: int, reset: Callable[[], object] = ...) -> dict[str, Samples]:
        """`reset` runs before each call, and is not timed."""


def _wall_us(call: Callable[[], object], reset: Callable[[], object]) -> float:
    reset()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def time_on_cpu(calls: Calls, rounds: int, reset: Callable[[], object] = lambda: None) -> dict[str, Samples]:
    samples = {name: Samples() for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wall_us(call, reset)  # Untimed, so that the timed call does not inherit a rival's caches and heap.
            elapsed = _wall_us(call, reset)
            samples[name].device_us.append(elapsed)
            samples[name].wall_us.append(elapsed)
    return samples


class GpuTimer:
    """Times calls with CUDA events, each from a cold L2 cache.

    For the device time, the GPU is kept busy while the host queues the call. This *head start* hides the host's work.
    """

    _WARM_UP_CALLS = 3  # Compile, record the plan, replay it.
    _CYCLES_PER_US = 2000
    _LONGEST_HEAD_START_US = 30_000

    def __init__(self, index: int) -> None:
        self.index = index
        cache_bytes = torch.cuda.get_device_properties(index).L2_cache_size
        self._evictor = torch.empty(max(4 * cache_bytes, 2**26), dtype=torch.int8, device=index)

    def __call__(self, calls: Calls, rounds: int, reset: Callable[[], object] = lambda: None) -> dict[str, Samples]:
        samples, waits = {name: Samples() for name in calls}, dict.fromkeys(calls, 0)
        with torch.cuda.device(self.index):
            host_us = {
                name: min(_wall_us(call, reset) for _ in range(self._WARM_UP_CALLS)) for name, call in calls.items()
            }
            for _ in range(rounds):
                for name, call in calls.items():
                    reset()
                    device_us, has_waited = self._with_head_start(call, host_us[name])
                    waits[name] += has_waited
                    samples[name].device_us.append(device_us)
                    reset()
                    samples[name].wall_us.append(self._latency_us(call))
        # A head start ends when a call first waits for the GPU, which is unfair to that call. So use wall times.
        if any(2 * count > rounds for count in waits.values()):
            return {name: Samples([*each.wall_us], each.wall_us, each.device_us) for name, each in samples.items()}
        return samples

    def _with_head_start(self, call: Callable[[], object], host_us: float) -> tuple[float, bool]:
        """The time between two events around the call, and whether the call outlasted its head start."""
        held, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        began = time.perf_counter()
        held.record()
        self._evictor.zero_()
        # The GPU waits while the host queues the call, so gaps between launches are not counted as device time.
        torch_internals.keep_gpu_busy(int(min(3 * host_us + 100, self._LONGEST_HEAD_START_US) * self._CYCLES_PER_US))
        start.record()
        call()
        queuing_ms = (time.perf_counter() - began) * 1e3
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3, queuing_ms >= held.elapsed_time(start)

    def _latency_us(self, call: Callable[[], object]) -> float:
        self._evictor.zero_()
        stream = torch.cuda.current_stream()
        stream.synchronize()
        start = time.perf_counter()
        call()
        stream.synchronize()
        return (time.perf_counter() - start) * 1e6
