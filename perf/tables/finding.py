"""Finds the tuning tables that some files and folders name, and reads them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from tkernels.autotune.storing.reading import stored_studies
from tkernels.autotune.studying import JOURNAL_NAME
from tkernels.core.files.json_files import FileError, kind_of_file
from tkernels.core.tables.table_files import Entry, read_table, table_paths
from tkernels.perf.results import Results


def entries_in(paths: Sequence[Path]) -> dict[Path, list[Entry]]:
    """The entries of each table. Every path must be a table, or a folder that holds one."""
    tables = []
    for path in paths:
        if path.is_dir() and not table_paths(path):
            raise FileError(f"{path}: the folder holds no tuning table")
        tables += table_paths(path) if path.is_dir() else [path]
    distinct = {table.resolve(): table for table in tables}
    return {table: read_table(table) for table in distinct.values()}


def tuning_at(path: Path) -> list[Results]:
    """A table, or a folder's tables, as one file of studies for each device. A folder's journal adds its trials."""
    tables = table_paths(path) if path.is_dir() else []
    if path.is_file() and kind_of_file(path) == "table":
        tables = [path]
    journal = path / JOURNAL_NAME
    sources = [*tables, journal] if journal.is_file() else tables
    entries = [entry for table in tables for entry in read_table(table)]

    by_device = defaultdict(list)
    for study in stored_studies(entries, journal if journal in sources else None):
        by_device[study.device, study.kind == "measured"].append(study)
    results = []
    for (device, is_gpu), studies in by_device.items():
        written = datetime.fromtimestamp(max(source.stat().st_mtime for source in sources), UTC)
        date = written.isoformat(timespec="seconds")
        notes = []
        if journal not in sources:
            notes = [f"A table holds no wrong or failed configs and no seconds. They are in {JOURNAL_NAME}."]
        results.append(
            Results(device=device, is_gpu=is_gpu, versions={}, commit=None, date=date, studies=studies, notes=notes)
        )
    return results
