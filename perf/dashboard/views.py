"""Chooses what the page shows, and in which order.

The page shows one *view* at a time, and has a button for each. Every device has a main view, which shows its main run.
Each of the device's other current runs, such as a demo, gets a view of its own. `history/runs.py` decides which runs
are current, and which is the main one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tkernels.autotune.storing.summary import StudySummary
from tkernels.perf.dashboard.figures import best_peer, gb_per_s, speedup_clock, tuning_gains
from tkernels.perf.dashboard.history_section import HistorySection
from tkernels.perf.history.commits import CommitOrder, date_of
from tkernels.perf.history.levels import Slowdown
from tkernels.perf.history.runs import KINDS, Run, current_runs, group_by_device, number_runs, rows_in
from tkernels.perf.results import STANDALONE_NAMES, Results, Row
from tkernels.perf.tables.kernels import KernelTuning, by_kernel
from tkernels.perf.units import counted

# The kind of a view whose device has tuning studies but no run.
_ONLY_STUDIES = "tuning"


@dataclass(frozen=True, kw_only=True)
class View:
    """What one button at the top of the page shows."""

    name: str
    # What the sections display: the results of `shown`, and the rows that only earlier runs of its kind have timed.
    # A main view adds the device's studies and peer rows.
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
    def description(self) -> str:
        return _ONLY_STUDIES if self.shown is None else self.shown.description

    @property
    def is_main(self) -> bool:
        return self.name == self.results.device

    @cached_property
    def history(self) -> HistorySection | None:
        """It is None if there is nothing to compare with. The benchmark's history covers the partial runs."""
        if self.shown is None or self.kind == "partial run" or self.shown.series.is_on_another_branch:
            return None
        others = self.runs if self.is_main else [run for run in self.runs if run.is_comparable_with(self.shown)]
        return HistorySection(self.runs, self.shown) if len(others) > 1 else None

    @property
    def slowdowns(self) -> list[Slowdown]:
        return [] if self.history is None else self.history.slowdowns

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.results.rows if row.failure is not None]

    @cached_property
    def kernels(self) -> list[KernelTuning]:
        return by_kernel(self.results.studies)

    @property
    def kernels_with_wrong_configs(self) -> list[KernelTuning]:
        return [kernel for kernel in self.kernels if kernel.wrong_configs]

    @cached_property
    def sections(self) -> dict[str, str]:
        """The name of each section that has something to show, by its template."""
        results = self.results
        workloads = rows_in(results, "workload")
        sweeps = [row for row in rows_in(results, "sweep") if row.failure is None and row.bytes_moved]
        is_program = self.kind == "program"
        candidates = [
            ("calls", "Calls", is_program),
            ("speedups", "Workloads", workloads and not is_program),
            ("bandwidth", "Bandwidth", any(map(gb_per_s, workloads))),
            ("bounds", "Bounds on paper", any(row.bound for row in workloads)),
            ("sweeps", "Latency", sweeps),
            ("gains", "Gain from tuning", tuning_gains(workloads, speedup_clock(results))),
            ("tuning", "Tuning", results.studies),
            ("facts", "Compiled facts", any(row.facts for row in workloads)),
            ("host", "Host time", rows_in(results, "host")),
            ("standalone", "Standalone", self.standalone),
            ("history", "History", self.history),
            ("rows", "All measurements", workloads or rows_in(results, "sweep")),
        ]
        return {template: name for template, name, has_content in candidates if has_content}


def views_of(files: Iterable[Results], tables: Sequence[Results] = (), folders: Sequence[Path] = ()) -> list[View]:
    """Return the views of all devices, in the order of their buttons. The page opens on the first.

    `tables` hold the studies of tuning tables, and `folders` are where the files came from.
    """
    files = list(files)
    order = CommitOrder([*files, *tables], folders)
    files += _without_repeats(tables, order.sorted(files))
    devices = [_views_of_device(each, order) for each in group_by_device(files, order)]
    devices.sort(key=lambda views: _sort_key(views[0]))
    return [view for views in devices for view in views]


