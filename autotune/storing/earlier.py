"""Picks the earlier studies and table entries that guide a new study: the nearest ones of the same kernel."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tkernels.autotune.searching.proposals import EarlierStudy
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.core import keys
from tkernels.core.devices import Interpreter
from tkernels.core.tables import lookup
from tkernels.core.tables.table_files import Entry

if TYPE_CHECKING:
    from tkernels.autotune.storing.studies import SharedStudy

MOST_EARLIER = 8
# The distance between two studies is counted in doublings of a size. These say what other differences count for.
# The times of an older kernel are stale, but still a good hint.
_DOUBLINGS = {"device": 2, "kernel_hash": 1, "triton": 1}
_DOUBLINGS_FOR_DTYPE_OR_LAYOUT = 3


class _Guide(NamedTuple):
    about: Mapping[str, Any]
    source: Entry | int  # A table's entry, or the id of a study.


def nearest_earlier(study: "SharedStudy", about: Mapping[str, Any]) -> Iterator[EarlierStudy]:
    """Yield the nearest few, each with a weight that halves for every two doublings of distance."""
    guides = [_Guide(other, study_id) for study_id, other in study.relatives.items()]
    guides += [_Guide(vars(entry), entry) for entry, _ in lookup.entries_of(about["op"])]
    guides = [guide for guide in guides if _may_guide(guide.about, about)]
    guides.sort(key=lambda guide: _distance(about, guide.about))

    # An entry is an extract of a study. It is used only if that study is missing from this storage.
    covered = [about] if study.progress().finished else []
    count = 0
    for guide in guides:
        if count == MOST_EARLIER:
            return
        if isinstance(guide.source, Entry):
            if any(_distance(guide.about, other) == 0 for other in covered):
                continue
            trials = _trials_of_entry(guide.source)
        else:
            trials = study.trials_of(guide.source)

        if any(trial.cost is not None for trial in trials):
            covered.append(guide.about)
            count += 1
            yield EarlierStudy(trials, weight=2 ** (-_distance(about, guide.about) / 2))


def _may_guide(guide: Mapping[str, Any], about: Mapping[str, Any]) -> bool:
    """Estimates and measurements never guide each other, and a stand-in's made-up times never guide a real GPU."""
    if guide["kind"] != about["kind"]:
        return False
    return _is_stand_in(about["device"]) or not _is_stand_in(guide["device"])


def _is_stand_in(device: str) -> bool:
    return device.startswith(("stand-in", Interpreter.model))


def _distance(about: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    total = 0.0
    for name, doublings in _DOUBLINGS.items():
        if about[name] != other[name]:
            total += doublings

    # `keys.distance` is infinite for keys with another dtype or layout, so it is asked about one field at a time.
    for name in about["key"].keys() | other["key"].keys():
        part = keys.distance({name: about["key"].get(name)}, {name: other["key"].get(name)})
        total += part if part < math.inf else _DOUBLINGS_FOR_DTYPE_OR_LAYOUT
    return total


def _trials_of_entry(entry: Entry) -> list[TrialSummary]:
    if not entry.timings:  # Only the ratios of costs are used, so any cost will do for a lone winner.
        return [TrialSummary(config=entry.config, cost=1.0)]
    return [TrialSummary(config=timing.config, cost=timing.us) for timing in entry.timings]
