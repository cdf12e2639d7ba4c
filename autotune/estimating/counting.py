"""Counts the work of a call of any size, by running a bounded part of its compiled code on the executor.

If the launches are independent, a sample of each one's programs runs. Otherwise a smaller call runs whole. Either way,
the counts are then scaled up to the real call.
"""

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
# Sizes from here up count as long, and are shrunk first.
_SHORTEST_LONG_SIZE = 2**11
_TENSOR_CORES_OR_ASYNC_COPIES = re.compile(r"\b(?:mma|wgmma|cp)\.(?:sync|mma_async|async)")


@dataclass(frozen=True, kw_only=True)
class Work:
    """The work of one launch. The figures are those of the executor's `Counts`, scaled to all of its programs."""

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
    """Count the work of each launch of a call on CPU tensors. Raise `NotImplementedError` if that cannot be done."""
    launches = _execute(op, args, config, target, programs=_no_programs)
    if not launches:
        return []
    if any(_TENSOR_CORES_OR_ASYNC_COPIES.search(launch.compiled.asm["ptx"]) for launch in launches):
        raise NotImplementedError("the counts say nothing of tensor cores, nor of what asynchronous copies overlap")

    if _are_independent(op, launches):
        # Run one program of each launch first, to see how many we can afford.
        probes = _execute(op, args, config, target, programs=_sample_of(1))
        affordable = _SAMPLED_INSTRUCTIONS // sum(launch.counts.instructions for launch in probes)
        sample_size = min(max(affordable, 1), _SAMPLED_PROGRAMS)
        launches = _execute(op, args, config, target, programs=_sample_of(sample_size))
        scale = 1.0
    else:
        smaller_args = _shrunk(op, args)
        launches = _execute(op, smaller_args, config, target, programs=_all_programs)
        scale = op.bytes_moved(*args) / op.bytes_moved(*smaller_args)
    return [_scaled(launch, scale) for launch in launches]


def _execute(op: Op, args: Sequence[Any], config: Config, target: str, *, programs: Programs) -> list[ExecutedLaunch]:
    """Run the chosen programs of each launch, and return the launches whose grid is not empty."""
    with execute(target, races=False, programs=programs) as execution:
        op.kernels.run_config(config, args)
    launches = execution.launches
    # The op's cache of plans keeps the execution alive, and its launches would keep their tensors.
    execution.launches = []
    return [launch for launch in launches if math.prod(launch.grid) > 0]


def _are_independent(op: Op, launches: Sequence[ExecutedLaunch]) -> bool:
    """Whether no launch reads what another wrote. After a sample of the writer, the reader would find garbage.

    A built-in op that launches one kernel many times gives each launch its own part of the output.
    """
    kernels = {launch.name for launch in launches}
    return len(launches) == 1 or (op.is_built_in and len(kernels) == 1)


def _no_programs(launch: object) -> list[tuple[int, int, int]]:
    """Only compile the launch."""
    return []


def _all_programs(launch: object) -> None:
    """The executor takes None to mean the whole grid."""


def _sample_of(count: int) -> Programs:
    """Pick one random program from each of `count` equal parts of the grid.

    Even steps could coincide with a period in the kernel's work, and so sample only one kind of program.
    """

    def programs(launch: Any) -> list[tuple[int, int, int]] | None:
        total = math.prod(launch.grid)
        if total <= count:
            return None  # Run the whole grid.

        size_x, size_y, _ = launch.grid
        generator = random.Random(0)
        sample = []
        for part in range(count):
            index = generator.randrange(part * total // count, (part + 1) * total // count)
            sample.append((index % size_x, index // size_x % size_y, index // (size_x * size_y)))
        return sample

    return programs


def _shrunk(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    """Return `args`, or if they are too large to run whole, random arguments for a smaller key."""
    key = op.key(*args)
    while op.bytes_moved(*args) > MOST_BYTES_RUN_WHOLE:
        sizes = {name: size for name, size in key.items() if type(size) is int and size > 4}
        if not sizes:
            raise NotImplementedError(f"{op.name} has several launches, and its key has no size by which to shrink it")

        # The long sizes shrink together, which keeps their proportions. The short ones tend to shape the kernel, so
        # they stay. If no size is long, the largest shrinks.
        threshold = min(max(sizes.values()), _SHORTEST_LONG_SIZE)
        key = key | {name: size // 2 for name, size in sizes.items() if size >= threshold}
        args = op.inputs(key, torch.device("cpu"), 0)
    return args


def _scaled(launch: ExecutedLaunch, scale: float) -> Work:
    """Scale the counts of the programs that ran to the whole grid of a call that is `scale` times as large."""
    programs = math.prod(launch.grid) * scale
    counts = {name: count * programs / launch.programs_run for name, count in asdict(launch.counts).items()}
    return Work(facts=launch.facts, programs=math.ceil(programs), **counts)
