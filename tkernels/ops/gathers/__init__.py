"""Rows, elements and index tuples, on one kernel."""

from tkernels.ops.gathers import indexing as indexing  # It exports nothing, and only declares an override.
