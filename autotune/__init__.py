"""Record the shapes that a program meets, search for their best configs, and write the tables."""

# How an op gets a tuned config, in the order in which things happen:
#
# 1. recording/    counts a program's calls by op and key, and writes them to a shapes file.
# 2. tuner.py      goes through the ops and keys. It checks each key (reachable_keys.py), and makes a `Task` for it.
# 3. studying.py   runs the study of one task: it tries configs until it is finished, and then asks for a verdict.
#    searching/    proposes the config to try next.
#    measuring/    is the judge where there is a GPU. It compares a config with the op's reference, and then times it.
#    estimating/   is the judge where there is none. It ranks configs by the work that their compiled code does.
#    storing/      keeps the trials in Optuna's storage, so that processes share a study and a later run resumes it.
# 4. storing/entries.py writes the verdict to a tuning table, where `core/tables/lookup.py` finds it for later calls.
#
# A library's `triton.autotune` kernel joins at step 3, with a `Task` that `tkernels/triton/tuning.py` makes.
# replay.py is no part of tuning. It is a benchmark of the search.
#
# Terms:
#   Key      A coarse description of a call, with its sizes rounded. The sizes that round alike are a *bucket*.
#   Space    The configs that a kernel can take. A *point* is a config, given as the position of each of its values.
#   Trial    One attempt to put a cost on one config. The *budget* is the most trials for one key.
#   Unfit    Said of a config that does not compile, or does not fit the GPU. Its trial uses none of the budget.
#   Study    All the trials for one kernel, key and device.
#   Judge    What puts a cost on a config of an op, and picks the winner.
#   Verdict  The outcome of a study: the best config, its cost, and whether torch is faster still.
#   Entry    A verdict as a tuning table stores it.

from tkernels import pickling
from tkernels.autotune.recording.recorder import record
from tkernels.autotune.searching.search import SearchResult, search
from tkernels.autotune.tuner import tune

__all__ = ["SearchResult", "record", "search", "tune"]

pickling.publish(__name__)
