"""The functions that run inside worker processes, which `ranking.Estimator` calls.

`find_spill` runs in the pool of compilers. The others run in the one counting worker, where `prepare` comes first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tkernels.autotune.estimating.counting import work_of
from tkernels.autotune.estimating.on_paper import CHIPS, Estimate, estimated_cycles
from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.bucket_ends import Sizes
from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.measuring.workers import Failure
from tkernels.bridge.op import Op
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.tables.table_files import Facts
from tkernels.testing import execute
from tkernels.testing.blanks import outline
from tkernels.testing.check.running import executed_target


class _PreparedKey(NamedTuple):
    op: Op
    key: Key
    args: Sequence[Any]


_prepared: _PreparedKey | None = None


def find_spill(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> str | None:
    """Compile a config. If one of its kernels spills registers, return a message that says so."""
    launches = compilers.launches_of(source, outlined, target, config)
    if not launches:
        raise Failure("no kernel was launched")
    for launch in launches:
        if launch.facts.spilled_bytes:
            return f"{launch.name} spills {launch.facts.spilled_bytes} bytes of registers"
    return None


def prepare(source: OpSource, key: Key, seed: int) -> tuple[Any, ...]:
    """Make the inputs for `key`, unless they are there already, and return their outline."""
    global _prepared
    source.load()
    op = source.op
    if _prepared is None or _prepared.op != op or _prepared.key != key:
        _prepared = None  # Free the last key's tensors first.
        _prepared = _PreparedKey(op, key, op.inputs(key, torch.device("cpu"), seed))
    return outline(_prepared.args)


def estimate(target: str, config: Config) -> Estimate:
    """Count a config's work on the prepared inputs, and turn that into cycles."""
    assert _prepared is not None
    op, _, args = _prepared
    launches = work_of(op, args, config, target)
    bytes_moved = op.bytes_moved(*args)
    return Estimate(
        strict=estimated_cycles(launches, bytes_moved, CHIPS[target], lenient=False),
        lenient=estimated_cycles(launches, bytes_moved, CHIPS[target], lenient=True),
    )


def compare(target: str, seed: int, config: Config, sizes: Sizes) -> Facts:
    """`trials.compare_at` for the prepared key, with the executor in place of a GPU."""
    assert _prepared is not None
    op, key, _ = _prepared
    with execute(executed_target(target), races=False) as execution:
        try:
            return trials.compare_at(op, key, config, sizes, device=execution, where=torch.device("cpu"), seed=seed)
        finally:
            # The op's cache of plans keeps the execution alive, and its launches would keep their tensors.
            execution.launches.clear()
