"""What the tuner asks of whatever puts a cost on a config: a GPU, or the compiler's output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tkernels.autotune.measuring.portable import OpSource
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.op import Op
from tkernels.core.keys import Key
from tkernels.core.space import Config, Space
from tkernels.core.tables.table_files import Facts


@dataclass(frozen=True, kw_only=True)
class Verdict:
    best_config: Config
    best_cost: float
    winner: Literal["triton", "torch"] = "triton"
    default_cost: float | None = None
    torch_cost: float | None = None
    # Configs that passed their trial and were found wrong since, each with its `failure`.
    rejected: list[TrialSummary] = field(default_factory=list)
    # What is known of where the best config is right. These go into its `Entry`, which describes them.
    trusted: list[Facts] = field(default_factory=list)
    is_comparable: bool | None = None
    witnesses: list[Config] = field(default_factory=list)


class Judge(Protocol):
    """A method that cannot give its result raises `workers.Failure`."""

    kind: Literal["measured", "estimated"]
    device: str
    # How many configs to `expect` beyond those that are certain to be asked for.
    guesses: int

    def space_for(self, op: Op, key: Key) -> Space:
        """The configs that it can compare."""

    def begin(self, source: OpSource, key: Key) -> None:
        """Turn to a key."""

    def expect(self, configs: Sequence[Config]) -> None:
        """Get ready for these, in this order."""

    def cost(self, config: Config, best: float) -> float:
        """It may be rough if it is far above `best`."""

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        """Choose among the trials that passed, which come cheapest first."""

    def close(self) -> None: ...
