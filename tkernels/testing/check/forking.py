"""Spreads jobs over processes. They are forked, so they inherit what cannot be pickled, such as closures."""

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

# The memory that the search for races needs on the largest example that is searched.
_BYTES_PER_PROCESS = 2**31

# In a worker, this holds the jobs of its pool. The parent then needs to send only a job's position.
_inherited_jobs: Sequence[Callable[[], Any]] = ()


def usable_processes() -> int:
    """One process for each core, or fewer if the memory is too small for that many."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(cores, memory_bytes // _BYTES_PER_PROCESS), 1)


@contextmanager
def in_processes(jobs: Sequence[Callable[[], Result]], processes: int) -> Iterator[Iterator[Result]]:
    """Yield an iterator over the results of the jobs, in order. Leaving the block drops the jobs that have not begun.

    With one process the jobs run in this one. With more, no job may use a GPU.
    """
    processes = min(processes, len(jobs))
    if processes <= 1:
        yield (job() for job in jobs)
        return

    pool = ProcessPoolExecutor(
        max_workers=processes,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(jobs,),
    )
    try:
        yield pool.map(_run_job, range(len(jobs)))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(jobs: Sequence[Callable[[], Any]]) -> None:
    global _inherited_jobs
    _inherited_jobs = jobs
    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker at once, with no traceback.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _run_job(position: int) -> Any:
    return _inherited_jobs[position]()
