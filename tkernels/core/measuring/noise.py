"""The one rule for whether two times differ by more than noise. The tuner and the dashboard both use it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Clock = Literal["device", "wall"]

# The spread within one run misses the drift between runs. So a difference must also exceed these floors.
LEAST_SHARE: dict[Clock, float] = {"device": 0.03, "wall": 0.10}
LEAST_US = 1.0


def interquartile_range(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    lower, _, upper = statistics.quantiles(samples, method="inclusive")
    return upper - lower


class Time(NamedTuple):
    """A median and its interquartile range."""

    us: float
    spread_us: float = 0.0

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Time":
        return cls(statistics.median(samples_us), interquartile_range(samples_us))


@dataclass(frozen=True)
class Speedup:
    """The ratio of two times. `noise` is the largest gap that still counts as a tie, as a share of the shorter time."""

    value: float
    noise: float

    @classmethod
    def of(cls, ours: Time, theirs: Time, clock: Clock) -> "Speedup":
        noise = max(ours.spread_us + theirs.spread_us, LEAST_US) / min(ours.us, theirs.us)
        return cls(theirs.us / ours.us, max(noise, LEAST_SHARE[clock]))

    @classmethod
    def mean(cls, speedups: Sequence["Speedup"]) -> "Speedup":
        """The geometric mean. The noise is averaged alike, so that a mean of ties is a tie."""
        noise = statistics.geometric_mean(1 + each.noise for each in speedups) - 1
        return cls(statistics.geometric_mean(each.value for each in speedups), noise)

    @property
    def verdict(self) -> Literal["win", "tie", "loss"]:
        if round(max(self.value, 1 / self.value) - 1 - self.noise, 9) <= 0:
            return "tie"
        return "win" if self.value > 1 else "loss"
