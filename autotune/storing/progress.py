"""The state of a study at one moment, and how much of a budget its trials have used."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core.space import Point

# For each config of its budget, a study may meet this many unfit ones for free. Any more use the budget, so that a
# space in which nearly nothing compiles is not compiled in full.
FREE_UNFIT_PER_CONFIG = 2


def budget_used(tried: int, unfit: int) -> int:
    """The largest budget that `tried` configs use up, if `unfit` of them did not compile or fit."""
    return max(tried - unfit, tried // (1 + FREE_UNFIT_PER_CONFIG))


class EarlyStop(NamedTuple):
    """A study's decision that, once it has used `after` of its budget, it has no need of the rest of `budget`."""

    after: int
    budget: int


# What replaces an early stop that is taken back. It excuses no budget, and keeps the study from stopping again.
NO_STOP = EarlyStop(after=0, budget=0)


@dataclass
class Progress:
    """What all the processes that share a study have done so far."""

    finished: dict[Point, TrialSummary] = field(default_factory=dict)
    unfit: set[Point] = field(default_factory=set)  # The finished points that did not compile or fit.
    busy: set[Point] = field(default_factory=set)  # The points that some process is trying now.
    stop: EarlyStop | None = None

    @property
    def taken(self) -> set[Point]:
        return self.finished.keys() | self.busy

    @property
    def costs(self) -> dict[Point, float | None]:
        return {point: trial.cost for point, trial in self.finished.items()}

    @property
    def ranked(self) -> list[TrialSummary]:
        """The trials that passed, cheapest first."""
        passed = [trial for trial in self.finished.values() if trial.cost is not None]
        return sorted(passed, key=lambda trial: trial.cost or 0.0)

    # In the methods below, `size` is the number of configs in the space.

    def budget_met(self, size: int) -> int:
        """The largest budget for which the study is finished. It is `size` once every config has been tried."""
        return self._budget_met_by(len(self.finished), size)

    def is_finished(self, budget: int, size: int) -> bool:
        return self.budget_met(size) >= min(budget, size)

    def has_room(self, budget: int, size: int) -> bool:
        """Whether another trial may start while the busy ones run."""
        return self._budget_met_by(len(self.taken), size) < min(budget, size)

    def _budget_met_by(self, tried: int, size: int) -> int:
        if tried >= size:
            return size
        used = budget_used(tried, len(self.unfit))
        if self.stop is None or used < self.stop.after:
            return used
        # No early stop excuses a budget that covers the whole space, since that asks for every config.
        return max(used, min(self.stop.budget, size - 1))
