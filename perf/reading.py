"""Reading a results file. The dataclasses of `results` are the schema, so the two cannot drift apart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tkernels.core.files.json_files import FileError, parse, read_document
from tkernels.core.files.validation import place_of, shown
from tkernels.core.tables.table_files import table_paths
from tkernels.perf.results import FORMAT_VERSION, Results

# Times are stored to the nanosecond. Within these bounds no ratio of two figures overflows.
_SHORTEST_US = 0.001
_LARGEST_NUMBER = 2**63
# These hold a user's own parameters, which may be negative.
_FREE_FIELDS = ("key", "config", "default_config", "tuned_config", "best_config")


def read_results(path: Path) -> Results:
    """The run stored in `path`, or a `FileError` that names the file, the field and the cause."""
    document = read_document(path, "results", FORMAT_VERSION)
    del document["format"], document["version"]
    results = parse(path, Results, document)
    try:
        for steps, number in _figures(document):
            if not 0 <= number <= _LARGEST_NUMBER:
                raise ValueError(f"{place_of(steps)} must lie between 0 and 2^63, not {shown(number)}")
        _check_meaning(results)
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error
    return results


def read_all(paths: Iterable[Path]) -> list[Results]:
    """A folder stands for the JSON files in it, bar the hidden ones and tuning tables."""
    files: list[Path] = []
    for path in paths:
        found = sorted({*path.glob("[!.]*.json")} - {*table_paths(path)}) if path.is_dir() else [path]
        if not found:
            raise FileError(f"{path}: the folder holds no results file")
        files += found
    return list(map(read_results, files))


def _figures(value: Any, *steps: int | str) -> Iterator[tuple[tuple[int | str, ...], float]]:
    if isinstance(value, (int, float)):
        yield steps, value
    elif isinstance(value, (list, dict)):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            if step not in _FREE_FIELDS:
                yield from _figures(item, *steps, step)


def _check_meaning(results: Results) -> None:
    try:
        has_zone = datetime.fromisoformat(results.date).tzinfo is not None
    except ValueError:
        has_zone = False
    if not has_zone:
        raise ValueError(f"date must be an ISO 8601 time with its zone, not {shown(results.date)}")
    for name, count in Counter(row.name for row in results.rows).items():
        if count > 1:
            raise ValueError(f"{count} rows are named {shown(name)}")
    divisors = {"copy_gb_per_s": results.copy_gb_per_s}
    for at, row in enumerate(results.rows):
        for name, timing in row.timings.items():
            where = place_of(["rows", at, "timings", name])
            divisors |= {f"{where}.{field}": getattr(timing, field) for field in ("device_us", "wall_us", "rounds")}
    for at, study in enumerate(results.studies):
        if study.kind == "measured":
            costs = ("default_cost", "best_cost", "torch_cost")
            divisors |= {f"studies[{at}].{field}": getattr(study, field) for field in costs}
    for where, value in divisors.items():
        if value is not None and value < _SHORTEST_US:
            raise ValueError(f"{where} must be positive, not {value}")
