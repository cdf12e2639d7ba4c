"""Sharing a loop's work among torch's own threads. `cpu.parts` is the compiled half.

torch's OpenMP threads spin for milliseconds after each op, so a second pool would fight them for the cores. A loop
borrows them instead, inside one native call: no thread runs Python, and none works on after the call has returned.
"""

import ctypes
import os
from collections.abc import Callable
from time import monotonic

import torch

from tkernels.core.processes.forks import at_fork

# The address of the function that runs a team, the threads, the units of work, and the units in a part.
Plan = tuple[int, int, int, int]
# Whether every part succeeded, and how many threads took one.
Outcome = tuple[bool, int]

# More than one, so that a thread which is held up leaves its share to the others.
_PARTS_A_THREAD = 4
# OpenMP waits for every thread, even one that gets no core until the work is done. When no thread has come to help
# for this long, the cores are busy, and for a while only work that would outlast such a stall is shared.
_STALL_SECONDS = 1e-3
_BUSY_SECONDS = 1.0
_GRAINS_WORTH_A_STALL = 2**10
_busy_until = 0.0


def _find_openmp() -> int:
    """GNU's entry point, which LLVM's and Intel's runtimes have too, or 0. torch has loaded its runtime globally."""
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    return ctypes.cast(entry or 0, ctypes.c_void_p).value or 0


def _forget_openmp() -> None:
    global _run_team
    _run_team = 0


_run_team = _find_openmp()
if _run_team:  # OpenMP would wait for ever on the threads that a fork leaves behind.
    at_fork(after_in_child=_forget_openmp)


def share(loop: Callable[..., Outcome], count: int, grain: int, *args: object) -> bool:
    """Run `loop(plan, *args)` over `count` units of work, of which `grain` are worth handing to another thread.

    The loop returns the outcome of `in_parts`. The result is whether every part succeeded.
    """
    global _busy_until
    # Always the whole team: OpenMP ends and starts threads whenever its size changes.
    threads = torch.get_num_threads() if _run_team and count >= 2 * grain else 1
    if threads == 1 or (count < _GRAINS_WORTH_A_STALL * grain and monotonic() < _busy_until):
        return loop((0, 1, count, count), *args)[0]
    start = monotonic()
    is_done, workers = loop((_run_team, threads, count, max(grain, count // (threads * _PARTS_A_THREAD))), *args)
    if workers == 1 and monotonic() - start > _STALL_SECONDS:
        _busy_until = monotonic() + _BUSY_SECONDS
    return is_done
