"""Keeps track of what was tuned and served for each kernel, and prints it.

Under `tkernels run` and `tkernels tune`, each process also writes its summary to a `Ledger`, and `read_summary` adds
those up.
"""

import enum
import statistics
import warnings
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tkernels.core import keys
from tkernels.core.processes.ledger import Ledger, read_ledgers

if TYPE_CHECKING:
    from tkernels.autotune.storing.summary import StudySummary


class Source(enum.IntEnum):
    """Where a call's config came from."""

    ENTRY = 0  # An entry for the call's own key.
    NEIGHBOUR = 1  # An entry for another key.
    TRITON = 2  # Triton's own autotuner.
    CAPTURE = 3  # The kernel's own list, because nothing can be timed during graph capture.


# A kernel has a count of calls for each `Source`. The next count is that of the checks of borrowed configs.
CHECKS = len(Source)


@dataclass(frozen=True)
class TunedKey:
    """One process's part in tuning one key."""

    study: "StudySummary"
    timed: int  # The configs that this process timed itself.
    legal: int  # The configs that the kernel's pruning left.


class ServingSummary:
    """What was tuned and served. It stays up to date while the program runs, and `str` gives the report."""

    def __init__(self, folder: Path | None = None) -> None:
        self.kernels: dict[str, KernelSummary] = {}
        self._ledger = Ledger(folder)

    @property
    def studies(self) -> "list[StudySummary]":
        """The study of each key that was tuned."""
        return [tuned.study for kernel in self.kernels.values() for tuned in kernel.distinct_keys()]

    def of(self, name: str) -> "KernelSummary":
        """Return the part for one kernel, which is made on first use."""
        if name not in self.kernels:
            self.kernels.setdefault(name, KernelSummary(name, self._ledger))  # Another thread may have made it too.
        return self.kernels[name]

    def warn(self, name: str, note: str) -> None:
        """Warn about a kernel, and keep the note for the report. A note that the kernel already has is dropped."""
        kernel = self.of(name)
        if note not in kernel.notes:
            kernel.add(note)
            warnings.warn(f"tkernels: {name}: {note}", RuntimeWarning, stacklevel=2)

    def __str__(self) -> str:
        if not self.kernels:
            return "no kernel with several configs under triton.autotune was called"
        lines = []
        for name in sorted(self.kernels):
            lines.append(name)
            lines += [f"  {line}" for line in self.kernels[name].lines()]
        return "\n".join(lines)


class KernelSummary:
    """The part of a summary that is about one kernel."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        self._name = name
        self._ledger = ledger
        self.tally = ledger.tally(name, size=CHECKS + 1)
        self.tuned: list[TunedKey] = []
        # What could not be done, and why.
        self.notes: list[str] = []

    @property
    def calls(self) -> MutableSequence[int]:
        """The counts, indexed by a `Source` or by `CHECKS`."""
        return self.tally.counts

    def add(self, event: TunedKey | str) -> None:
        """Record a tuned key or a note."""
        if isinstance(event, TunedKey):
            self.tuned.append(event)
        elif event not in self.notes:
            self.notes.append(event)
        self._ledger.note((self._name, event))

    def distinct_keys(self) -> list[TunedKey]:
        """Several processes may have tuned one key. Keep the record with the most trials, or on a tie a failure."""
        best_last = sorted(self.tuned, key=lambda tuned: (len(tuned.study.trials), tuned.study.failure is not None))
        by_key = {(tuned.study.device, keys.describe(tuned.study.key)): tuned for tuned in best_last}
        return list(by_key.values())

    def lines(self) -> Iterator[str]:
        """Yield the kernel's lines of the report."""
        distinct = self.distinct_keys()
        if distinct:
            yield self._tuning_line(distinct)
        for tuned in distinct:
            yield from _rejection_lines(tuned.study)
        yield from self.notes

        by_entry, by_neighbour, by_triton, during_capture, checks = self.calls
        if checks:
            yield f"checks of a borrowed config: {checks}"
        served = f"calls served: {by_entry} by an entry, {by_neighbour} by a neighbour, {by_triton} by Triton"
        if during_capture:
            served += f", {during_capture} by its first config during graph capture"
        yield served

    def _tuning_line(self, distinct: list[TunedKey]) -> str:
        succeeded = [tuned.study for tuned in distinct if tuned.study.best_config is not None]
        timed = sum(tuned.timed for tuned in self.tuned)
        legal = sum(tuned.legal for tuned in distinct)
        line = f"keys tuned: {len(succeeded)}; configs timed: {timed} of {legal}"

        gains = [study.default_cost / study.best_cost for study in succeeded if study.default_cost and study.best_cost]
        if gains:
            line += f"; gain over its first config: {statistics.geometric_mean(gains):.2f}x on {succeeded[0].device}"
        return line


def _rejection_lines(study: "StudySummary") -> Iterator[str]:
    sizes = keys.describe({name: size for name, size in study.key.items() if type(size) is int})
    where = f" at {sizes}" if sizes else ""
    for trial in study.trials:
        if trial.failure is not None:
            yield f"rejected {keys.describe(trial.config)}{where}: {trial.failure}"


def read_summary(folder: Path) -> ServingSummary:
    """Add up the summaries of all the processes that wrote into `folder`."""
    summary = ServingSummary()
    for label, counts in read_ledgers(folder):
        if counts:
            calls = summary.of(label).calls
            for at, count in enumerate(counts):
                calls[at] += count
        else:
            name, event = label
            summary.of(name).add(event)
    return summary
