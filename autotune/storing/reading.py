"""Reads what tuning has stored back as study summaries, for the dashboard. It writes nothing.

A table has only the fastest configs of each key. The journal beside it adds the other trials, the configs that were
wrong or failed, and the seconds spent.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tkernels.autotune.storing.summary import SECONDS_PREFIX, StudySummary, TrialSummary
from tkernels.core.files.json_files import FileError
from tkernels.core.tables.table_files import Entry, minor_version


class _Subject(NamedTuple):
    """What an entry and the studies behind it have in common."""

    device: str
    op: str
    key: str
    triton: str
    kernel_hash: str


def _subject_of(fields: dict[str, Any]) -> _Subject:
    key = json.dumps(fields["key"], sort_keys=True)
    return _Subject(fields["device"], fields["op"], key, minor_version(fields["triton"]), fields["kernel_hash"])


def stored_studies(entries: Sequence[Entry], journal: Path | None) -> list[StudySummary]:
    """A summary of each entry, and of each study in the journal that reached no verdict for a key with no entry."""
    editions = {} if journal is None else _editions_in(journal)
    subjects = [_subject_of(vars(entry)) for entry in entries]
    entries_by_key = Counter(subject[:3] for subject in subjects)

    studies = []
    for entry, subject in zip(entries, subjects, strict=True):
        study = summary_of(entry)
        if subject in editions:
            study = _with_trials(study, editions[subject])
        if entries_by_key[subject[:3]] > 1:
            study = replace(study, variant=f"Triton {subject.triton}, kernel {subject.kernel_hash[:8]}")
        studies.append(study)

    for subject, own_editions in editions.items():
        about = own_editions[-1].about
        if subject[:3] not in entries_by_key and not any(edition.verdict for edition in own_editions):
            fields = {name: about[name] for name in ("op", "key", "device", "kind")}
            empty = StudySummary(**fields, trials=[], default_config={}, failure="its study reached no verdict")
            studies.append(_with_trials(empty, own_editions))
    return studies


def summary_of(entry: Entry) -> StudySummary:
    """A table does not say which config is the default. A time of 0 is not one that was measured."""
    return StudySummary(
        op=entry.op,
        key=entry.key,
        device=entry.device,
        kind=entry.kind,
        trials=[TrialSummary(config=timing.config, cost=timing.us) for timing in entry.timings if timing.us],
        default_config={},
        best_config=entry.config,
        winner=entry.winner,
        default_cost=entry.default_us or None,
        best_cost=entry.tuned_us or None,
        torch_cost=entry.torch_us or None,
    )


class _Edition(NamedTuple):
    """One study of the journal. `studies.py` explains editions."""

    about: dict[str, Any]
    verdict: dict[str, Any]
    trials: list[TrialSummary]
    seconds: float


def _editions_in(journal: Path) -> dict[_Subject, list[_Edition]]:
    from optuna.storages import JournalStorage
    from optuna.storages.journal import JournalFileBackend

    from tkernels.autotune.searching.sampler import quiet_optuna

    try:
        with quiet_optuna():
            storage = JournalStorage(JournalFileBackend(str(journal)))
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{journal}: the journal is damaged ({error}); give the tables by name") from error

    editions = defaultdict(list)
    for study in storage.get_all_studies():
        attributes = study.user_attrs
        if "about" not in attributes:
            continue
        trials = [
            TrialSummary(config=trial.params, cost=trial.value, failure=trial.user_attrs.get("failure"))
            for trial in storage.get_all_trials(study._study_id, deepcopy=False)
            if trial.value is not None or "failure" in trial.user_attrs
        ]
        seconds = sum(value for name, value in attributes.items() if name.startswith(SECONDS_PREFIX))
        edition = _Edition(attributes["about"], attributes.get("verdict", {}), trials, seconds)
        editions[_subject_of(attributes["about"])].append(edition)
    return editions


def _with_trials(study: StudySummary, editions: Sequence[_Edition]) -> StudySummary:
    trials = [trial for edition in editions for trial in edition.trials]
    trials += [TrialSummary(**trial) for trial in editions[-1].verdict.get("rejected", ())]
    return replace(
        study,
        trials=_last_of_each_config(trials) or study.trials,
        default_config=trials[0].config if trials else {},  # The default is always tried first.
        seconds=sum(edition.seconds for edition in editions) or None,
    )


def _last_of_each_config(trials: Iterable[TrialSummary]) -> list[TrialSummary]:
    return list({json.dumps(trial.config, sort_keys=True): trial for trial in trials}.values())
