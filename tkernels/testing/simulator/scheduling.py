"""Runs the programs of one launch in a random interleaving, so that a race between them can show.

Each program is a greenlet. It runs until its next memory access, and then the scheduler picks a program at random.
"""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tkernels.testing.grids import Grid
from tkernels.testing.memory import SimulationError
from tkernels.testing.private.interpreter_internals import builder
from tkernels.testing.simulator.launches import SimulatedLaunch


class Limits(Protocol):
    """The fields of a `Simulation` that the scheduler uses. They are described there."""

    seed: int
    resident: int
    max_steps: int
    steps_left: float


class Scheduler:
    """Chooses which program of a launch runs next, and stops one that never ends."""

    def __init__(self, launch: SimulatedLaunch, limits: Limits, randomness: random.Random) -> None:
        self.launch = launch
        self.randomness = randomness
        self._limits = limits
        self._current_program: Grid = ()
        self._steps: Counter[Grid] = Counter()
        self._main_greenlet: Any = None

    def run(self, programs: list[Grid], run_program: Callable[[], None]) -> None:
        """Call `run_program` once for each of the programs, and return when all have ended."""
        from greenlet import getcurrent, greenlet

        self._main_greenlet = getcurrent()
        builder.set_grid_dim(*self.launch.grid)
        waiting = list(programs)
        self.randomness.shuffle(waiting)
        running: list[tuple[Grid, Any]] = []

        while running or waiting:
            while waiting and len(running) < self._limits.resident:
                # A GPU does not warn of overflow or of division by zero, so numpy must not either.
                without_warnings = np.errstate(all="ignore")(run_program)
                running.append((waiting.pop(), greenlet(without_warnings)))

            turn = self.randomness.randrange(len(running))
            self._current_program, thread = running[turn]
            builder.set_grid_idx(*self._current_program)
            thread.switch()
            if thread.dead:
                del running[turn]

    # The rest is called from inside a running program.

    def end_turn(self) -> None:
        """Pause the current program until the scheduler picks it again."""
        self._main_greenlet.switch()

    def count_step(self) -> None:
        """Count one operation, and raise if the program or the whole simulation has made too many."""
        limits = self._limits
        self._steps[self._current_program] += 1
        limits.steps_left -= 1
        if limits.steps_left < 0:
            raise NotImplementedError("cannot be checked here: it takes too long in the simulator")
        if self._steps[self._current_program] > limits.max_steps:
            raise self.fault(f"livelock: still running after {limits.max_steps} operations")

    def fault(self, cause: str, error_type: type[SimulationError] = SimulationError) -> SimulationError:
        """An error to raise, which names the kernel, the current program and the seed."""
        return error_type(f"{self.launch.name}, program {self._current_program}, seed {self._limits.seed}: {cause}")
