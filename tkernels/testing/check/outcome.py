"""What the check of one example found. `tkernels check` prints a row for each outcome."""

from dataclasses import dataclass, field

from tkernels.core.keys import Key
from tkernels.testing.check.config_coverage import Coverage
from tkernels.testing.standin.kernel_facts import KernelFacts


@dataclass
class ExampleOutcome:
    """The result of checking one example, or of one part of that check."""

    op: str
    key: Key
    # The number of calls of the kernels whose results were compared.
    calls: int = 0
    coverage: Coverage = field(default_factory=Coverage)
    # The size of the largest grid. It is counted only on a CPU.
    most_programs: int = 0
    # Whether the op's `cpu=` function took a call.
    ran_cpu: bool = False
    # Whether the example is large enough to have offsets past 2^31.
    has_large_offsets: bool = False
    # The facts of each kernel that the default config launches at the declared size.
    facts: list[KernelFacts] = field(default_factory=list)
    # Why the op is wrong, or None if no part has failed.
    failure: str | None = None
    # The parts that could not be checked, each with the reason.
    unchecked: dict[str, str] = field(default_factory=dict)
    # The sizes and values for which no valid arguments could be derived from the example, each with the reason.
    untried: dict[str, str] = field(default_factory=dict)
    # The sizes, layouts and configs that the op refused, each with its error.
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def configs(self) -> int:
        """The number of configs that ran."""
        return len(self.coverage.ran)

    @property
    def legal_configs(self) -> int:
        return len(self.coverage.legal | self.coverage.ran)

    @property
    def verdict(self) -> str:
        if self.failure is not None:
            return "FAILED"
        if not self.calls:
            return "unchecked"
        return "ok in part" if self.unchecked else "ok"

    def add(self, part: "ExampleOutcome") -> None:
        """Merge in the outcome of one part of the check. Where both have a failure or a reason, the earlier stays."""
        self.key = self.key or part.key
        self.calls += part.calls
        self.coverage.add(part.coverage)
        self.most_programs = max(self.most_programs, part.most_programs)
        self.ran_cpu |= part.ran_cpu
        self.failure = self.failure or part.failure
        self.unchecked = _merged(self.unchecked, part.unchecked)
        self.untried = _merged(self.untried, part.untried)
        self.refused = _merged(self.refused, part.refused)


def _merged(earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    return earlier | {name: reason for name, reason in later.items() if name not in earlier}
