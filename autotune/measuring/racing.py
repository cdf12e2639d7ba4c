"""The final race of a study. Its trials lay seconds apart, and perhaps on several GPUs, so the best are timed again."""

from collections.abc import Sequence

from tkernels.core.measuring.noise import Clock, Speedup, Time
from tkernels.core.space import Config

FINALISTS = 3
# The least time that a results file can hold.
SHORTEST_US = 0.001


def is_faster(first: Time, second: Time, clock: Clock = "device") -> bool:
    """By more than noise."""
    first, second = (time._replace(us=max(time.us, SHORTEST_US)) for time in (first, second))
    return Speedup.of(first, second, clock).verdict == "win"


def winner_of(finalists: Sequence[Config], times: Sequence[Time], default: Config) -> int:
    """The position of the fastest finalist, or of the default unless that is slower by more than noise."""
    fastest = min(range(len(finalists)), key=lambda at: times[at].us)
    if default in finalists and not is_faster(times[fastest], times[finalists.index(default)]):
        return finalists.index(default)
    return fastest
