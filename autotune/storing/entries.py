"""Turns a finished study into an entry, and stores that in the user's table."""

from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.workers import may_not_recur
from tkernels.autotune.storing.summary import StudySummary
from tkernels.bridge.registry import reload_tables
from tkernels.core.space import Tunable, space_hash
from tkernels.core.tables import lookup, table_files

# An entry lists this many of the fastest configs. The runners-up serve where the winner cannot, and guide other keys.
KEPT_TIMINGS = 8


def entry_of(kernel: Tunable, study: StudySummary, verdict: Verdict) -> table_files.Entry:
    """Make the entry of a study. The costs of an estimated study are not times, so its entry has none."""
    is_measured = study.kind == "measured"
    timings = [table_files.TimedConfig(trial.config, trial.cost) for trial in study.trials if trial.cost is not None]
    timings.sort(key=lambda timing: timing.us)
    # A trial that the next run will repeat does not count. Otherwise the key would pass for finished.
    inconclusive = [trial for trial in study.trials if may_not_recur(trial.failure or "")]

    return table_files.Entry(
        op=kernel.name,
        key=study.key,
        device=study.device,
        kind=study.kind,
        config=verdict.best_config,
        winner=verdict.winner,
        triton=lookup.triton_version(),
        kernel_hash=kernel.kernel_hash,
        tuned_us=verdict.best_cost if is_measured else None,
        default_us=verdict.default_cost if is_measured else None,
        torch_us=verdict.torch_cost if is_measured else None,
        trials=max(verdict.budget_met - len(inconclusive), 0),
        space_hash=space_hash(kernel.space),
        timings=timings[:KEPT_TIMINGS] if is_measured else [],
        trusted=verdict.trusted,
        is_comparable=verdict.is_comparable,
        witnesses=verdict.witnesses,
    )


def store(entry: table_files.Entry) -> None:
    """Write an entry to the user's table, and serve it from now on."""
    path = table_files.table_path(table_files.user_folder(), entry.device)
    table_files.merge_into(path, [entry])
    reload_tables()
