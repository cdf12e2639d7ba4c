"""Keeps track of what was tuned and served for each kernel, and prints it.

Under `tkernels run` and `tkernels tune`, each process also writes its summary to a `Ledger`, and `read_summary` adds
those up.
"""

import enum
import statistics
import threading
import time
import warnings
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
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


class Work(enum.IntEnum):
    """What is counted for every kernel of a command, with or without an autotuner."""

    LAUNCHES = 0
    COMPILES = 1
    REFUSED_COMPILES = 2
    COMPILING_US = 3
    TUNING_US = 4  # Our tuning and checks, and Triton's own autotuner. Compiling is not included.


class _TuningNow(threading.local):
    # How many `ServingSummary.tuning` blocks this thread is in.
    depth = 0
    # All the seconds that this thread has spent compiling or tuning, so that none is counted twice.
    counted_seconds = 0.0


tuning_now = _TuningNow()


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

    @property
    def has_refused_a_compile(self) -> bool:
        return any(kernel.work.counts[Work.REFUSED_COMPILES] for kernel in self.kernels.values())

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

    def add_compile(self, name: str, seconds: float) -> None:
        """Count one compile of a kernel, for which the program has waited this long."""
        self.of(name).work.counts[Work.COMPILES] += 1
        self._add_seconds(name, Work.COMPILING_US, seconds)

    @contextmanager
    def tuning(self, name: str) -> Iterator[None]:
        """Count the block's time as a kernel's tuning, and its launches as none of the program's."""
        start = time.perf_counter()
        counted_before = tuning_now.counted_seconds
        tuning_now.depth += 1
        try:
            yield
        finally:
            tuning_now.depth -= 1
            counted_inside = tuning_now.counted_seconds - counted_before
            self._add_seconds(name, Work.TUNING_US, time.perf_counter() - start - counted_inside)

    def _add_seconds(self, name: str, work: Work, seconds: float) -> None:
        self.of(name).work.counts[work] += round(seconds * 1e6)
        tuning_now.counted_seconds += seconds

    def __str__(self) -> str:
        lines = []
        for name in sorted(self.kernels):
            lines.append(name)
            lines += [f"  {line}" for line in self.kernels[name].lines()]
        if not any(kernel.is_autotuned for kernel in self.kernels.values()):
            lines.append("no kernel with several configs under triton.autotune was called")
        return "\n".join(lines)


class KernelSummary:
    """The part of a summary that is about one kernel."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        self._name = name
        self._ledger = ledger
        self.tally = ledger.tally((name, "calls"), size=CHECKS + 1)
        self.work = ledger.tally((name, "work"), size=len(Work))
        self.tuned: list[TunedKey] = []
        # What could not be done, and why.
        self.notes: list[str] = []

    @property
    def calls(self) -> MutableSequence[int]:
        """The counts, indexed by a `Source` or by `CHECKS`."""
        return self.tally.counts

    @property
    def is_autotuned(self) -> bool:
        return any(self.calls) or bool(self.tuned)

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
        if self.is_autotuned:
            yield from self._serving_lines()

        launches, compiles, _, compiling_us, tuning_us = self.work.counts
        if launches or compiles:
            yield (
                f"launches: {launches}; compiles: {compiles}; "
                f"compiling: {compiling_us / 1e6:.1f} s; tuning: {tuning_us / 1e6:.1f} s"
            )

    def _serving_lines(self) -> Iterator[str]:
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
    for (name, subject), counts in read_ledgers(folder):
        kernel = summary.of(name)
        if counts:
            totals = kernel.calls if subject == "calls" else kernel.work.counts
            for at, count in enumerate(counts):
                totals[at] += count
        else:
            kernel.add(subject)
    return summary
