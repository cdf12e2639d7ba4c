"""The rules of the race that ends a measured study.

The trials of a study were timed seconds apart, and perhaps on several GPUs. So the best few are timed again, in turns.
"""

from collections.abc import Sequence

from tkernels.core.measuring.noise import Clock, Speedup, Time
from tkernels.core.space import Config

# This many of the fastest configs take part, and so does the default.
FINALISTS = 3
# The least time that a results file can hold.
SHORTEST_US = 0.001


def is_faster(first: Time, second: Time, clock: Clock = "device") -> bool:
    """Whether `first` is faster than `second` by more than noise."""
    first = first._replace(us=max(first.us, SHORTEST_US))
    second = second._replace(us=max(second.us, SHORTEST_US))
    return Speedup.of(first, second, clock).verdict == "win"


def winner_of(finalists: Sequence[Config], times: Sequence[Time], default: Config) -> int:
    """Return the position of the winner. The default wins unless the fastest finalist beats it by more than noise."""
    fastest = min(range(len(finalists)), key=lambda at: times[at].us)
    if default not in finalists:
        return fastest
    default_at = finalists.index(default)
    return fastest if is_faster(times[fastest], times[default_at]) else default_at
