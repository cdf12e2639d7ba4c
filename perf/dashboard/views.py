"""Chooses the runs that the page shows, and their order.

The page shows one *view* at a time, and has a button for each. Every device has a main view, which shows its main run.
Each of the device's other current runs, such as a newer demo, gets a view of its own. `history/runs.py` decides which
runs are current, and which is the main one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tkernels.autotune.storing.summary import StudySummary
from tkernels.perf.dashboard.figures import best_peer
from tkernels.perf.history.runs import (
    KINDS,
    NEVER_SUPERSEDED,
    Run,
    current_runs,
    date_of,
    group_by_device,
    number_runs,
)
from tkernels.perf.results import STANDALONE_NAMES, Results, Row

# The kind of a view whose device has tuning studies but no run.
_ONLY_STUDIES = "studies"


@dataclass(frozen=True, kw_only=True)
class View:
    """What one button at the top of the page shows."""

    name: str
    # What the sections display. A main view adds the device's studies and peer rows to the results of `shown`.
    results: Results
    # It is None if the device has no run.
    shown: Run | None
    # All of the device's runs, oldest first.
    runs: Sequence[Run]
    # A main view links to the views of the device's newer runs.
    newer: Sequence["View"] = ()
    # The runs that the Standalone section lists. Their rows count towards none of the view's means.
    standalone: Sequence[Run] = ()

    @property
    def kind(self) -> str:
        return _ONLY_STUDIES if self.shown is None else self.shown.kind

    @property
    def is_main(self) -> bool:
        return self.name == self.results.device

    @property
    def is_standalone_only(self) -> bool:
        """Whether the sections about workloads and tuning would all be empty, and so are left out."""
        return self.kind in STANDALONE_NAMES and not self.results.studies

    @property
    def has_history(self) -> bool:
        """Whether the view has a history of its own to show."""
        if self.is_main:
            return len(self.runs) > 1
        if self.kind == "partial run":
            return False  # The main view's history covers the partial runs.
        return sum(run.kind == self.kind for run in self.runs) > 1


def views_of(files: Iterable[Results]) -> list[View]:
    """Return the views of all devices, in the order of their buttons. The page opens on the first."""
    devices = [_views_of_device(device_files) for device_files in group_by_device(files)]
    devices.sort(key=lambda views: _sort_key(views[0]))
    return [view for views in devices for view in views]


def _sort_key(main_view: View) -> tuple[int, bool, float]:
    """Order devices by the kind of their main run. Among equals, a GPU comes before a CPU, and then the newer run."""
    kind_rank = (*KINDS, _ONLY_STUDIES).index(main_view.kind)
    is_cpu = not main_view.results.is_gpu
    return kind_rank, is_cpu, -date_of(main_view.results).timestamp()


def _views_of_device(files: Sequence[Results]) -> list[View]:
    """Return one device's views, with the main view first."""
    device = files[-1].device
    runs = number_runs(files)
    studies = _newest_studies(files)
    if not runs:
        return [View(name=device, results=replace(files[-1], studies=studies), shown=None, runs=runs)]

    main, *others = current_runs(runs)
    other_views = [
        View(name=f"{device}, {run.kind}", results=run.results, shown=run, runs=runs, standalone=_standalone([run]))
        for run in others
    ]
    main_view = View(
        name=device,
        results=replace(_with_peer_rows(main, runs), studies=studies),
        shown=main,
        runs=runs,
        newer=[view for view in other_views if view.kind not in NEVER_SUPERSEDED],
        standalone=_standalone([main, *others]),
    )
    return [main_view, *other_views]


def _standalone(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.kind in STANDALONE_NAMES]


def _newest_studies(files: Iterable[Results]) -> list[StudySummary]:
    """Collect the newest study of each key from all the files, since `tkernels tune` saves files of its own."""
    newest = {}
    for results in files:
        for study in results.studies:
            subject = (study.kind, study.device, study.op, *sorted(study.key.items()))
            newest[subject] = study
    return list(newest.values())


def _with_peer_rows(main: Run, runs: Sequence[Run]) -> Results:
    """Return the main run's results, plus the newest row of each name from the peer runs and notes on their origin."""
    newest: dict[str, tuple[Run, Row]] = {}
    for run in runs:
        if run.kind == "peer run":
            for row in run.results.rows:
                newest[row.name] = (run, row)

    rows = list(main.results.rows)
    source_runs = []
    for run, row in newest.values():
        if run is main:
            continue
        # The main run may have a row of the same name.
        rows.append(replace(row, name=f"{row.name}, against {best_peer(row) or 'a peer'}"))
        if run not in source_runs:
            source_runs.append(run)

    notes = list(main.results.notes)
    for run in source_runs:
        origin = f"The rows with no time of torch's are from {run.label}."
        notes.append(" ".join([origin, *run.results.notes]))
    return replace(main.results, rows=rows, notes=notes)
