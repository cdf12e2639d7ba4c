"""The one rule by which two times differ: for wins, losses and regressions alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal, NamedTuple

from tkernels.perf.results import Row

Clock = Literal["device", "wall"]

# A spread within a run misses the drift between runs, so a difference must also exceed these.
LEAST_SHARE: dict[Clock, float] = {"device": 0.03, "wall": 0.10}
_LEAST_US = 1.0


class Time(NamedTuple):
    """A median and its interquartile range."""

    us: float
    spread_us: float = 0.0


@dataclass(frozen=True)
class Speedup:
    """One time over another. `noise` is the largest difference that is no difference, as a share of the shorter."""

    value: float
    noise: float

    @classmethod
    def of(cls, ours: Time, theirs: Time, clock: Clock) -> "Speedup":
        noise = max(ours.spread_us + theirs.spread_us, _LEAST_US) / min(ours.us, theirs.us)
        return cls(theirs.us / ours.us, max(noise, LEAST_SHARE[clock]))

    @classmethod
    def mean(cls, speedups: Sequence["Speedup"]) -> "Speedup":
        """Geometric, of the noise too, so that a mean of ties is a tie."""
        noise = geometric_mean(1 + each.noise for each in speedups) - 1
        return cls(geometric_mean(each.value for each in speedups), noise)

    @property
    def verdict(self) -> Literal["win", "tie", "loss"]:
        if round(max(self.value, 1 / self.value) - 1 - self.noise, 9) <= 0:
            return "tie"
        return "win" if self.value > 1 else "loss"


def clocks_of(is_gpu: bool, *rows: Row) -> tuple[Clock, ...]:
    """Those on which all the rows were timed. Speed-ups are taken from the first."""
    has_device_times = is_gpu and not any(row.group == "host" or row.waits for row in rows)
    return ("device", "wall") if has_device_times else ("wall",)


def time_of(row: Row, variant: str, clock: Clock) -> Time | None:
    if row.failure is not None or (timing := row.timings.get(variant)) is None:
        return None
    if clock == "device":
        return Time(timing.device_us, timing.device_spread_us)
    return Time(timing.wall_us, timing.wall_spread_us)


def net_of(time: Time, rival: Time, earlier_rival: Time) -> Time:
    """`time`, had the machine been as fast as when the rival took `earlier_rival`. It is as uncertain as both."""
    us = time.us * earlier_rival.us / rival.us
    return Time(us, us * math.hypot(time.spread_us / time.us, rival.spread_us / rival.us))
