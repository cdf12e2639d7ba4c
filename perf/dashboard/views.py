"""Which runs the page shows, and in what order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tkernels.autotune.storing.summary import StudySummary
from tkernels.perf.dashboard.figures import best_peer
from tkernels.perf.history.runs import KINDS, NEVER_SUPERSEDED, Run, by_device, current, date_of, numbered
from tkernels.perf.results import STANDALONE_NAMES, Results


@dataclass(frozen=True)
class View:
    """What one button at the top of the page shows. `shown` is None if the device has only studies."""

    name: str
    results: Results
    shown: Run | None
    runs: Sequence[Run]
    # The device's views of newer runs.
    newer: Sequence["View"] = ()
    # The newest run of each standalone benchmark that the view lists. No figure of the view counts their rows.
    standalone: Sequence[Run] = ()

    @property
    def is_standalone_only(self) -> bool:
        """Whether the sections about workloads and tuning would all be empty, and so are left out."""
        return self.kind in STANDALONE_NAMES and not self.results.studies

    @property
    def is_main(self) -> bool:
        return self.name == self.results.device

    @property
    def kind(self) -> str:
        return self.shown.kind if self.shown else "studies"

    @property
    def has_history(self) -> bool:
        """The main view's holds every run, and has the trends of the partial ones."""
        if self.is_main:
            return len(self.runs) > 1
        return self.kind != "partial run" and sum(run.kind == self.kind for run in self.runs) > 1


def _newest_studies(files: Iterable[Results]) -> list[StudySummary]:
    studies = (study for results in files for study in results.studies)
    return list({(each.kind, each.device, each.op, *sorted(each.key.items())): each for each in studies}.values())


def _with_peer_runs(main: Run, runs: Sequence[Run]) -> Results:
    """The newest row of each name from the peer runs joins the main run's, and a note says where it is from."""
    newest = {row.name: (run, row) for run in runs if run.kind == "peer run" for row in run.results.rows}
    joined = [(run, row) for run, row in newest.values() if run is not main]
    rows = [replace(row, name=f"{row.name}, against {best_peer(row) or 'a peer'}") for _, row in joined]
    notes = [
        " ".join([f"The rows with no time of torch's are from {run.label}.", *run.results.notes])
        for run in dict.fromkeys(run for run, _ in joined)
    ]
    return replace(main.results, rows=[*main.results.rows, *rows], notes=[*main.results.notes, *notes])


def _standalone(*runs: Run) -> list[Run]:
    return [run for run in runs if run.kind in STANDALONE_NAMES]


def _views_of_device(files: Sequence[Results]) -> list[View]:
    runs, device = numbered(files), files[-1].device
    # `tkernels tune` saves studies in files of their own.
    studies = _newest_studies(files)
    if not runs:
        return [View(device, replace(files[-1], studies=studies), None, runs)]
    main, *others = current(runs)
    lesser = [View(f"{device}, {run.kind}", run.results, run, runs, standalone=_standalone(run)) for run in others]
    newer = [view for view in lesser if view.kind not in NEVER_SUPERSEDED]
    joined = replace(_with_peer_runs(main, runs), studies=studies)
    return [View(device, joined, main, runs, newer, standalone=_standalone(main, *others)), *lesser]


def views_of(files: Iterable[Results]) -> list[View]:
    """A device with a benchmark comes before one with only a demo, then a GPU before a CPU, then the newer first."""

    def rank(views: Sequence[View]) -> tuple[int, bool, float]:
        main = views[0]
        return (*KINDS, "studies").index(main.kind), not main.results.is_gpu, -date_of(main.results).timestamp()

    return [view for views in sorted(map(_views_of_device, by_device(files)), key=rank) for view in views]
