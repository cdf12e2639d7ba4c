"""A pool of workers that compile a key's configs side by side, with no GPU. The results land in Triton's cache."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import LifoQueue
from typing import Any, Generic, TypeVar

from tkernels.autotune.measuring.portable import OpSource, blank
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Worker
from tkernels.core.space import Config
from tkernels.testing.standin.device import RecordedLaunch, standin

Result = TypeVar("Result")

# Each holds its own torch and Triton in memory, and a key has too few configs to keep more of them busy.
MOST_COMPILERS = 16
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_COMPILERS)


def launches_of(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> list[RecordedLaunch]:
    with standin(target) as gpu:
        source.op.kernels.run_config(config, blank(outlined))
    return gpu.launches


class Compilers(Generic[Result]):
    """Runs `work(source, outlined, target, config)` for the configs that the search is about to want."""

    def __init__(self, size: int, target: str, work: Callable[..., Result], timeout: float) -> None:
        self.size, self._target, self._work, self._timeout = size, target, work, timeout
        self._workers = [Worker(CPU_ONLY) for _ in range(size)]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)
        self._futures: dict[tuple[Any, ...], Future[Result]] = {}

    @property
    def guesses(self) -> int:
        """How many configs are worth compiling on the chance that they will be proposed."""
        return 3 * max(self.size - 2, 0)

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def call(self, source: OpSource, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        worker = self._idle.get()
        try:
            worker.call(SETUP_SECONDS, source.load)
            return worker.call(timeout, function, source, *args)
        finally:
            self._idle.put(worker)

    def begin(self, source: OpSource, outlined: Sequence[Any]) -> None:
        self.expect(())
        self._source, self._outlined, self._futures = source, outlined, {}

    def expect(self, configs: Sequence[Config]) -> None:
        """Work on these next, in this order, in place of whatever has not begun."""
        self._futures = {values: future for values, future in self._futures.items() if not future.cancel()}
        for config in configs:
            self.future(config)

    def future(self, config: Config) -> Future[Result]:
        values = tuple(config.values())
        if values not in self._futures:
            call = (self._source, self._timeout, self._work, self._outlined, self._target, config)
            self._futures[values] = self._threads.submit(self.call, *call)
        return self._futures[values]

    def wait_if_begun(self, config: Config) -> None:
        if not (future := self.future(config)).cancel():
            wait([future])

    def close(self) -> None:
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
