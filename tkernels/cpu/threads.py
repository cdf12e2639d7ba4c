"""Sharing a loop's work among torch's own threads. `parts.py` is the compiled half.

torch's OpenMP threads spin for milliseconds after each op, so a second pool would fight them for the cores. A loop
borrows them instead, inside one native call. No borrowed thread runs Python, and none works on after the call returns.
"""

import ctypes
import os
from collections.abc import Callable
from time import monotonic

import torch

from tkernels.core.processes.forks import at_fork

# These two are plain tuples, because they cross into compiled code on every call.
# `(run_team, threads, units, units_per_part)`. `run_team` is the address of OpenMP's function that runs a team.
Plan = tuple[int, int, int, int]
# `(succeeded, workers)`: whether every part of the work succeeded, and how many threads took a part.
LoopResult = tuple[bool, int]

# With more than one part for each thread, a thread that is held up leaves its share to the others.
_PARTS_A_THREAD = 4

# OpenMP waits for every thread of a team, even for one that gets no core until the work is done. A shared call has
# *stalled* if it took this long and one thread did all the work. The cores are then taken to be busy.
_STALL_SECONDS = 1e-3
# For this long after a stall, a call is shared only if it has so many grains of work that another stall matters little.
_BUSY_SECONDS = 1.0
_GRAINS_WORTH_A_STALL = 2**10
_busy_until = 0.0


def share(loop: Callable[..., LoopResult], count: int, grain: int, *args: object) -> bool:
    """Run `loop(plan, *args)`, on several threads if that pays. Return whether every part of the work succeeded.

    Args:
        loop: A compiled loop that passes its plan to `in_parts`, and returns what that returns.
        count: The number of units of work.
        grain: The fewest units that are worth handing to another thread.
    """
    global _busy_until
    # The team is always whole, because OpenMP ends and starts threads whenever the size of the team changes.
    threads = torch.get_num_threads() if _run_team and count >= 2 * grain else 1
    if threads == 1 or (count < _GRAINS_WORTH_A_STALL * grain and monotonic() < _busy_until):
        in_one_part = (0, 1, count, count)
        return loop(in_one_part, *args)[0]

    units_per_part = max(grain, count // (threads * _PARTS_A_THREAD))
    start = monotonic()
    succeeded, workers = loop((_run_team, threads, count, units_per_part), *args)
    if workers == 1 and monotonic() - start > _STALL_SECONDS:
        _busy_until = monotonic() + _BUSY_SECONDS
    return succeeded


def _find_openmp() -> int:
    """The address of `GOMP_parallel`, or 0 if the process has none.

    It is GNU's entry point, but LLVM's and Intel's runtimes have it too. torch has loaded its runtime globally.
    """
    if os.name != "posix":
        return 0
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if entry is None:
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _forget_openmp() -> None:
    global _run_team
    _run_team = 0


_run_team = _find_openmp()
if _run_team:
    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    at_fork(after_in_child=_forget_openmp)
