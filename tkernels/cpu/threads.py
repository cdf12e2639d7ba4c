"""Sharing a loop's work among torch's own threads. `cpu.parts` is the compiled half.

torch's OpenMP threads spin for milliseconds after each op, so a second pool would fight them for the cores. A loop
borrows them instead, inside one native call: no thread runs Python, and none works on after the call has returned.
"""

import ctypes
import os

import torch

# The address of the function that runs a team, the threads, the units of work, and the units in a part.
Plan = tuple[int, int, int, int]

# More than one, so that a thread which is held up leaves its share to the others.
_PARTS_A_THREAD = 4


def _find_openmp() -> int:
    """GNU's entry point, which LLVM's and Intel's runtimes have too, or 0. torch has loaded its runtime globally."""
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    return ctypes.cast(entry or 0, ctypes.c_void_p).value or 0


def _forget_openmp() -> None:
    global _run_team
    _run_team = 0


_run_team = _find_openmp()
if _run_team:  # OpenMP would wait for ever on the threads that a fork leaves behind.
    os.register_at_fork(after_in_child=_forget_openmp)


def plan(count: int, grain: int) -> Plan:
    """How `in_parts` is to cut up `count` units of work, of which `grain` are worth handing to another thread."""
    # Always the whole team: OpenMP ends and starts threads whenever its size changes.
    threads = torch.get_num_threads() if _run_team and count >= 2 * grain else 1
    return _run_team, threads, count, count if threads == 1 else max(grain, count // (threads * _PARTS_A_THREAD))
