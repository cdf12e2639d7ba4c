"""Ranking configs with no GPU: all cores compile, and one worker, which holds the inputs, counts each config's work."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tkernels.autotune.estimating.counting import work_of
from tkernels.autotune.estimating.on_paper import CHIPS, estimated_cycles
from tkernels.autotune.measuring import compilers, trials
from tkernels.autotune.measuring.bucket_ends import BucketEnds, Sizes
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.portable import OpSource, outline
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Failure, Worker
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import Config, Space
from tkernels.core.tables.table_files import Facts
from tkernels.testing import execute
from tkernels.testing.check.running import executed_target

# Part of an estimated study's name. Raise it when costs stop being comparable with those already stored.
ESTIMATE_VERSION = 3
# The estimate is coarse, so the default stays unless another config is cheaper by this share in both models.
MARGIN = 0.1
# What every config costs where the default's work cannot be counted.
UNKNOWN_COST = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Estimate:
    """Cycles on paper, in the two models of `on_paper`."""

    strict: float
    lenient: float

    def beats(self, other: "Estimate") -> bool:
        return self.strict <= other.strict * (1 - MARGIN) and self.lenient <= other.lenient * (1 - MARGIN)


# In the counting worker: the op and key in hand, and their inputs.
_prepared: list[tuple[Op, Key, Sequence[Any]]] = []


def _prepare(source: OpSource, key: Key, seed: int) -> tuple[Any, ...]:
    source.load()
    if not _prepared or _prepared[0][:2] != (source.op, key):
        _prepared.clear()
        _prepared.append((source.op, key, source.op.inputs(key, torch.device("cpu"), seed)))
    return outline(_prepared[0][2])


def _estimate(target: str, config: Config) -> Estimate:
    op, _, args = _prepared[0]
    call = work_of(op, args, config, target), op.bytes_moved(*args), CHIPS[target]
    return Estimate(estimated_cycles(*call, lenient=False), estimated_cycles(*call, lenient=True))


def _compare(target: str, seed: int, config: Config, sizes: Sizes) -> Facts:
    op, key, _ = _prepared[0]
    with execute(executed_target(target), races=False) as execution:
        try:
            return trials.compare_at(op, key, config, sizes, execution, torch.device("cpu"), seed)
        finally:
            execution.launches.clear()  # The op's cache of plans keeps the execution alive, and with it their tensors.


def _compile(source: OpSource, outlined: Sequence[Any], target: str, config: Config) -> str | None:
    """What spills, if anything does."""
    launches = compilers.launches_of(source, outlined, target, config)
    if not launches:
        raise Failure("no kernel was launched")
    spilling = (launch for launch in launches if launch.facts.spilled_bytes)
    return next((f"{each.name} spills {each.facts.spilled_bytes} bytes of registers" for each in spilling), None)


class Estimator:
    kind: Literal["measured", "estimated"] = "estimated"

    def __init__(self, target: str, seed: int, timeout: float) -> None:
        self.device, self._seed, self._timeout = target, seed, timeout
        self._compilers = compilers.Compilers(compilers.usable_cores(), target, _compile, timeout)
        self._worker = Worker(compilers.CPU_ONLY)
        self.guesses = self._compilers.guesses

    def space_for(self, op: Op, key: Key) -> Space:
        return op.space_for(key)

    def begin(self, source: OpSource, key: Key) -> None:
        self._source, self._key, self._default = source, key, source.op.default_for(key)
        self._estimates: dict[str, Estimate] = {}
        self._can_count: bool | None = None
        self._compilers.start()
        self._compilers.begin(source, self._prepare())

    def _prepare(self) -> tuple[Any, ...]:
        return self._worker.call(SETUP_SECONDS, _prepare, self._source, self._key, self._seed)

    def expect(self, configs: Sequence[Config]) -> None:
        self._compilers.expect(configs)

    def _estimate(self, config: Config) -> Estimate:
        name = keys.describe(config)
        if name not in self._estimates:
            self._prepare()  # The worker may be new, and its start is not the config's fault.
            self._estimates[name] = self._worker.call(self._timeout, _estimate, self.device, config)
        return self._estimates[name]

    def cost(self, config: Config, best: float) -> float:
        spill = self._compilers.future(config).result()
        if self._can_count is None:
            self._can_count = self._counts_default()
        if spill is not None and (self._can_count or config != self._default):
            raise Failure(spill)
        return self._estimate(config).strict if self._can_count else UNKNOWN_COST

    def _counts_default(self) -> bool:
        """Whether the default's work can be counted. If not, no config can be shown to be better."""
        try:
            self._compilers.future(self._default).result()
        except Failure:
            return self.device in CHIPS  # Any config that compiles is better.
        try:
            self._estimate(self._default)
        except Failure as failure:
            cause = str(failure).removeprefix("NotImplementedError: ")
            _log.warning("%s keeps its default config, as its work cannot be counted: %s", self._source.name, cause)
            return False
        return True

    def _preferred(self, ranked: Sequence[TrialSummary], default: Config) -> Iterator[TrialSummary]:
        """The configs that are clearly cheaper than the default, and then the default."""
        usual = next((trial for trial in ranked if trial.config == default), None)
        if usual is None:
            yield from ranked
            return
        cheaper = (trial for trial in ranked if (trial.cost or 0.0) <= (usual.cost or 0.0) * (1 - MARGIN))
        yield from (each for each in cheaper if self._estimate(each.config).beats(self._estimate(default)))
        yield usual

    def _compare(self, config: Config, sizes: Sizes) -> Facts:
        self._prepare()
        return self._worker.call(self._timeout, _compare, self.device, self._seed, config, sizes)

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        ends = BucketEnds(self._key, default, self._compare)
        rejected = []
        for trial in self._preferred(ranked, default):
            try:
                trusted = [] if self._source.op.is_built_in else ends.trusted_facts(trial.config)
            except Failure as error:
                rejected.append(TrialSummary(config=trial.config, failure=str(error)))
                continue
            return Verdict(
                best_config=trial.config,
                best_cost=trial.cost or 0.0,
                default_cost=next((each.cost for each in ranked if each.config == default), None),
                rejected=rejected,
                trusted=trusted,
            )
        raise Failure(f"no config gave the reference's result: {rejected[-1].failure}")

    def close(self) -> None:
        self._worker.close()
        self._compilers.close()
