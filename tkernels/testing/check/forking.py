"""Jobs spread over forked processes, which inherit what cannot be pickled: ops, closures and their tensors."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# What the search for races takes on the largest example that gets one.
_BYTES_PER_PROCESS = 2**31

_inherited: Sequence[Callable[[], Any]] = ()


def usable_processes() -> int:
    """One for each core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(min(cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_PROCESS), 1)


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _start(jobs: Sequence[Callable[[], Any]]) -> None:
    global _inherited
    _inherited = jobs
    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _run(at: int) -> Any:
    return _inherited[at]()


@contextmanager
def in_processes(jobs: Sequence[Callable[[], Result]], processes: int) -> Iterator[Iterator[Result]]:
    """Yield the jobs' results, in order. Leaving the block drops the jobs that have not begun. None may use a GPU."""
    processes = min(processes, len(jobs))
    if processes <= 1:
        yield (job() for job in jobs)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (jobs,))
    try:
        yield pool.map(_run, range(len(jobs)))
    finally:
        pool.shutdown(cancel_futures=True)
