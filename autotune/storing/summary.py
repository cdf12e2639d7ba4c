"""What one study found, in the form that results files and the dashboard keep."""

from dataclasses import dataclass, field
from typing import Literal

from tkernels.core.keys import Key
from tkernels.core.space import Config

# The failure of a config that ran, but gave a wrong result, starts with this. Journals and results files hold it.
WRONG_RESULT = "a wrong result"
# Each process that works on a study stores its seconds there, in an attribute whose name starts with this.
SECONDS_PREFIX = "seconds "


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    """One config and its cost. If the config failed, `cost` is None and `failure` says why."""

    config: Config
    cost: float | None = None
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.failure is not None and self.failure.startswith(WRONG_RESULT)


@dataclass(frozen=True, kw_only=True)
class StudySummary:
    """The trials of one kernel, key and device, and their outcome.

    If `kind` is measured, the costs are microseconds on `device`. If it is estimated, they only rank the configs, and
    are not times. A study with no verdict has no `best_config`, and `failure` says why, unless time ran out.
    """

    op: str
    key: Key
    device: str
    kind: Literal["measured", "estimated"]
    trials: list[TrialSummary]
    default_config: Config
    best_config: Config | None = None
    winner: Literal["triton", "torch"] = "triton"
    default_cost: float | None = None
    best_cost: float | None = None
    torch_cost: float | None = None
    failure: str | None = None
    # Whether time ran out before the budget was spent.
    is_cut_short: bool = False
    # What all processes and runs have spent on the study, compiling included.
    seconds: float | None = field(default=None, compare=False)
    # It tells apart the entries that a table has for one key, under several versions of Triton or of the kernel.
    variant: str | None = None
