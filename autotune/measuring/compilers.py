"""A pool of workers that compile a key's configs side by side, with no GPU. The kernels land in Triton's cache."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import LifoQueue
from typing import Any, Generic, TypeVar

from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Worker
from tkernels.core.space import Config
from tkernels.testing.blanks import blank
from tkernels.testing.standin.device import RecordedLaunch, standin

T = TypeVar("T")

# Each worker holds its own torch and Triton in memory, and a key has too few configs to keep more of them busy.
MOST_COMPILERS = 16
# The environment of a worker that must use no GPU, and only one core.
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_COMPILERS)


def launches_of(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> list[RecordedLaunch]:
    """Compile a config by running the op's launcher on a stand-in for the GPU, and return what it launched."""
    with standin(target) as gpu:
        source.op.kernels.run_config(config, blank(outlined))
    return gpu.launches


class Compilers(Generic[T]):
    """Runs `work(source, outlined, target, config)` in its workers, for the configs that the search is about to try."""

    def __init__(self, size: int, target: str, work: Callable[..., T], timeout: float) -> None:
        self.size = size
        self._target = target
        self._work = work
        self._timeout = timeout
        self._workers = [Worker(CPU_ONLY) for _ in range(size)]
        # The worker that was used last is used next, since it has already imported the op.
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        # Each thread only waits for the answer of one worker.
        self._threads = ThreadPoolExecutor(size)
        self._futures: dict[tuple[Any, ...], Future[T]] = {}

    @property
    def guesses(self) -> int:
        """How many configs are worth compiling on the chance that they will be proposed."""
        return 3 * max(self.size - 2, 0)

    def start(self) -> None:
        """Start the workers' processes, without waiting for them."""
        for worker in self._workers:
            worker.start()

    def begin(self, source: OpSource, outlined: Sequence[Any]) -> None:
        """Start on another key, whose arguments have this outline."""
        self.expect(())
        self._source = source
        self._outlined = outlined
        self._futures = {}

    def expect(self, configs: Sequence[Config]) -> None:
        """Work on these configs next, in this order. Work that has not begun is dropped."""
        for values, future in list(self._futures.items()):
            if future.cancel():
                del self._futures[values]
        for config in configs:
            self.future(config)

    def future(self, config: Config) -> Future[T]:
        """Return the future of a config's work, which is queued if it is new."""
        values = tuple(config.values())
        if values not in self._futures:
            self._futures[values] = self._threads.submit(self._run_in_worker, self._source, self._outlined, config)
        return self._futures[values]

    def wait_if_begun(self, config: Config) -> None:
        """Wait for a config's work if it has begun, and otherwise cancel it."""
        future = self.future(config)
        if not future.cancel():
            wait([future])

    def _run_in_worker(self, source: OpSource, outlined: Sequence[Any], config: Config) -> T:
        worker = self._idle.get()
        try:
            worker.call(SETUP_SECONDS, source.load)  # Starting up must not count against the config's timeout.
            return worker.call(self._timeout, self._work, source, outlined, self._target, config)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        # The workers are interrupted first, since the threads cannot end while they wait for an answer.
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
