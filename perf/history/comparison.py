"""Compares two runs on one device, row by row. A change counts only if it exceeds the noise that the runs measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tkernels.core.measuring.noise import LEAST_SHARE, Clock, Speedup, Time
from tkernels.perf.history.clocks import adjust_for_machine_speed, clocks_of, time_of, work_of
from tkernels.perf.history.machine import Slowness, noise_of_scatter, slowness_by_run, usual_scatter
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row

# The first three judge a pair of times. The others say why a row has no such pair.
Verdict = Literal["slower", "faster", "same", "fails", "fixed", "still fails", "added", "removed", "other shapes"]

# Only these are judged. A rival that gets slower is not a regression of tkernels.
OUR_VARIANTS = (AUTO, DEFAULT, TUNED)

_VERDICT_OF_SPEEDUP: dict[str, Verdict] = {"win": "faster", "tie": "same", "loss": "slower"}


@dataclass(frozen=True)
class TimeChange:
    """An old and a new time of one variant on one clock."""

    variant: str
    clock: Clock
    old: Time
    new: Time
    # A share of the time that counts as noise whatever the spreads are.
    least_noise: float = 0.0

    @property
    def growth(self) -> float:
        """The increase as a share of the old time. It is 0.5 for a time that went from 100 to 150."""
        return self.new.us / self.old.us - 1

    @property
    def noise(self) -> float:
        """The largest difference that still counts as "same", as a share of the old time."""
        # `Speedup.noise` is a share of the shorter of the two times.
        return self._speedup.noise * min(self.new.us / self.old.us, 1)

    @property
    def verdict(self) -> Verdict:
        return _VERDICT_OF_SPEEDUP[self._speedup.verdict]

    @property
    def _speedup(self) -> Speedup:
        speedup = Speedup.of(self.new, self.old, self.clock)
        return replace(speedup, noise=max(speedup.noise, self.least_noise))


def least_noise_of(clock: Clock, *, relative: bool) -> float:
    """A ratio to the rival has the noise of two times."""
    return LEAST_SHARE[clock] * (math.sqrt(2) if relative else 1)


@dataclass(frozen=True)
class RowChange:
    """The verdict on one time of a row, or on the whole row if its times cannot be compared."""

    row: Row
    verdict: Verdict
    # The two times that were judged. It is None for a verdict on the whole row.
    time_change: TimeChange | None = None
    # If torch's time moved as well, the cause may be the machine.
    torch_change: TimeChange | None = None
    # Whether this is the time from which the row's speed-up is computed.
    is_headline: bool = False

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "fails")


def compare_runs(old: Results, new: Results, *, relative: bool = False) -> list[RowChange]:
    """Judge every time of tkernels that both runs hold. A row that cannot be compared gets a verdict that says why.

    Args:
        relative: Judge each time by its ratio to torch's time in the same run. A busy machine affects that ratio
            less than it affects the time itself.

    Raises:
        ValueError: The runs are from different devices or numbers of threads, or they have nothing to compare.
    """
    if (old.device, old.is_gpu) != (new.device, new.is_gpu):
        raise ValueError(f"the runs were measured on different devices, {old.device!r} and {new.device!r}")
    if old.threads and new.threads and old.threads != new.threads:
        raise ValueError(f"the runs used different numbers of threads, {old.threads} and {new.threads}")

    slowness = {clock: Slowness() if relative else slowness_by_run([old, new], clock)[1] for clock in LEAST_SHARE}
    old_rows = {row.name: row for row in old.rows}
    changes: list[RowChange] = []
    for row in new.rows:
        changes += _compare_rows(old_rows.get(row.name), row, is_gpu=new.is_gpu, relative=relative, slowness=slowness)

    if not any(change.time_change or change.verdict in ("fails", "fixed") for change in changes):
        raise ValueError("the runs have no timed row with the same name and shapes")

    new_names = {row.name for row in new.rows}
    removed = [RowChange(row, "removed") for row in old.rows if row.name not in new_names]
    return _with_scatter_as_noise(changes) + removed


def _with_scatter_as_noise(changes: list[RowChange]) -> list[RowChange]:
    """If most rows have moved by some amount, one way or the other, a row that does so too has not changed."""
    noise = {}
    for clock in LEAST_SHARE:
        pairs = [change.time_change for change in changes if change.time_change and change.time_change.clock == clock]
        noise[clock] = noise_of_scatter(usual_scatter([[1 + pair.growth for pair in pairs]]))

    judged = []
    for change in changes:
        if (pair := change.time_change) is not None:
            pair = replace(pair, least_noise=max(pair.least_noise, noise[pair.clock]))
            change = replace(change, time_change=pair, verdict=pair.verdict)
        judged.append(change)
    return judged


def _compare_rows(
    old: Row | None, new: Row, *, is_gpu: bool, relative: bool, slowness: dict[Clock, Slowness]
) -> Iterator[RowChange]:
    if new.failure is not None:
        failed_before = old is not None and old.failure is not None
        yield RowChange(new, "still fails" if failed_before else "fails")
    elif old is None:
        yield RowChange(new, "added")
    elif old.failure is not None:
        yield RowChange(new, "fixed")
    elif work_of(old) != work_of(new):
        yield RowChange(new, "other shapes")
    else:
        yield from _compare_our_times(old, new, is_gpu=is_gpu, relative=relative, slowness=slowness)


def _compare_our_times(
    old: Row, new: Row, *, is_gpu: bool, relative: bool, slowness: dict[Clock, Slowness]
) -> Iterator[RowChange]:
    clocks = clocks_of(old, new, is_gpu=is_gpu)
    for variant in OUR_VARIANTS:
        for clock in clocks:
            change = compare_time(old, new, variant, clock, relative=relative)
            if change is None:
                continue
            factor = slowness[clock].of(new)
            change = replace(change, new=Time(change.new.us / factor, change.new.spread_us / factor))
            yield RowChange(
                row=new,
                verdict=change.verdict,
                time_change=change,
                torch_change=compare_time(old, new, TORCH, clock),
                is_headline=variant == AUTO and clock == clocks[0],
            )


def compare_time(old: Row, new: Row, variant: str, clock: Clock, *, relative: bool = False) -> TimeChange | None:
    """Pair one time of two rows, or return None if either row lacks it.

    With `relative`, the new time is corrected for the change in the rival's time. Rows that have no rival
    in common are compared by their plain times.
    """
    old_time = time_of(old, variant, clock)
    new_time = time_of(new, variant, clock)
    if old_time is None or new_time is None:
        return None

    rival_name = _common_rival(old, new) if relative else None
    rival = None if rival_name is None else compare_time(old, new, rival_name, clock)
    if rival is not None:
        # The old time keeps its value, but its spread grows by that of the rival.
        old_time = adjust_for_machine_speed(old_time, rival=rival.old, earlier_rival=rival.old)
        new_time = adjust_for_machine_speed(new_time, rival=rival.new, earlier_rival=rival.old)
    return TimeChange(variant, clock, old_time, new_time, least_noise_of(clock, relative=rival is not None))


def _common_rival(old: Row, new: Row) -> str | None:
    """Return torch if both rows timed it, or else the first other rival that both did."""
    if new.is_users_op and new.route == "torch":  # Its rival is the very code that it runs.
        return None
    rivals = [name for name in (TORCH, *old.timings) if name not in OUR_VARIANTS]
    return next((name for name in rivals if name in old.timings and name in new.timings), None)
