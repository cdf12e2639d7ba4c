"""Record the shapes that a program meets, search for their best configs, and write the tables."""

from tkernels import pickling
from tkernels.autotune.recording.recorder import record
from tkernels.autotune.searching.search import SearchResult, search
from tkernels.autotune.tuner import tune

__all__ = ["SearchResult", "record", "search", "tune"]

pickling.publish(__name__)
