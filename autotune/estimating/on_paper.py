"""Turns counted work into the cycles that a GPU would need. It is arithmetic on paper, and no GPU has calibrated it.

Every figure comes in two models. In the strict model, the L1 cache serves one 128-byte line a cycle, and the L2 cache
handles each atomic by itself. In the lenient model, L1 serves four lines a cycle, and the atomics of one sector are
handled together. A *processor* is one of the GPU's streaming multiprocessors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tkernels.autotune.estimating.counting import Work
from tkernels.testing import TARGETS

# The units of a GPU that can limit the speed of a kernel.
Limit = Literal["memory", "issue", "L1", "atomics"]

# The estimate is coarse, so one config beats another only if it is cheaper by this share in both models.
MARGIN = 0.1

# In cycles.
MEMORY_LATENCY = 600
# The warp instructions that one processor issues.
_INSTRUCTIONS_A_CYCLE = 4
# One unit hands out the programs of a launch to all the processors.
_PROGRAMS_STARTED_A_CYCLE = 1
# Each slice of the L2 cache handles one.
_ATOMICS_A_CYCLE = 80
# The most that one processor holds at once. The registers are counted for one lane of each warp.
_RESIDENT_PROGRAMS = 32
_RESIDENT_WARPS = 64
_LANE_REGISTERS = 2048


@dataclass(frozen=True)
class Estimate:
    """A config's estimated cycles, in each of the two models."""

    strict: float
    lenient: float

    def beats(self, other: "Estimate") -> bool:
        return is_clearly_less(self.strict, other.strict) and is_clearly_less(self.lenient, other.lenient)


def is_clearly_less(cycles: float, other: float) -> bool:
    return cycles <= other * (1 - MARGIN)


@dataclass(frozen=True)
class Chip:
    """The figures of one model of GPU."""

    processors: int
    cycles_a_second: float
    # The bandwidth of a large copy, which is about 90% of the peak.
    bytes_a_second: float

    def memory_cycles(self, bytes_moved: int) -> float:
        return bytes_moved / self.bytes_a_second * self.cycles_a_second


CHIPS = {
    "sm_80": Chip(processors=108, cycles_a_second=1.41e9, bytes_a_second=1.8e12),  # The A100 SXM with 80 GB.
    "sm_90": Chip(processors=132, cycles_a_second=1.755e9, bytes_a_second=3.0e12),  # The H100 SXM with 80 GB.
}


def least_cycles(launches: Sequence[Work], bytes_moved: int, chip: Chip, *, lenient: bool) -> dict[Limit, float]:
    """Return the cycles that each unit needs if the work is spread evenly. No call can take less than the largest."""
    cycles: dict[Limit, float] = {"memory": chip.memory_cycles(bytes_moved)}
    for work in launches:
        for limit, needed in _unit_cycles(work, share=1 / chip.processors, lenient=lenient).items():
            cycles[limit] = cycles.get(limit, 0) + needed
    return cycles


def estimated_cycles(launches: Sequence[Work], bytes_moved: int, chip: Chip, *, lenient: bool) -> float:
    """Return the cost by which configs are ranked.

    Unlike `least_cycles`, it also charges for starting the programs, for idle processors and for low occupancy.
    """
    total = 0.0
    for work in launches:
        total += _launch_cycles(work, chip, lenient=lenient)
    return max(total, chip.memory_cycles(bytes_moved))


def _launch_cycles(work: Work, chip: Chip, *, lenient: bool) -> float:
    """A launch takes as long as its busiest processor, which is held up by the slowest of several things."""
    busiest_programs = math.ceil(work.programs / chip.processors)
    unit_cycles = _unit_cycles(work, share=busiest_programs / work.programs, lenient=lenient)

    # The programs run in waves, as many at once as fit. Each wave waits for memory at least once, and each of its
    # warps issues at most one instruction a cycle.
    waves = math.ceil(busiest_programs / _resident_programs(work))
    instructions_of_a_warp = work.instructions / (work.programs * work.facts.num_warps)
    latency_cycles = waves * (MEMORY_LATENCY + instructions_of_a_warp)

    starting_cycles = work.programs / _PROGRAMS_STARTED_A_CYCLE
    return max(starting_cycles, latency_cycles, *unit_cycles.values())


def _resident_programs(work: Work) -> int:
    """How many programs fit on one processor at once."""
    facts = work.facts
    by_warps = _RESIDENT_WARPS // facts.num_warps
    by_registers = _LANE_REGISTERS // (facts.num_warps * max(facts.registers, 1))
    by_shared_memory = TARGETS[facts.target].shared_bytes // max(facts.shared_bytes, 1)
    return max(min(_RESIDENT_PROGRAMS, by_warps, by_registers, by_shared_memory), 1)


def _unit_cycles(work: Work, *, share: float, lenient: bool) -> dict[Limit, float]:
    """The cycles that each unit needs, if one processor does `share` of the launch."""
    line_cycles = work.line_cycles if lenient else work.lines
    atomics = work.atomic_sectors if lenient else work.atomics
    return {
        "issue": share * work.instructions / _INSTRUCTIONS_A_CYCLE,
        "L1": share * (line_cycles + work.wavefronts + work.shuffles),
        "atomics": atomics / _ATOMICS_A_CYCLE,  # All processors share the L2 cache.
    }
