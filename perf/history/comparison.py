"""Two runs on one device, with each change judged against the noise that the runs measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tkernels.core.measuring.noise import Clock, Speedup, Time
from tkernels.perf.history.clocks import clocks_of, net_of, time_of
from tkernels.perf.results import AUTO, DEFAULT, TORCH, TUNED, Results, Row

Verdict = Literal[
    "slower", "faster", "same", "fails", "fixed", "still fails", "added", "removed", "other shapes", "no torch time"
]

OUR_VARIANTS = (AUTO, DEFAULT, TUNED)
_VERDICTS: dict[str, Verdict] = {"win": "faster", "tie": "same", "loss": "slower"}
# A host row has no time of torch's. Its rival is a bare allocation and launch.
_BARE = "bare"


@dataclass(frozen=True)
class Figure:
    """One time of a row, earlier and later."""

    variant: str
    clock: Clock
    old: Time
    new: Time

    @property
    def _speedup(self) -> Speedup:
        return Speedup.of(self.new, self.old, self.clock)

    @property
    def change(self) -> float:
        return self.new.us / self.old.us - 1

    @property
    def noise(self) -> float:
        """As a share of the old time, as the change is."""
        return self._speedup.noise * min(self.new.us / self.old.us, 1)

    @property
    def verdict(self) -> Verdict:
        return _VERDICTS[self._speedup.verdict]


@dataclass(frozen=True)
class Change:
    """`figure` is None where times cannot be compared. `control` is torch's: if it moved too, so did the machine."""

    row: Row
    verdict: Verdict
    figure: Figure | None = None
    control: Figure | None = None
    # Whether it is of the time that speed-ups are taken from.
    is_headline: bool = False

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
    changes = [change for row in new.rows for change in _changes(old_rows.get(row.name), row, new.is_gpu, relative)]
    if not any(change.figure or change.verdict in ("fails", "fixed") for change in changes):
        raise ValueError(
            "the runs have no timed row with the same name and shapes" + (", and a time of torch's" if relative else "")
        )
    return changes + [Change(row, "removed") for row in old.rows if row.name not in new_names]


def _changes(old: Row | None, new: Row, is_gpu: bool, relative: bool) -> Iterator[Change]:
    if new.failure is not None:
        yield Change(new, "still fails" if old is not None and old.failure is not None else "fails")
    elif old is None:
        yield Change(new, "added")
    elif old.failure is not None:
        yield Change(new, "fixed")
    elif work_of(old) != work_of(new):
        yield Change(new, "other shapes")
    elif relative and not all(_rival_of(row) in row.timings for row in (old, new)):
        yield Change(new, "no torch time")
    else:
        clocks = clocks_of(is_gpu, old, new)
        for variant in OUR_VARIANTS:
            for clock in clocks:
                if figure := figure_of(old, new, variant, clock, relative):
                    is_headline = (variant, clock) == (AUTO, clocks[0])
                    yield Change(new, figure.verdict, figure, figure_of(old, new, TORCH, clock), is_headline)


def work_of(row: Row) -> tuple[object, ...]:
    """What must be equal for the times of two rows to be comparable."""
    return row.name, row.op, row.group, row.shapes, row.scale


def _rival_of(row: Row) -> str:
    return _BARE if row.group == "host" and TORCH not in row.timings else TORCH


def figure_of(old: Row, new: Row, variant: str, clock: Clock, relative: bool = False) -> Figure | None:
    """If `relative`, the new time is net of the change in its rival's."""
    before, after = (time_of(row, variant, clock) for row in (old, new))
    if before is None or after is None:
        return None
    if not relative:
        return Figure(variant, clock, before, after)
    rival = figure_of(old, new, _rival_of(new), clock)
    return rival and Figure(variant, clock, net_of(before, rival.old, rival.old), net_of(after, rival.new, rival.old))
