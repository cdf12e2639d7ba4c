"""Reads and validates results files. The dataclasses in `results.py` are the schema, so the two cannot drift apart."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tkernels.core.files.json_files import FileError, kind_of_file, parse, read_document
from tkernels.core.files.validation import place_of, shown
from tkernels.core.tables.table_files import table_paths
from tkernels.perf.results import FORMAT_VERSION, Results

# Times are stored to the nanosecond. Within these bounds no ratio of two figures overflows.
_SHORTEST_US = 0.001
_LARGEST_NUMBER = 2**63
# These fields hold a user's own parameters, which may be negative.
_FREE_FIELDS = ("key", "config", "default_config", "tuned_config", "best_config")


def read_results(path: Path) -> Results:
    """Return the run stored in `path`, or raise a `FileError` that names the file, the field and the cause."""
    document = read_document(path, "results", FORMAT_VERSION)
    del document["format"]
    version = document.pop("version")
    results = parse(path, Results, document)
    if version < 4:
        _read_kind_and_threads_from_notes(results)
    try:
        _check_ranges(document)
        _check_date(results.date)
        _check_row_names(results)
        _check_one_benchmark(results)
        _check_divisors(results)
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error
    return results


def _read_kind_and_threads_from_notes(results: Results) -> None:
    """These are the very words that the releases wrote."""
    for note in results.notes:
        if note.startswith("A quick run"):
            results.kind = "quick run"
        elif re.search(r"Sampled \d+ batches of ", note):
            results.kind = "demo"
        if match := re.match(r"No GPU: these are times of the CPU path on (\d{1,6}) thread", note):
            results.threads = int(match[1])


def read_all(paths: Iterable[Path]) -> list[Results]:
    """Read files and folders. A folder stands for its results files."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = results_paths(path)
        if not found:
            raise FileError(f"{path}: the folder holds no results file")
        files += found
    return [read_results(file) for file in files]


def results_paths(folder: Path) -> list[Path]:
    """A folder's JSON files, except hidden ones, tuning tables and recordings."""
    paths = set(folder.glob("[!.]*.[jJ][sS][oO][nN]")) - set(table_paths(folder))
    return sorted(path for path in paths if kind_of_file(path) not in ("table", "shapes"))


def _check_ranges(value: Any, *steps: int | str) -> None:
    """Check every number in a JSON value. `steps` are the keys and indices that lead to the value."""
    if isinstance(value, (int, float)):
        if not 0 <= value <= _LARGEST_NUMBER:
            raise ValueError(f"{place_of(steps)} must lie between 0 and 2^63, not {shown(value)}")
    elif isinstance(value, list):
        for at, item in enumerate(value):
            _check_ranges(item, *steps, at)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in _FREE_FIELDS:
                _check_ranges(item, *steps, name)


def _check_date(date: str) -> None:
    try:
        has_zone = datetime.fromisoformat(date).tzinfo is not None
    except ValueError:
        has_zone = False
    if not has_zone:
        raise ValueError(f"date must be an ISO 8601 time with its zone, not {shown(date)}")


def _check_row_names(results: Results) -> None:
    for name, count in Counter(row.name for row in results.rows).items():
        if count > 1:
            raise ValueError(f"{count} rows are named {shown(name)}")


def _check_one_benchmark(results: Results) -> None:
    """A run's history is that of one benchmark, so a standalone benchmark cannot share a file with another."""
    for at, row in enumerate(results.rows):
        if (row.group == "standalone") != (row.standalone is not None):
            raise ValueError(f"rows[{at}] must have both the group and the field 'standalone', or neither")
    benchmarks = {row.standalone.benchmark if row.standalone else None for row in results.rows}
    if len(benchmarks) > 1:
        raise ValueError("the rows of a standalone benchmark must have a file to themselves")


def _check_divisors(results: Results) -> None:
    for place, value in _divisors(results):
        if value is not None and value < _SHORTEST_US:
            raise ValueError(f"{place} must be positive, not {value}")


def _divisors(results: Results) -> Iterator[tuple[str, float | None]]:
    """Yield the place and the value of each figure that must not be zero."""
    yield "copy_gb_per_s", results.copy_gb_per_s
    yield "threads", results.threads
    for at, row in enumerate(results.rows):
        for name, timing in row.timings.items():
            place = place_of(["rows", at, "timings", name])
            for field in ("device_us", "wall_us", "rounds"):
                yield f"{place}.{field}", getattr(timing, field)
    for at, study in enumerate(results.studies):
        if study.kind == "measured":
            for field in ("default_cost", "best_cost", "torch_cost"):
                yield f"studies[{at}].{field}", getattr(study, field)
