"""The functions that run inside the measuring worker, which `timing.Measurer` calls.

`prepare` comes first, and sets up the key that the others work on. A config always runs on a copy of the inputs. It is
compared with the reference, by the `Oracle`, before it is timed.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tkernels.autotune.measuring.bucket_ends import Sizes
from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.measuring.workers import Failure
from tkernels.autotune.storing.summary import WRONG_RESULT
from tkernels.bridge.op import Op
from tkernels.core.context import context_with
from tkernels.core.devices import Device, device_of
from tkernels.core.keys import Key
from tkernels.core.measuring.timers import Samples, Timer
from tkernels.core.space import Config
from tkernels.core.tables.call_facts import facts_of
from tkernels.core.tables.table_files import Facts
from tkernels.testing.blanks import outline
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.running import run_poisoned
from tkernels.testing.comparing import copy_of

# The name of torch's samples in the result of a race.
TORCH = "torch"

# Every config gets the first rounds, one that is not plainly slow gets the further ones, and a race has the final ones.
FIRST_ROUNDS = 3
FURTHER_ROUNDS = 12
FINAL_ROUNDS = 40
# A config is plainly slow if even the quickest of its first rounds took more than this many times the best time.
PLAINLY_SLOW = 1.3


@dataclass
class _PreparedKey:
    op: Op
    key: Key
    device: Device
    # The oracle holds the key's inputs. No kernel is ever given those, only copies of them.
    oracle: Oracle


_prepared: _PreparedKey | None = None


def prepare(source: OpSource, key: Key, where: torch.device, seed: int) -> tuple[Any, ...]:
    """Make the inputs and the reference's result for `key`, if they are missing. Return the inputs' outline."""
    global _prepared
    source.load()
    op = source.op
    if _prepared is None or _prepared.op != op or _prepared.key != key:
        _prepared = None  # Free the last key's tensors first.
        if where.type == "cuda":
            torch.cuda.set_device(where)
            torch.cuda.empty_cache()
        device = device_of(torch.empty(0, device=where))
        if device is None:
            raise Failure("the measuring process finds no GPU that Triton can use")

        args = op.inputs(key, where, seed)
        op.meta(*args)  # This raises if the op refuses its own inputs.
        _prepared = _PreparedKey(op, key, device, Oracle(op, args))
    return outline(_prepared.oracle.args)


def _current() -> _PreparedKey:
    assert _prepared is not None
    return _prepared


# Checking


def check(config: Config) -> None:
    """Raise `Failure` unless the config gives the reference's result."""
    prepared = _current()
    _run_checked(prepared.oracle, config, prepared.device)


def compare_on_gpu(config: Config, sizes: Sizes, where: torch.device, seed: int) -> Facts:
    """`compare_at` for the prepared key."""
    prepared = _current()
    return compare_at(prepared.op, prepared.key, config, sizes, device=prepared.device, where=where, seed=seed)


def compare_at(
    op: Op, key: Key, config: Config, sizes: Sizes, *, device: Device, where: torch.device, seed: int
) -> Facts:
    """Check a config on new inputs that have other sizes in the same key, and return the facts of that call."""
    args = op.inputs(key, where, seed, sizes)
    op.meta(*args)  # This raises if the op refuses these sizes.
    if sizes and op.key(*args) != key:
        raise Failure("its inputs have another key")
    _run_checked(Oracle(op, args), config, device)
    return facts_of(op.parameters, args)


def _run_checked(oracle: Oracle, config: Config, device: Device) -> Sequence[Any]:
    """Run a config on a copy of the oracle's arguments, and return that copy. Raise `Failure` if it is wrong."""
    global _prepared
    scratch = copy_of(oracle.args)
    try:
        result = run_poisoned(oracle.op, config, scratch, device)
        oracle.assert_right(result, scratch)
    except AssertionError as error:
        _prepared = None  # A wrong kernel may have written anywhere, so the inputs must be made again.
        raise Failure(f"{WRONG_RESULT}: {error}") from None
    return scratch


# Timing


def measure(config: Config, best_us: float) -> float:
    """Check a config, and then return its time on the device in microseconds."""
    prepared = _current()
    scratch = _run_checked(prepared.oracle, config, prepared.device)
    call = partial(prepared.op.kernels.bind_config(config), scratch)
    return median_us(prepared.device.timer(), call, best_us)


def median_us(timer: Timer, call: Callable[[], object], best_us: float) -> float:
    """Time a call, and stop after the first rounds if it is plainly slower than `best_us`."""
    calls = {"config": call}
    times = timer(calls, FIRST_ROUNDS)["config"].device_us
    if min(times) <= PLAINLY_SLOW * best_us:
        times += timer(calls, FURTHER_ROUNDS)["config"].device_us
    return statistics.median(times)


def race(configs: Mapping[str, Config]) -> dict[str, Samples]:
    """Time the configs and torch in turns, and return the samples of each by name."""
    prepared = _current()
    scratch = copy_of(prepared.oracle.args)
    calls: dict[str, Callable[[], object]] = {TORCH: partial(prepared.op.rival, *scratch)}
    for name, config in configs.items():
        calls[name] = _call_without_replay(prepared.op, config, scratch)
    return prepared.device.timer()(calls, FINAL_ROUNDS)


def _call_without_replay(op: Op, config: Config, args: Sequence[Any]) -> Callable[[], object]:
    """A user's call of the op. It has no launch replay, because the verdict also applies to lengths not seen yet."""
    with context_with(backend="triton", choose_config=lambda op, key: config):
        context = copy_context()  # It is made once, so that making it is not timed.

    def call() -> object:
        op.kernels.forget_plans()
        return context.run(op.apply, *args)

    return call
