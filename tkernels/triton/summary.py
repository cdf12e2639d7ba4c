"""What a run did with each kernel. The processes of a command write it into one folder as it happens."""

import enum
import mmap
import pickle
import statistics
import struct
import uuid
import warnings
from collections.abc import Iterator, MutableSequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tkernels.core import keys

if TYPE_CHECKING:
    from tkernels.autotune.storing.summary import StudySummary


class Source(enum.IntEnum):
    """Where a call's config came from."""

    ENTRY, NEIGHBOUR, TRITON, CAPTURE = range(4)


# After the calls of each source, a kernel's counts hold how often a borrowed config was checked.
CHECKS = len(Source)
_COUNTS = struct.Struct(f"{CHECKS + 1}q")


@dataclass(frozen=True)
class TunedKey:
    """`timed` counts what one process measured itself, of the `legal` configs that pruning left."""

    study: "StudySummary"
    timed: int
    legal: int


@dataclass
class KernelSummary:
    """`calls` is indexed by `Source` and `CHECKS`. `notes` say what could not be done, and why."""

    calls: MutableSequence[int] = field(default_factory=lambda: [0] * (CHECKS + 1))
    tuned: list[TunedKey] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    file: Path | None = field(default=None, repr=False)

    def add(self, event: TunedKey | str) -> None:
        if isinstance(event, TunedKey):
            self.tuned.append(event)
        elif event not in self.notes:
            self.notes.append(event)
        if self.file is not None:
            with suppress(OSError), self.file.open("ab") as file:
                file.write(pickle.dumps(event))

    def by_key(self) -> list[TunedKey]:
        """One for each key, though several processes may have shared it."""
        fullest = sorted(self.tuned, key=lambda each: (len(each.study.trials), each.study.failure is not None))
        return list({(each.study.device, keys.describe(each.study.key)): each for each in fullest}.values())

    def lines(self) -> Iterator[str]:
        if tuned := self.by_key():
            done = [each.study for each in tuned if each.study.best_config is not None]
            timed, legal = sum(each.timed for each in self.tuned), sum(each.legal for each in tuned)
            line = f"keys tuned: {len(done)}; configs timed: {timed} of {legal}"
            if gains := [each.default_cost / each.best_cost for each in done if each.default_cost and each.best_cost]:
                line += f"; gain over its first config: {statistics.geometric_mean(gains):.2f}x on {done[0].device}"
            yield line
        for each in tuned:
            for trial in each.study.trials:
                if trial.failure is not None:
                    sizes = keys.describe({name: size for name, size in each.study.key.items() if type(size) is int})
                    yield f"rejected {keys.describe(trial.config)}{sizes and ' at '}{sizes}: {trial.failure}"
        yield from self.notes
        entry, neighbour, triton, capture, checks = self.calls
        if checks:
            yield f"checks of a borrowed config: {checks}"
        captured = f", {capture} by its first config during graph capture" if capture else ""
        yield f"calls served: {entry} by an entry, {neighbour} by a neighbour, {triton} by Triton{captured}"


class Summary:
    """What was tuned and served, kept up to date while the program runs. Print it."""

    def __init__(self, folder: Path | None = None) -> None:
        self.kernels: dict[str, KernelSummary] = {}
        self._folder = folder

    @property
    def studies(self) -> "list[StudySummary]":
        """The study of each key that was tuned."""
        return [each.study for kernel in self.kernels.values() for each in kernel.by_key()]

    def of(self, name: str) -> KernelSummary:
        """The part for one kernel."""
        return self.kernels.get(name) or self.kernels.setdefault(name, _new_part(name, self._folder))

    def __str__(self) -> str:
        parts = ("\n  ".join([name, *kernel.lines()]) for name, kernel in sorted(self.kernels.items()))
        return "\n".join(parts) or "no kernel with several configs under triton.autotune was called"


def _new_part(name: str, folder: Path | None) -> KernelSummary:
    """The counts are mapped into a file, since workers and killed ranks run no exit handlers."""
    if folder is not None:
        path = folder / f"{uuid.uuid4().hex}.kernel"
        with suppress(OSError), path.open("w+b") as file:  # The disk may be full, or the command over.
            file.write(bytes(_COUNTS.size) + pickle.dumps(name))
            file.flush()
            counts = memoryview(mmap.mmap(file.fileno(), _COUNTS.size)).cast("q")
            return KernelSummary(cast(MutableSequence[int], counts), file=path)
    return KernelSummary()


def warn(summary: Summary, name: str, note: str) -> None:
    """Once for each kernel, both now and in the summary."""
    if note not in summary.of(name).notes:
        summary.of(name).add(note)
        warnings.warn(f"tkernels: {name}: {note}", RuntimeWarning, stacklevel=2)


def gathered(folder: Path) -> Summary:
    """Of all the processes that wrote into `folder`."""
    summary = Summary()
    for path in sorted(folder.glob("*.kernel")):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError, struct.error):
            counts, kernel = _COUNTS.unpack(file.read(_COUNTS.size)), summary.of(pickle.load(file))
            kernel.calls = [before + more for before, more in zip(kernel.calls, counts, strict=True)]
            while True:
                kernel.add(pickle.load(file))
    return summary
