"""Runs a launch, and then runs it again in each way in which a GPU might have given another result.

Most launches run once. A *rerun* starts from the same memory and seed, and the first run's results are put back after
it. Each kind of rerun follows from something that the first run met:

    late      Warps loaded what another warp of their program overwrites. They now see the new value: see contests.c.
    mixed     Some of those loads see the new value, and the others see the old.
    reversed  Only atomics ordered the accesses of two programs. That may have been luck, as when both take a lock for
              another purpose. So the programs now run one at a time, in the opposite order.
    filled    The kernel read unwritten memory. It now finds numbers there: see poison.c.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkernels.testing.executor.ptx.assembling import AssembledKernel
from tkernels.testing.executor.ptx.faults import describe_fault
from tkernels.testing.executor.ptx.native import STRUCTS, enumerator, library, names_in_enum

# The interpreter returns after this many warp instructions, because Python sees Ctrl-C only between calls.
_STEPS_PER_CALL = 1_000_000
# A race that still leads to further races after this many reruns is reported.
_MAX_ROUNDS = 8
_ALL_STORES = -1
_STATUSES = names_in_enum("STATUS")
_FILLINGS = {
    "zero": "zeros",
    "positive": "positive numbers",
    "negative": "negative numbers",
    "minus_one": "-1",
    "assorted": "small numbers",
}


class Ending(NamedTuple):
    """How a run ended.

    `status` names a `Status` of interface.h, or is "contest" or "poison". `cause` describes a fault.
    """

    status: str
    cause: str = ""


_DONE = Ending("done")


def run_and_judge(kernel: AssembledKernel, state: Any, order: NDArray[np.int64]) -> Ending:
    """Run a `Launch` of interface.h, whose `programs` is `order`. It is left with the first run's counts."""
    machine = library().machine_create(ctypes.addressof(state))
    if not machine:
        raise _out_of_memory(kernel)
    try:
        return _Runs(kernel, state, order, machine).judge()
    finally:
        library().machine_destroy(machine)


def _out_of_memory(kernel: AssembledKernel) -> MemoryError:
    return MemoryError(f"{kernel.name}: the executor ran out of memory; races=False or programs= needs less")


