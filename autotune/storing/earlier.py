"""The studies and table entries that a new study of a kernel starts from."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tkernels.autotune.searching.proposals import Earlier
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.devices import Interpreter
from tkernels.core.tables import lookup
from tkernels.core.tables.table_files import Entry

if TYPE_CHECKING:
    from tkernels.autotune.storing.studies import SharedStudy

MOST_EARLIER = 8
# What a difference counts for, in doublings of a size. An older kernel's times are stale, but still a good hint.
_DOUBLINGS = {"device": 2, "kernel_hash": 1, "triton": 1}
_OTHER_DTYPE_OR_LAYOUT = 3


def _distance(about: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    total = float(sum(count for name, count in _DOUBLINGS.items() if about[name] != other[name]))
    for name in about["key"].keys() | other["key"].keys():
        part = keys.distance({name: about["key"].get(name)}, {name: other["key"].get(name)})
        total += part if part < math.inf else _OTHER_DTYPE_OR_LAYOUT
    return total


def _may_guide(other: Mapping[str, Any], about: Mapping[str, Any]) -> bool:
    """Estimates and measurements never guide each other, and a stand-in's made-up times never guide a real GPU."""
    theirs, ours = (each["device"].startswith(("stand-in", Interpreter.model)) for each in (other, about))
    return bool(other["kind"] == about["kind"] and (ours or not theirs))


def _trials(entry: Entry) -> list[TrialSummary]:
    timed = [TrialSummary(config=timing.config, cost=timing.us) for timing in entry.timings]
    return timed or [TrialSummary(config=entry.config, cost=1.0)]


def nearest_earlier(study: "SharedStudy", about: Mapping[str, Any]) -> Iterator[Earlier]:
    """An entry stands in for a study that this storage lacks."""
    sources: list[tuple[Mapping[str, Any], Entry | int]] = [(other, at) for at, other in study.relatives.items()]
    sources += [(vars(entry), entry) for entry, _ in lookup.entries_of(about["op"])]
    ranked = [(_distance(about, other), other, source) for other, source in sources if _may_guide(other, about)]
    used, count = [about] if study.progress().finished else [], 0
    for distance, other, source in sorted(ranked, key=lambda each: each[0]):
        if count == MOST_EARLIER:
            return
        if isinstance(source, Entry) and any(_distance(other, each) == 0 for each in used):
            continue
        trials = _trials(source) if isinstance(source, Entry) else study.trials_of(source)
        if any(trial.cost is not None for trial in trials):
            used.append(other)
            count += 1
            yield Earlier(trials, 2 ** (-distance / 2))
