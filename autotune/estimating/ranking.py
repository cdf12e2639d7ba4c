"""The judge for a machine with no GPU. It ranks an op's configs by an estimate, and times nothing.

1. A pool of workers compiles the configs. A config that spills registers fails.
2. One worker, which holds the inputs, counts each config's work (`counting.py`), and turns it into cycles
   (`on_paper.py`). That is the config's cost.
3. The cheapest config wins only if it is clearly cheaper than the default.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from tkernels.autotune.estimating import worker_side
from tkernels.autotune.estimating.on_paper import CHIPS, Estimate, is_clearly_less
from tkernels.autotune.measuring import compilers
from tkernels.autotune.measuring.bucket_ends import BucketEnds, Sizes
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.op_source import OpSource
from tkernels.autotune.measuring.workers import SETUP_SECONDS, Failure, Unfit, Worker
from tkernels.autotune.storing.summary import TrialSummary
from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import Config, Space
from tkernels.core.tables.table_files import Facts

T = TypeVar("T")

# Part of an estimated study's name. Raise it when new costs can no longer be compared with those already stored.
ESTIMATE_VERSION = 3
# The cost of every config, where the default's work cannot be counted.
UNKNOWN_COST = 1.0

_log = logging.getLogger(__name__)


class Estimator:
    """A `Judge` for an architecture, such as sm_90. `Judge` describes the methods."""

    kind: Literal["measured", "estimated"] = "estimated"

    def __init__(self, target: str, seed: int, timeout: float) -> None:
        self.device = target
        self._seed = seed
        self._timeout = timeout
        self._compilers = compilers.Compilers(compilers.usable_cores(), target, worker_side.find_spill, timeout)
        self._worker = Worker(compilers.CPU_ONLY)
        self.guesses = self._compilers.guesses

    def space_for(self, op: Op, key: Key) -> Space:
        return op.space_for(key)

    def begin(self, source: OpSource, key: Key) -> None:
        self._source = source
        self._key = key
        self._default = source.op.default_for(key)
        self._estimates: dict[str, Estimate] = {}
        self._can_count: bool | None = None  # The first call of `cost` finds this out.
        self._compilers.start()
        self._compilers.begin(source, self._prepare())

    def expect(self, configs: Sequence[Config]) -> None:
        self._compilers.expect(configs)

    def cost(self, config: Config, best: float) -> float:
        spill = self._compilers.future(config).result()
        if self._can_count is None:
            self._can_count = self._is_countable()

        # Where nothing can be counted the default must stay, so it passes even if it spills.
        is_excused = not self._can_count and config == self._default
        if spill is not None and not is_excused:
            raise Unfit(spill)
        return self._estimate(config).strict if self._can_count else UNKNOWN_COST

    def decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        default_trial = next((trial for trial in ranked if trial.config == default), None)
        ends = BucketEnds(self._key, default, self._compare)
        rejected = []
        for trial in self._contenders(ranked, default_trial):
            try:
                # A built-in op is right in every config.
                trusted = [] if self._source.op.is_built_in else ends.trusted_facts(trial.config)
            except Failure as error:
                rejected.append(TrialSummary(config=trial.config, failure=str(error)))
                continue
            return Verdict(
                best_config=trial.config,
                best_cost=trial.cost or 0.0,
                default_cost=None if default_trial is None else default_trial.cost,
                rejected=rejected,
                trusted=trusted,
            )
        raise Failure(f"no config gave the reference's result: {rejected[-1].failure}")

    def close(self) -> None:
        self._worker.close()
        self._compilers.close()

    def _is_countable(self) -> bool:
        """Whether this key's work can be counted, going by the default. If not, no config can be shown to be better."""
        try:
            self._compilers.future(self._default).result()
        except Failure:  # The default does not compile, so any config that does is better.
            return self.device in CHIPS

        try:
            self._estimate(self._default)
        except Failure as failure:
            cause = str(failure).removeprefix("NotImplementedError: ")
            _log.warning("%s keeps its default config, as its work cannot be counted: %s", self._source.name, cause)
            return False
        return True

    def _contenders(self, ranked: Sequence[TrialSummary], default: TrialSummary | None) -> Iterator[TrialSummary]:
        """Yield the trials that clearly beat the default, and then the default. If that failed, yield them all."""
        if default is None:
            yield from ranked
            return

        for trial in ranked:
            # The stored cost is the strict estimate. Testing it first spares counting the work of most configs again.
            if not is_clearly_less(trial.cost or 0.0, default.cost or 0.0):
                continue
            if self._estimate(trial.config).beats(self._estimate(default.config)):
                yield trial
        yield default

    # Calls of the counting worker

    def _prepare(self) -> tuple[Any, ...]:
        return self._worker.call(SETUP_SECONDS, worker_side.prepare, self._source, self._key, self._seed)

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        self._prepare()  # The worker may be new, and its start must not count against the config's timeout.
        return self._worker.call(self._timeout, function, *args)

    def _estimate(self, config: Config) -> Estimate:
        name = keys.describe(config)
        if name not in self._estimates:
            self._estimates[name] = self._call(worker_side.estimate, self.device, config)
        return self._estimates[name]

    def _compare(self, config: Config, sizes: Sizes) -> Facts:
        return self._call(worker_side.compare, self.device, self._seed, config, sizes)
