"""What the check of one example found."""

from dataclasses import dataclass, field

from tkernels.core.keys import Key
from tkernels.testing.check.config_coverage import Coverage
from tkernels.testing.standin.kernel_facts import KernelFacts


@dataclass
class Outcome:
    """`failure` is None unless a part failed. `unchecked` has the parts not made, and `refused` the sizes not taken."""

    op: str
    key: Key
    # Those whose results were compared.
    calls: int = 0
    coverage: Coverage = field(default_factory=Coverage)
    most_programs: int = 0
    ran_cpu: bool = False
    facts: list[KernelFacts] = field(default_factory=list)
    failure: str | None = None
    unchecked: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def configs(self) -> int:
        return len(self.coverage.ran)

    @property
    def legal_configs(self) -> int:
        return len(self.coverage.legal | self.coverage.ran)

    @property
    def verdict(self) -> str:
        if self.failure is not None:
            return "FAILED"
        return "unchecked" if not self.calls else "ok in part" if self.unchecked else "ok"

    def add(self, part: "Outcome") -> None:
        self.key = self.key or part.key
        self.calls += part.calls
        self.coverage.add(part.coverage)
        self.most_programs = max(self.most_programs, part.most_programs)
        self.ran_cpu |= part.ran_cpu
        self.failure = self.failure or part.failure
        for ours, theirs in ((self.unchecked, part.unchecked), (self.refused, part.refused)):
            ours.update({name: reason for name, reason in theirs.items() if name not in ours})
