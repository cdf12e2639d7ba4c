"""The times of a benchmark's rows, in the form that the rule for noise takes."""

import math

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.results import Row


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
