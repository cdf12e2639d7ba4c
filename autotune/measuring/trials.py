"""The measuring worker's side: check a config on scratch inputs, and only then time it."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tkernels.autotune.measuring.bucket_ends import Sizes
from tkernels.autotune.measuring.portable import OpSource, outline
from tkernels.autotune.measuring.workers import Failure
from tkernels.bridge.op import Op
from tkernels.core.context import context_with
from tkernels.core.devices import Device, device_of
from tkernels.core.keys import Key
from tkernels.core.measuring.timers import Samples, Timer
from tkernels.core.space import Config
from tkernels.core.tables.call_facts import facts_of
from tkernels.core.tables.table_files import Facts
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.running import run_poisoned
from tkernels.testing.comparing import copy_of

TORCH = "torch"
FIRST_ROUNDS, FURTHER_ROUNDS, FINAL_ROUNDS = 3, 12, 40
# A config is cut after its first rounds if even the quickest of them took this many times the best config's time.
PLAINLY_SLOW = 1.3


@dataclass
class _Subject:
    """One key's inputs, which no kernel is ever given, and their right answer."""

    op: Op
    key: Key
    device: Device
    args: Sequence[Any]
    oracle: Oracle


_prepared: list[_Subject] = []


def prepare(source: OpSource, key: Key, where: torch.device, seed: int) -> tuple[Any, ...]:
    """Make the inputs and the reference for `key` unless they are there, and return the inputs' outline."""
    source.load()
    if not _prepared or (_prepared[0].op, _prepared[0].key) != (source.op, key):
        _prepared.clear()
        if where.type == "cuda":
            torch.cuda.set_device(where)
            torch.cuda.empty_cache()
        device = device_of(torch.empty(0, device=where))
        if device is None:
            raise Failure("the measuring process finds no GPU that Triton can use")
        args = source.op.inputs(key, where, seed)
        source.op.meta(*args)
        _prepared.append(_Subject(source.op, key, device, args, Oracle(source.op, args)))
    return outline(_prepared[0].args)


def _run_checked(op: Op, config: Config, scratch: Sequence[Any], oracle: Oracle, device: Device) -> None:
    try:
        oracle.assert_right(run_poisoned(op, config, scratch, device), scratch)
    except AssertionError as error:
        _prepared.clear()  # A wrong kernel may have written anywhere.
        raise Failure(f"a wrong result: {error}") from None


def _check(config: Config, scratch: Sequence[Any]) -> None:
    subject = _prepared[0]
    _run_checked(subject.op, config, scratch, subject.oracle, subject.device)


def measure(config: Config, best_us: float) -> float:
    subject = _prepared[0]
    scratch = copy_of(subject.args)
    _check(config, scratch)
    return median_us(subject.device.timer(), partial(subject.op.kernels.bind_config(config), scratch), best_us)


def median_us(timer: Timer, call: Callable[[], object], best_us: float) -> float:
    times = timer({"config": call}, FIRST_ROUNDS)["config"].device_us
    if min(times) <= PLAINLY_SLOW * best_us:
        times += timer({"config": call}, FURTHER_ROUNDS)["config"].device_us
    return statistics.median(times)


def check(config: Config) -> None:
    _check(config, copy_of(_prepared[0].args))


def compare_at(op: Op, key: Key, config: Config, sizes: Sizes, device: Device, where: torch.device, seed: int) -> Facts:
    """A `bucket_ends.Compare`."""
    args = op.inputs(key, where, seed, sizes)
    op.meta(*args)
    if sizes and op.key(*args) != key:
        raise Failure("its inputs have another key")
    _run_checked(op, config, copy_of(args), Oracle(op, args), device)
    return facts_of(op.parameters, args)


def compare_on_gpu(config: Config, sizes: Sizes, where: torch.device, seed: int) -> Facts:
    subject = _prepared[0]
    return compare_at(subject.op, subject.key, config, sizes, subject.device, where, seed)


def _as_a_caller_would(op: Op, config: Config, args: Sequence[Any]) -> Callable[[], object]:
    """A call through the op's wrapper that no replay serves, as when each batch has a length of its own."""
    with context_with(backend="triton", choose_config=lambda op, key: config):
        context = copy_context()  # Made once, so that entering it is not timed.

    def call() -> object:
        op.kernels.forget_plans()
        return context.run(op.apply, *args)

    return call


def race(configs: Mapping[str, Config]) -> dict[str, Samples]:
    """Time the configs and torch in turns. One verdict serves every length in a key, so it is for the dearer call."""
    subject = _prepared[0]
    scratch = copy_of(subject.args)
    calls: dict[str, Callable[[], object]] = {TORCH: partial(subject.op.rival, *scratch)}
    calls |= {name: _as_a_caller_would(subject.op, config, scratch) for name, config in configs.items()}
    return subject.device.timer()(calls, FINAL_ROUNDS)
