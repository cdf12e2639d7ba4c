"""Counting the work of a call of any size, by running a bounded part of its compiled code on the CPU."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core.space import Config
from tkernels.testing import KernelFacts, execute
from tkernels.testing.executor.device import ExecutedLaunch, Programs

# A call's sample has at most this many programs of each launch, and fewer if they would issue more instructions.
_SAMPLED_PROGRAMS = 128
_SAMPLED_INSTRUCTIONS = 1_000_000
# A call that cannot be sampled is shrunk until it moves no more than this.
MOST_BYTES_RUN_WHOLE = 2**24
_SHORTEST_LONG_SIZE = 2**11


@dataclass(frozen=True, kw_only=True)
class Work:
    """One launch. The figures are those of the executor's `Counts`, scaled to all of its programs."""

    facts: KernelFacts
    programs: int
    instructions: float
    sectors: float
    lines: float
    line_cycles: float
    wavefronts: float
    shuffles: float
    barriers: float
    atomics: float
    atomic_sectors: float


def work_of(op: Op, args: Sequence[Any], config: Config, target: str) -> list[Work]:
    """The work of each launch of a call on CPU tensors. Raises `NotImplementedError` if that cannot be counted."""

    def run(args: Sequence[Any], programs: Programs) -> list[ExecutedLaunch]:
        with execute(target, races=False, programs=programs) as execution:
            op.kernels.run_config(config, args)
        # The op's cache of plans keeps the execution alive, and its launches would keep their tensors.
        launches, execution.launches = execution.launches, []
        return [launch for launch in launches if math.prod(launch.grid)]

    launches, scale = run(args, lambda launch: ()), 1.0
    if not launches:
        return []
    if any(re.search(r"\b(?:mma|wgmma|cp)\.(?:sync|mma_async|async)", each.compiled.asm["ptx"]) for each in launches):
        raise NotImplementedError("the counts say nothing of tensor cores, nor of what asynchronous copies overlap")
    if _are_independent(op, launches):
        one_of_each = sum(launch.counts.instructions for launch in run(args, _spread(1)))
        launches = run(args, _spread(min(max(_SAMPLED_INSTRUCTIONS // one_of_each, 1), _SAMPLED_PROGRAMS)))
    else:
        smaller = _shrunk(op, args)
        launches, scale = run(smaller, lambda launch: None), op.bytes_moved(*args) / op.bytes_moved(*smaller)
    return [_scaled(launch, scale) for launch in launches]


def _are_independent(op: Op, launches: Sequence[ExecutedLaunch]) -> bool:
    """Whether no launch reads what another wrote, which a sample would leave as garbage.

    A built-in op that launches one kernel many times gives each launch its own part of the output.
    """
    return len(launches) == 1 or (op.is_built_in and len({launch.name for launch in launches}) == 1)


def _spread(count: int) -> Programs:
    """One program from each of `count` equal parts of the grid. Even steps could fall in with a period of the work."""

    def programs(launch: Any) -> list[tuple[int, int, int]] | None:
        (across, down, _), total, draw = launch.grid, math.prod(launch.grid), random.Random(0)
        if total <= count:
            return None
        places = [draw.randrange(part * total // count, (part + 1) * total // count) for part in range(count)]
        return [(place % across, place // across % down, place // (across * down)) for place in places]

    return programs


def _shrunk(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """`args`, or if they are too large to run whole, random ones for a smaller key."""
    key = op.key(*args)
    while op.bytes_moved(*args) > MOST_BYTES_RUN_WHOLE:
        sizes = {name: size for name, size in key.items() if type(size) is int and size > 4}
        if not sizes:
            raise NotImplementedError(f"{op.name} has several launches, and its key has no size by which to shrink it")
        # The long sizes shrink together, which keeps their proportions. The short ones tend to shape the kernel.
        long = min(max(sizes.values()), _SHORTEST_LONG_SIZE)
        key = key | {name: size // 2 for name, size in sizes.items() if size >= long}
        args = op.inputs(key, torch.device("cpu"), 0)
    return args


def _scaled(launch: ExecutedLaunch, scale: float) -> Work:
    programs = math.prod(launch.grid) * scale
    counts = {name: count * programs / launch.programs_run for name, count in asdict(launch.counts).items()}
    return Work(facts=launch.facts, programs=math.ceil(programs), **counts)
