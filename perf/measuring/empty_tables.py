"""A temporary tuning folder, for the benchmarks that time the tuner itself."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from tkernels.bridge.registry import reload_tables


@contextmanager
def empty_tables() -> Iterator[None]:
    """Tune into an empty folder, so that the user's tables neither help the benchmark nor receive its entries."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TKERNELS_TUNING_DIR=folder):
        yield
    reload_tables()
