"""Sums up the studies of each kernel."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core import keys
from tkernels.core.measuring.noise import Speedup, Time
from tkernels.core.space import Config

# A config is *enough* at a size if it takes at most this many times as long as the fastest.
ENOUGH = 1.05


def name_of(config: Config) -> str:
    """A config as text. A journal and a table may list its values in different orders."""
    return keys.describe(dict(sorted(config.items())))


def study_gain(study: StudySummary) -> Speedup | None:
    """Return the speed-up of a study's best config over the default. An estimate has none, nor a key that torch won.

    A study stores no spreads, so only the noise rule's fixed minimum decides whether this is a tie.
    """
    if study.kind != "measured" or study.winner == "torch" or not study.best_cost or not study.default_cost:
        return None
    return Speedup.of(Time(study.best_cost), Time(study.default_cost), "device")


def trouble_of(study: StudySummary) -> str | None:
    """What a maintainer should know of a study beyond its gain, in a few words."""
    if study.best_config is None:
        return "time ran out" if study.failure is None else "failed"
    default = next((trial for trial in study.trials if trial.config == study.default_config), None)
    if default is not None and default.failure is not None:
        return "the default is wrong" if default.is_wrong else "the default fails"
    return "time ran out" if study.is_cut_short else None


def _order_of(study: StudySummary) -> tuple[str, int]:
    """Keys that differ only in their sizes stay together, from small to large."""
    sizes = {name: value for name, value in study.key.items() if type(value) is int}
    others = {name: value for name, value in study.key.items() if name not in sizes and name != keys.MULTIPLES}
    padded = [f"{name}={value!s:>12}" for name, value in others.items()]  # A small integer is stored as text.
    return " ".join(padded), math.prod(max(size, 1) for size in sizes.values())


@dataclass(frozen=True)
class KernelTuning:
    """The studies of one kernel on one device, from the smallest size to the largest."""

    name: str
    device: str
    kind: str
    studies: list[StudySummary]

    @property
    def title(self) -> str:
        return f"{self.name} on {self.device}"

    @cached_property
    def gain(self) -> Speedup | None:
        """The geometric mean over the sizes that have a gain."""
        gains = [gain for gain in map(study_gain, self.studies) if gain is not None]
        return Speedup.mean(gains) if gains else None

    @cached_property
    def wrong_configs(self) -> Counter[str]:
        """Each config that gave a wrong result, with the number of sizes at which it did."""
        return Counter(name_of(trial.config) for study in self.studies for trial in study.trials if trial.is_wrong)

    @cached_property
    def failed_configs(self) -> Counter[str]:
        """The same for those that did not compile, did not fit, or crashed."""
        failed = (trial for study in self.studies for trial in study.trials if trial.cost is None)
        return Counter(name_of(trial.config) for trial in failed if not trial.is_wrong)

    @cached_property
    def troubles(self) -> Counter[str]:
        return Counter(filter(None, map(trouble_of, self.studies)))

    @property
    def seconds(self) -> float | None:
        known = [study.seconds for study in self.studies if study.seconds is not None]
        return sum(known) if known else None

    @cached_property
    def winners(self) -> Counter[str]:
        return Counter(name_of(study.best_config) for study in self.studies if study.best_config is not None)

    @cached_property
    def size_labels(self) -> list[str]:
        """For each study, the part of its key that differs from another's."""
        first = self.studies[0].key
        varying = {name for study in self.studies for name in study.key if study.key[name] != first.get(name)}
        labels = []
        for study in self.studies:
            part = {name: value for name, value in study.key.items() if name in varying} or study.key
            labels.append(", ".join(filter(None, [keys.describe(part), study.variant])))
        return labels

    @cached_property
    def times(self) -> list[dict[str, float]]:
        """For each study, the measured time of each config that was right at every size."""
        if self.kind != "measured":
            return [{} for _ in self.studies]
        all_times = [
            {name_of(trial.config): trial.cost for trial in study.trials if trial.cost} for study in self.studies
        ]
        return [{name: us for name, us in times.items() if name not in self.wrong_configs} for times in all_times]

    @cached_property
    def enough_configs(self) -> list[str]:
        """A few configs such that one of them is enough at each size, with the most useful first."""
        left = [
            {name for name, us in times.items() if us <= ENOUGH * min(times.values())} for times in self.times if times
        ]
        chosen = []
        while left:
            counts = Counter(name for names in left for name in sorted(names))
            best = max(counts, key=lambda name: (counts[name], self.winners[name]))
            chosen.append(best)
            left = [names for names in left if best not in names]
        return chosen


def by_kernel(studies: Iterable[StudySummary]) -> list[KernelTuning]:
    """The kernels with wrong configs come first, then those in other trouble, and then the largest gains."""
    groups = defaultdict(list)
    for study in studies:
        groups[study.op, study.device, study.kind].append(study)
    kernels = [KernelTuning(*subject, studies=sorted(own, key=_order_of)) for subject, own in groups.items()]

    def rank(kernel: KernelTuning) -> tuple[int, bool, float, str]:
        return -len(kernel.wrong_configs), not kernel.troubles, -(kernel.gain.value if kernel.gain else 0), kernel.title

    return sorted(kernels, key=rank)
