"""The arguments of `sparse_update`, as one record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Update(NamedTuple):
    """One step of Adagrad or Adam. Each list has an item for each table, but for Adagrad `means` and `betas` are empty.

    No two of the tables and their states may share memory.
    """

    tables: Sequence[Tensor]
    squares: Sequence[Tensor]  # The state that the step is divided by: the sum, or the mean, of squared gradients.
    means: Sequence[Tensor]  # Adam's mean gradients.
    # The sparse gradients, as torch stores them: `values[t][p]` belongs to row `indices[t][0, p]` of table t. A row may
    # come more than once.
    indices: Sequence[Tensor]
    values: Sequence[Tensor]
    rates: Sequence[float]  # The learning rates, after Adagrad's decay or Adam's correction of bias.
    eps: float
    betas: Sequence[float] = ()
    maximize: bool = False

    def of_tables(self, numbers: Sequence[int]) -> "Update":
        """The same step for some of the tables."""
        lists = (self.tables, self.squares, self.means, self.indices, self.values, self.rates)
        chosen: list[Any] = [[items[number] for number in numbers] if items else [] for items in lists]
        return Update._make([*chosen, self.eps, self.betas, self.maximize])

    @property
    def gains(self) -> tuple[float, float]:
        """How far Adam moves `means` and `squares` towards this step's gradient and its square."""
        return (1 - self.betas[0], 1 - self.betas[1]) if self.betas else (0.0, 0.0)
