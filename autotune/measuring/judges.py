"""The interface of a judge, which puts a cost on an op's configs and picks the winner.

There are two judges. `measuring.timing.Measurer` times configs on a GPU, and `estimating.ranking.Estimator` needs none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.op import Op
from tkernels.core.keys import Key
from tkernels.core.space import Config, Space
from tkernels.core.tables.table_files import Facts


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The outcome of a study. The study stores it with these field names."""

    best_config: Config
    best_cost: float
    winner: Literal["triton", "torch"] = "triton"
    default_cost: float | None = None
    torch_cost: float | None = None
    # The configs that passed their trial but were then found wrong, each with its `failure`.
    rejected: list[TrialSummary] = field(default_factory=list)
    # What is known of where the best config is right. These go into its `Entry`, whose fields have the same names.
    trusted: list[Facts] = field(default_factory=list)
    is_comparable: bool | None = None
    witnesses: list[Config] = field(default_factory=list)
    # The largest budget for which the study is finished. `run_study` fills this in, and it is not stored.
    budget_met: int = 0


class Judge(Protocol):
    """A judge works on one key at a time. A method that cannot give its result raises `workers.Failure`."""

    kind: Literal["measured", "estimated"]
    # A GPU model, or for an estimate an architecture.
    device: str
    # How many configs to `expect` beyond those that are certain to be asked for.
    guesses: int

    def space_for(self, op: Op, key: Key) -> Space:
        """Return the configs to search among."""

    def begin(self, source: OpSource, key: Key) -> None:
        """Start on a key. The methods below apply to it until the next call."""

    def expect(self, configs: Sequence[Config]) -> None:
        """Compile these configs ahead, in this order, in place of those that were expected before."""

    def cost(self, config: Config, best: float) -> float:
        """Return the cost of a config. It may be rough if it is far above `best`, the least cost so far."""

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        """Choose among the trials that passed, which come cheapest first."""

    def close(self) -> None:
        """End the worker processes."""