class _Runs:
    """The runs of one launch."""

    def __init__(self, kernel: AssembledKernel, state: Any, order: NDArray[np.int64], machine: int) -> None:
        self._kernel = kernel
        self._state = state
        self._machine = machine
        self._order = order
        self._first_order = order.copy()  # The interpreter may sort the programs that have not started.
        self._first_atomics = np.zeros(len(order), np.int64)
        state.first_atomics = self._first_atomics.ctypes.data

    def judge(self) -> Ending:
        state = self._state
        ending = self._run_to_end()
        counts = STRUCTS["Counts"].from_buffer_copy(state.counts)
        reversed_order = self._order[np.argsort(-self._first_atomics)] if state.was_ordered_by_atomics else None
        # A rerun neither prints nor counts as writing an output.
        state.print = None
        state.output_count = 0

        if ending.status in ("stray", "misaligned") and state.has_read_poison:
            source = self._kernel.sources[state.poison_pc]
            ending = ending._replace(cause=f"{ending.cause}, after unwritten memory was read at {source}")
        if state.suspect_count:
            ending = self._judge_suspects(ending)
        if ending == _DONE and reversed_order is not None:
            ending = self._look_for_races_in(reversed_order)
        if ending == _DONE and state.has_read_poison:
            ending = self._try_fillings()
        state.counts = counts
        return ending

    def _run_to_end(self) -> Ending:
        status = "running"
        while status == "running":
            status = _STATUSES[library().machine_run(self._machine, _STEPS_PER_CALL)]
        if status == "no_memory":
            raise _out_of_memory(self._kernel)
        return _DONE if status == "done" else Ending(status, describe_fault(status, self._kernel, self._state))

    def _rerun(
        self,
        kind: str,
        *,
        variant: int = 0,
        round: int = 1,
        poisons: bool = False,
        order: NDArray[np.int64] | None = None,
    ) -> tuple[Ending, bool]:
        """Return how a `Rerun` of interface.h ends, and whether its results differ from the first run's."""
        self._order[:] = self._first_order if order is None else order
        kind_number = enumerator("RERUN", kind)
        self._state.rerun = STRUCTS["Rerun"](kind=kind_number, round=round, variant=variant, poisons=poisons)
        library().machine_rewind(self._machine)
        try:
            ending = self._run_to_end()
        finally:
            differed = library().machine_restore(self._machine)
        return ending, bool(differed)

    def _failure_at(self, ending: Ending) -> str:
        """Describe the fault that the state holds."""
        return f"the launch fails at {self._kernel.sources[self._state.fault.pc]} [{ending.cause}]"

    # Races between the warps of one program

    def _judge_suspects(self, first: Ending) -> Ending:
        """Find out whether the races that may be harmless are so."""
        state = self._state
        first_fault = STRUCTS["Fault"].from_buffer_copy(state.fault)
        first_failure = self._failure_at(first)

        def harm_of(store_pc: int) -> str:
            """What changes if the loads that race with this store come late."""
            if first == _DONE:
                return self._harm_of_late_loads(store_pc)
            ending, _ = self._rerun("late", variant=store_pc)
            return f", and if the load is first, {first_failure}" if ending == _DONE else ""

        harm = harm_of(_ALL_STORES)
        suspects = state.suspects[: state.suspect_count]
        unrepeated = [each for at, each in enumerate(suspects) if not state.is_repeated[at]]
        # A launch that failed may have stopped before the storing warp came to its load.
        culprits = unrepeated if first == _DONE else []
        if first == _DONE and not harm and not culprits:
            harm = self._harm_of_mixes()
        if harm:
            culprits = unrepeated + suspects
            stores = dict.fromkeys(each.pc for each in culprits)
            for store_pc in stores if len(stores) > 1 else ():
                if own_harm := harm_of(store_pc):
                    harm, culprits = own_harm, [each for each in culprits if each.pc == store_pc]
                    break
        state.fault = culprits[0] if culprits else first_fault
        return Ending("contest", describe_fault("contest", self._kernel, state, harm)) if culprits else first

    def _harm_of_late_loads(self, store_pc: int) -> str:
        for round in range(1, _MAX_ROUNDS + 1):
            harm = self._harm_in(*self._rerun("late", variant=store_pc, round=round))
            if harm or not self._state.needs_next_round:
                return harm
        return ", and which is first decides what else races"

    def _harm_of_mixes(self) -> str:
        last_round = self._state.rerun.round
        for mix in range(self._state.mix_count):
            if harm := self._harm_in(*self._rerun("mixed", variant=mix, round=last_round)):
                return harm
        return ""

    def _harm_in(self, ending: Ending, differed: bool) -> str:
        if ending != _DONE:
            return f", and if the load is last, {self._failure_at(ending)}"
        return ", and the result depends on which is first" if differed else ""

    # Races between programs

    def _look_for_races_in(self, order: NDArray[np.int64]) -> Ending:
        """Programs may wait for one that then starts late.

        The results may rightly differ in another order, unless only that order reads unwritten memory.
        """
        ending, _ = self._rerun("reversed", order=order, poisons=not self._state.has_read_poison)
        return _DONE if ending.status == "livelock" else ending

    # Unwritten memory

    def _try_fillings(self) -> Ending:
        """Each of these reruns poisons the results that it changes."""
        source = self._kernel.sources[self._state.poison_pc]
        for filling, values in _FILLINGS.items():
            ending, _ = self._rerun("filled", variant=enumerator("FILLING", filling), poisons=True)
            if ending != _DONE:
                condition = f"if the unwritten memory that is read at {source} holds {values}"
                return Ending(ending.status, f"{ending.cause}, {condition}")
        if self._state.has_poisoned_bool:  # A bool has no value to spare for poison.
            self._state.fault.pc = self._state.poison_pc
            return Ending("poison", "this reads unwritten memory, and a bool that the launch writes depends on it")
        return _DONE
