"""A temporary tuning folder, for the benchmarks that time the tuner itself."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tkernels.bridge.registry import tables_in


@contextmanager
def empty_tables() -> Iterator[None]:
    """Tune into an empty folder, so that the user's tables neither help the benchmark nor receive its entries."""
    with tempfile.TemporaryDirectory() as folder, tables_in(Path(folder)):
        yield
