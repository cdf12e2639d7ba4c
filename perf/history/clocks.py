"""Reads a row's times as `Time` values, which the noise rule in `core/measuring/noise.py` can compare.

A *clock* is "device" for the time on the GPU, or "wall" for the elapsed time, which includes the host's work.
A *variant* is a name in `Row.timings`, such as "auto" or "torch".
"""

import math
from typing import NamedTuple

from tkernels.core.measuring.noise import Clock, Time
from tkernels.perf.results import Row


class TimedWork(NamedTuple):
    """What a row timed. The times of two rows can be compared only if their work is equal."""

    name: str
    op: str
    group: str
    shapes: str
    scale: float


def work_of(row: Row) -> TimedWork:
    return TimedWork(row.name, row.op, row.group, row.shapes, row.scale)


def clocks_of(*rows: Row, is_gpu: bool) -> tuple[Clock, ...]:
    """Return the clocks on which all of the rows were timed. Speed-ups are computed from the first one."""
    # What a program pays for its calls includes the host's work.
    if not is_gpu or any(row.group in ("host", "total") or row.waits for row in rows):
        return ("wall",)
    return ("device", "wall")


def time_of(row: Row, variant: str, clock: Clock) -> Time | None:
    """Return one time of a row, or None if the row failed or the variant was not timed."""
    timing = row.timings.get(variant)
    if row.failure is not None or timing is None:
        return None
    if clock == "device":
        return Time(timing.device_us, timing.device_spread_us)
    return Time(timing.wall_us, timing.wall_spread_us)


def adjust_for_machine_speed(time: Time, *, rival: Time, earlier_rival: Time) -> Time:
    """Scale `time` to the speed that the machine had in an earlier run.

    The rival serves as the measure of that speed: it took `rival` in this run, and `earlier_rival` in the earlier one.
    The spread of the result combines the relative spreads of `time` and `rival`.
    """
    us = time.us * earlier_rival.us / rival.us
    relative_spread = math.hypot(time.spread_us / time.us, rival.spread_us / rival.us)
    return Time(us, us * relative_spread)
