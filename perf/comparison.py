"""Two runs on one device, with each change judged against the noise that the runs measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row, Timing

Clock = Literal["device", "wall"]
Verdict = Literal[
    "slower", "faster", "same", "fails", "fixed", "still fails", "added", "removed", "other shapes", "no torch time"
]

# A spread within a run misses the drift between runs, so a change must also exceed these.
_LEAST_SHARE: dict[Clock, float] = {"device": 0.03, "wall": 0.10}
_LEAST_US = 1.0
# A host row has no time of torch's. Its rival is a bare allocation and launch.
_BARE = "bare"


@dataclass(frozen=True)
class Figure:
    """One median of a row in both runs, in microseconds."""

    variant: str
    clock: Clock
    old_us: float
    new_us: float
    noise_us: float
    # How many times longer the machine took for the same work in the new run. The change is net of this.
    drift: float = 1.0

    @property
    def change(self) -> float:
        return self.new_us / self.drift / self.old_us - 1

    @property
    def verdict(self) -> Verdict:
        if abs(self.new_us / self.drift - self.old_us) <= self.noise_us:
            return "same"
        return "slower" if self.change > 0 else "faster"


@dataclass(frozen=True)
class Change:
    """`figure` is None where times cannot be compared. `control` is torch's: if it moved too, so did the machine."""

    row: Row
    verdict: Verdict
    figure: Figure | None = None
    control: Figure | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "fails")


def compare_runs(old: Results, new: Results, *, relative: bool = False) -> list[Change]:
    """A change for each time of tkernels that both runs hold, and one for each row that has none.

    If `relative`, a time is judged by its ratio to torch's in the same run, which a load on the machine moves less.
    """
    if (old.device, old.is_gpu) != (new.device, new.is_gpu):
        raise ValueError(f"the runs were measured on different devices, {old.device!r} and {new.device!r}")
    old_rows, new_names = {row.name: row for row in old.rows}, {row.name for row in new.rows}
    changes = [change for row in new.rows for change in compare_rows(old_rows.get(row.name), row, new.is_gpu, relative)]
    if not any(change.figure or change.verdict in ("fails", "fixed") for change in changes):
        raise ValueError(
            "the runs have no timed row with the same name and shapes" + (", and a time of torch's" if relative else "")
        )
    return changes + [Change(row, "removed") for row in old.rows if row.name not in new_names]


def compare_rows(old: Row | None, new: Row, is_gpu: bool, relative: bool = False) -> Iterator[Change]:
    rival = _BARE if new.group == "host" and TORCH not in new.timings else TORCH
    if new.failure is not None:
        yield Change(new, "still fails" if old is not None and old.failure is not None else "fails")
    elif old is None:
        yield Change(new, "added")
    elif old.failure is not None:
        yield Change(new, "fixed")
    elif work_of(old) != work_of(new):
        yield Change(new, "other shapes")
    elif relative and not (rival in old.timings and rival in new.timings):
        yield Change(new, "no torch time")
    else:
        has_device_times = is_gpu and new.group != "host" and old.waits == new.waits
        clocks: tuple[Clock, ...] = ("device", "wall") if has_device_times else ("wall",)
        for variant in (AUTO, DEFAULT, TUNED):
            for clock in clocks:
                if figure := _figure(old, new, variant, clock):
                    figure = _relative_to(rival, figure, old, new) if relative else figure
                    yield Change(new, figure.verdict, figure, _figure(old, new, TORCH, clock))


def is_headline(change: Change, is_gpu: bool) -> bool:
    """Whether it is of the time that speed-ups are taken from."""
    figure = change.figure
    return figure is not None and (figure.variant, figure.clock) == (AUTO, "device" if is_gpu else "wall")


def work_of(row: Row) -> tuple[object, ...]:
    """What must be equal for the times of two rows to be comparable."""
    return row.name, row.op, row.group, row.shapes, row.scale


def median_and_spread(timing: Timing, clock: Clock) -> tuple[float, float]:
    return (timing.device_us, timing.device_spread_us) if clock == "device" else (timing.wall_us, timing.wall_spread_us)


def relative_spread(timing: Timing, clock: Clock) -> float:
    median, spread = median_and_spread(timing, clock)
    return spread / median


def _relative_to(rival: str, figure: Figure, old: Row, new: Row) -> Figure:
    """A ratio is as uncertain as its two times together."""
    clock = figure.clock
    before, after = (median_and_spread(row.timings[rival], clock)[0] for row in (old, new))
    spread = sum(
        math.hypot(*(relative_spread(row.timings[name], clock) for name in (figure.variant, rival)))
        for row in (old, new)
    )
    noise_us = max(max(spread, _LEAST_SHARE[clock]) * figure.old_us, _LEAST_US)
    return replace(figure, noise_us=noise_us, drift=after / before)


def _figure(old: Row, new: Row, variant: str, clock: Clock) -> Figure | None:
    if variant not in old.timings or variant not in new.timings:
        return None
    old_us, old_spread = median_and_spread(old.timings[variant], clock)
    new_us, new_spread = median_and_spread(new.timings[variant], clock)
    noise_us = max(old_spread + new_spread, _LEAST_SHARE[clock] * old_us, _LEAST_US)
    return Figure(variant, clock, old_us, new_us, noise_us)
