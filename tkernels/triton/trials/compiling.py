"""Compiles a call's configs in forks of the program, side by side and with a time limit on each.

A fork inherits the kernel, however that was made, and puts the compiled code into Triton's cache, where the program
then finds it. The arguments, the hooks and the heuristics are dealt with beforehand, in the program. So a fork runs
only Triton's compiler, and needs no GPU.

Compiling in a fork only guards the program and saves it time. Whatever no fork has compiled, the program compiles
itself, unless a fork has crashed or hung on it.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from tkernels.core.private import pending_compiles
from tkernels.core.private.pending_compiles import PendingCompile
from tkernels.core.processes import forking
from tkernels.core.space import Config
from tkernels.triton.kernels import ConfigItems, items_of

# A key has too few configs to keep more forks busy.
_MOST_FORKS = 8
# Some guesses have been compiled already, so each spare core needs several.
_GUESSES_PER_CORE = 8
# A fork knows only the compiles that were planned before it began, and a large process is slow to fork. So up to this
# many configs are all planned at once.
_MOST_PLANNED_AT_ONCE = 500
_POLL_SECONDS = 0.02
# Starts the failure of a config that has hung or crashed. Studies store failures as text.
LOST = "in the compiler, "


class _Ending(NamedTuple):
    """How a compile ended in a fork that survived it."""

    has_compiled: bool  # Not if it was in the cache, or if its source code was rejected.
    error: str | None = None


class ForkedCompiles:
    """The forks for one call. None is started until a config is missing from Triton's cache.

    Args:
        plan: Returns the compile that a config needs, if any.
        describe: Puts an error in one line.
        timeout: The most seconds for one compile. With None, there are no forks.
    """

    def __init__(
        self,
        legal: Sequence[Config],
        plan: Callable[[Config], PendingCompile | None],
        describe: Callable[[Exception], str],
        timeout: float | None,
    ) -> None:
        self._legal = legal
        self._plan = plan
        self._describe = describe
        self._timeout = timeout
        self._processes = min(forking.usable_processes(forking.local_ranks()), _MOST_FORKS) if timeout else 1
        self._expected: Sequence[Config] = ()
        self._are_certain = False
        self._pool: forking.Pool | None = None
        self._cleanup = ExitStack()
        self._scratch = ""

        # A compile has the same position in both lists. Several configs may share one, and some need none.
        self._pending: list[PendingCompile] = []
        self._jobs: list[Callable[[], _Ending]] = []
        self._position_of_variant: dict[str, int] = {}
        self._position_of_config: dict[ConfigItems, int | None] = {}

    @property
    def is_on(self) -> bool:
        return self._timeout is not None

    @property
    def guesses(self) -> int:
        """How many configs are worth compiling on the chance that they will be proposed."""
        return _GUESSES_PER_CORE * (self._processes - 1)

    def expect(self, configs: Sequence[Config], *, are_certain: bool = True) -> None:
        """From now on, give the spare cores these configs, in this order. Some may be guesses."""
        self._expected = configs
        self._are_certain = are_certain

    def finish(self, needed: PendingCompile) -> bool:
        """Wait until a compile is in Triton's cache, has been forbidden, or is left to the program.

        Returns whether that took the forks. If so, the hooks of other configs may have run.
        """
        if self._pool is None and needed.is_cached():
            return False

        start = time.perf_counter()
        position = self._position(needed)
        if self._pool is None and len(self._legal) <= _MOST_PLANNED_AT_ONCE:
            self._positions(self._legal)
        upcoming = self._positions(self._expected)
        try:
            self._pool = self._pool or self._start_pool()
            self._pool.finish(position, upcoming, are_needed=self._are_certain)
        except OSError:  # No process can be started, perhaps for lack of memory.
            self._timeout = None
        if self._pool is not None:
            self._take_outcomes(self._pool, waited_seconds=time.perf_counter() - start)
        return True

    def close(self) -> None:
        """Kill the forks, with any guesses that they are still compiling."""
        self._cleanup.close()
        # These would form cycles, which would keep the call's tensors until the collector runs.
        self._jobs.clear()
        self._plan = lambda config: None

    def _positions(self, configs: Sequence[Config]) -> list[int]:
        for config in configs:
            if items_of(config) not in self._position_of_config:
                pending = self._plan(config)
                self._position_of_config[items_of(config)] = None if pending is None else self._position(pending)
        positions = (self._position_of_config[items_of(config)] for config in configs)
        return [position for position in positions if position is not None]

    def _position(self, pending: PendingCompile) -> int:
        if pending.variant not in self._position_of_variant:
            self._position_of_variant[pending.variant] = len(self._jobs)
            self._pending.append(pending)
            self._jobs.append(partial(self._compile_in_fork, pending))
        return self._position_of_variant[pending.variant]

    def _start_pool(self) -> forking.Pool:
        assert self._timeout is not None
        # A fork that is killed leaves the assembler's files behind.
        scratch = tempfile.TemporaryDirectory(prefix="tkernels-", ignore_cleanup_errors=True)
        self._scratch = self._cleanup.enter_context(scratch)
        before_fork = partial(_wait_for_other_threads, self._timeout)
        pool = forking.Pool(self._jobs, self._processes, self._timeout, before_fork)
        return self._cleanup.enter_context(closing(pool))

    def _take_outcomes(self, pool: forking.Pool, waited_seconds: float) -> None:
        compiled = []
        while pool.finished:
            position, outcome = pool.finished.popitem()
            pending = self._pending[position]
            if isinstance(outcome, forking.JobLost):
                outcome = _Ending(has_compiled=True, error=f"{LOST}{outcome}")
            if isinstance(outcome, _Ending) and outcome.has_compiled:
                compiled.append(pending)
                if outcome.error is not None:
                    pending.forbid(outcome.error)
        for pending in compiled:
            pending.tell_watchers(waited_seconds / len(compiled))

    def _compile_in_fork(self, pending: PendingCompile) -> _Ending:
        tempfile.tempdir = self._scratch
        try:
            pending.run_in_fork()
        except Exception as error:
            # Two kinds of error are left for the program to meet: those of the machine, and those of the kernel's own
            # Python code, which may have asked for something that a fork lacks.
            if isinstance(error, OSError) or not pending.has_made_ir:
                return _Ending(has_compiled=False)
            return _Ending(has_compiled=True, error=self._describe(error))
        return _Ending(has_compiled=pending.has_made_ir)


def _wait_for_other_threads(most_seconds: float) -> None:
    deadline = time.monotonic() + most_seconds
    while pending_compiles.is_another_thread_compiling() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