def _sort_key(main_view: View) -> tuple[int, bool, float]:
    """Order devices by the kind of their main run. Among equals, a GPU comes before a CPU, and then the newer run."""
    kind_rank = (*KINDS, _ONLY_STUDIES).index(main_view.kind)
    is_cpu = not main_view.results.is_gpu
    return kind_rank, is_cpu, -date_of(main_view.results).timestamp()


def _views_of_device(files: Sequence[Results], order: CommitOrder) -> list[View]:
    """Return one device's views, with the main view first."""
    device = files[-1].device
    runs = number_runs(files, order)
    studies = list(_newest_studies(files).values())
    if not runs:
        return [View(name=device, results=replace(files[-1], studies=studies), shown=None, runs=runs)]

    main, *others = current_runs(runs)
    other_views = [
        View(
            name=f"{device}, {run.description}",
            results=replace(_with_earlier_rows(run, runs), studies=[]),
            shown=run,
            runs=runs,
            standalone=_standalone([run]),
        )
        for run in others
    ]
    newer = [view for view, run in zip(other_views, others, strict=True) if run.number > main.number]
    main_view = View(
        name=device,
        results=replace(_with_peer_rows(_with_earlier_rows(main, runs), main, runs), studies=studies),
        shown=main,
        runs=runs,
        newer=[view for view in newer if view.kind not in ("peer run", *STANDALONE_NAMES)],
        standalone=_standalone([main, *others]),
    )
    return [main_view, *other_views]


def _standalone(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.kind in STANDALONE_NAMES]


def _subject_of(study: StudySummary) -> tuple[object, ...]:
    return study.kind, study.device, study.op, study.variant, *sorted(study.key.items())


def _newest_studies(files: Iterable[Results]) -> dict[tuple[object, ...], StudySummary]:
    """The last study of each subject in all the files, since `tkernels tune` saves files of its own."""
    return {_subject_of(study): study for results in files for study in results.studies}


def _without_repeats(tables: Sequence[Results], files: Sequence[Results]) -> list[Results]:
    """Leave out the entries of tables that tell less of the same outcome than a study in `files` does."""
    studies = _newest_studies(files)

    def is_repeat(entry: StudySummary) -> bool:
        study = studies.get(_subject_of(entry))
        return study is not None and study.best_config == entry.best_config and len(study.trials) >= len(entry.trials)

    shortened = [replace(table, studies=[each for each in table.studies if not is_repeat(each)]) for table in tables]
    return [table for table in shortened if table.studies]


def _with_earlier_rows(shown: Run, runs: Sequence[Run]) -> Results:
    """Return a run's results, plus the newest of each row that only earlier runs of its kind have timed."""
    if shown.kind in ("demo", *STANDALONE_NAMES):
        return shown.results
    series = [run for run in runs if run.is_comparable_with(shown) and run.number <= shown.number]
    rows = {row.name: row for row in shown.results.rows}
    notes = list(shown.results.notes)
    for position, run in reversed(list(enumerate(series))):
        if run.kind != shown.kind:
            if shown.kind == "partial run":  # Those before the last benchmark are out of date.
                break
            continue
        missing = [row for row in run.results.rows if row.name not in rows]
        kept = [row for row in missing if not any(later.retires(row) for later in series[position + 1 :])]
        rows |= {row.name: row for row in kept}
        if kept:
            notes.append(f"From {run.label}: {counted(len(kept), 'row')} that no later run of its kind has timed.")
    return replace(shown.results, rows=list(rows.values()), notes=notes)


def _with_peer_rows(results: Results, main: Run, runs: Sequence[Run]) -> Results:
    """Add to the main run's results the newest row of each name from the peer runs, and notes on their origin."""
    if main.kind in ("program", "peer run"):
        return results
    newest: dict[str, tuple[Run, Row]] = {}
    for run in runs:
        if run.kind == "peer run":
            for row in run.results.rows:
                newest[row.name] = (run, row)

    # The main run may have a row of the same name.
    rows = [replace(row, name=f"{row.name}, against {best_peer(row) or 'a peer'}") for _, row in newest.values()]
    notes = [
        " ".join([f"The rows with no time of torch's are from {run.label}.", *run.results.notes])
        for run in dict.fromkeys(run for run, _ in newest.values())
    ]
    return replace(results, rows=[*results.rows, *rows], notes=[*results.notes, *notes])
