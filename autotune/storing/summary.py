"""What one study found, in the form that results files and the dashboard keep."""

from dataclasses import dataclass
from typing import Literal

from tkernels.core.keys import Key
from tkernels.core.space import Config


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    """One config and its cost. If the config failed, `cost` is None and `failure` says why."""

    config: Config
    cost: float | None = None
    failure: str | None = None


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
