"""From counted work to cycles of a GPU, on paper. No GPU has calibrated any of it.

Every figure comes in two models. The strict one gives the L1 cache one 128-byte line a cycle, and the L2 cache each
atomic by itself. The lenient one gives L1 four lines a cycle, and lets the atomics of one sector go together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tkernels.autotune.estimating.counting import Work
from tkernels.testing import TARGETS

Limit = Literal["memory", "issue", "L1", "atomics"]

MEMORY_LATENCY = 600
_INSTRUCTIONS_A_CYCLE = 4
# One unit hands out the programs of a launch to all the processors.
_PROGRAMS_STARTED_A_CYCLE = 1
# One for each slice of the L2 cache.
_ATOMICS_A_CYCLE = 80
# What one processor holds at once. The registers are those of one lane of all its warps.
_RESIDENT_PROGRAMS, _RESIDENT_WARPS, _LANE_REGISTERS = 32, 64, 2048


@dataclass(frozen=True)
class Chip:
    processors: int
    cycles_a_second: float
    # That of a large copy, which is about 90% of the peak.
    bytes_a_second: float

    def memory_cycles(self, bytes_moved: int) -> float:
        return bytes_moved / self.bytes_a_second * self.cycles_a_second


# The A100 and the H100, both SXM with 80 GB.
CHIPS = {"sm_80": Chip(108, 1.41e9, 1.8e12), "sm_90": Chip(132, 1.755e9, 3.0e12)}


def _cycles(work: Work, share: float, lenient: bool) -> dict[Limit, float]:
    """What each unit needs, if one processor does `share` of the launch."""
    return {
        "issue": share * work.instructions / _INSTRUCTIONS_A_CYCLE,
        "L1": share * ((work.line_cycles if lenient else work.lines) + work.wavefronts + work.shuffles),
        "atomics": (work.atomic_sectors if lenient else work.atomics) / _ATOMICS_A_CYCLE,
    }


def least_cycles(launches: Sequence[Work], bytes_moved: int, chip: Chip, *, lenient: bool) -> dict[Limit, float]:
    """The cycles that each unit needs if all the work is spread evenly. No call can take less than the largest."""
    cycles: dict[Limit, float] = {"memory": chip.memory_cycles(bytes_moved)}
    for work in launches:
        for limit, needed in _cycles(work, 1 / chip.processors, lenient).items():
            cycles[limit] = cycles.get(limit, 0) + needed
    return cycles


def estimated_cycles(launches: Sequence[Work], bytes_moved: int, chip: Chip, *, lenient: bool) -> float:
    """For ranking configs. Unlike `least_cycles`, it charges for program starts, idle processors and low occupancy."""
    total = 0.0
    for work in launches:
        facts, assigned = work.facts, math.ceil(work.programs / chip.processors)
        resident = min(
            _RESIDENT_PROGRAMS,
            _RESIDENT_WARPS // facts.num_warps,
            _LANE_REGISTERS // (facts.num_warps * max(facts.registers, 1)),
            TARGETS[facts.target].shared_bytes // max(facts.shared_bytes, 1),
        )
        # Each wave of resident programs waits for memory at least once, and a warp issues one instruction a cycle.
        wave = MEMORY_LATENCY + work.instructions / (work.programs * facts.num_warps)
        waves = math.ceil(assigned / max(resident, 1))
        starting = work.programs / _PROGRAMS_STARTED_A_CYCLE
        total += max(starting, waves * wave, *_cycles(work, assigned / work.programs, lenient).values())
    return max(total, chip.memory_cycles(bytes_moved))
