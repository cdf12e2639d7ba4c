"""Tuning a call there and then, on its own arguments, inside the program that made it."""

import os
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tkernels.autotune import studying
from tkernels.autotune.measuring import trials
from tkernels.autotune.measuring.judges import Verdict
from tkernels.autotune.measuring.timing import FINALISTS
from tkernels.autotune.measuring.workers import Failure, one_line
from tkernels.autotune.storing.summary import StudySummary, TrialSummary
from tkernels.core import keys, lookup, tables, torch_internals, triton_internals
from tkernels.core.devices import Device
from tkernels.core.files import FileError
from tkernels.core.space import Config, listed_space
from tkernels.triton import voting
from tkernels.triton.calls import Call, pointers
from tkernels.triton.snapshot import Piece, Snapshot
from tkernels.triton.summary import Summary, TunedKey, warn

if TYPE_CHECKING:
    from tkernels.triton.serving import Settings

# The least time that a results file can hold.
_SHORTEST_US = 0.001
# One key at a time: the trials of two threads would be timed on top of each other.
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class _CannotTune(Exception):
    """No config is to blame."""


def tune(call: Call, device: Device | None, settings: "Settings", summary: Summary) -> list[Config]:
    """The configs that passed, best first, with the arguments as they were. If none did, a warning says why."""
    note = partial(warn, summary, call.kernel.name)
    # A mode, such as selective checkpointing's, would take the copies and comparisons for the program's own ops.
    with _lock, torch_internals.without_dispatch_modes():
        try:
            if device is None:
                raise _CannotTune("there is no GPU, and this is outside `execute()` and `simulate()`")
            trial = _Trials(call, device, note)
            with studying.open_storage(settings.storage) as storage:
                study = studying.run_study(
                    trial.task(), storage, budget=settings.budget, seed=settings.seed, deadline=settings.deadline
                )
        except studying.Fatal as error:
            raise RuntimeError(f"tuning {call}: {error}; run again, and tuning goes on without that config") from error
        except (_CannotTune, ImportError, OSError, ValueError, RuntimeError) as error:  # The rest are the storage's.
            note(f"not tuned, so Triton's own autotuner runs: {error}")
            return []
        summary.of(call.kernel.name).add(TunedKey(study, trial.timed, len(call.legal)))
        if study.best_config is None:
            note(f"not tuned, so Triton's own autotuner runs: {study.failure or 'time ran out'}")
            return []
        _store(call, study, note)
    passed = sorted((each for each in study.trials if each.cost is not None), key=lambda each: each.cost or 0.0)
    return [study.best_config, *(each.config for each in passed)]


def _store(call: Call, study: StudySummary, note: Callable[[str], None]) -> None:
    try:
        studying.store(call.kernel, study, was_pruned=lambda config: call.live(config) is None)
    except FileError as error:
        lookup.warn_once(tables.table_path(tables.user_folder(), study.device), f"{error}; nothing is stored in it")
    except OSError as error:
        note(f"tuned, but not stored: {error}")


class _Trials:
    """The launches of one call's configs. Each begins with the arguments as the program gave them."""

    def __init__(self, call: Call, device: Device, note: Callable[[str], None]) -> None:
        self._call, self._device, self._note = call, device, note
        self._do_bench = triton_internals.own_benchmarker(call.tuner)
        self._before, self._after = triton_internals.own_hooks(call.tuner)
        self._tensors = dict(each for name, value in call.arguments.items() for each in pointers(name, value))
        self.timed = 0
        for name, value in self._tensors.items():
            if not isinstance(value, torch.Tensor):
                raise _CannotTune(f"{name} is a {type(value).__name__}, which cannot be copied as a tensor can")
        if self._do_bench is None:
            try:
                self._timer = device.timer()
            except torch.OutOfMemoryError:
                raise _CannotTune("there is no memory for the timer to clear the GPU's cache with") from None
            except RuntimeError as error:
                raise _CannotTune(f"there is no GPU, and the kernel has no do_bench: {error}") from error
        self._space = call.kernel.space.restricted(listed_space(call.legal).__contains__)

    def task(self) -> studying.Task:
        """Not an attribute, since a reference cycle would keep the tensors and their copies alive after the call."""
        return studying.Task(
            kernel=self._call.kernel,
            key=self._call.key,
            device=self._device.model,
            space=self._space,
            default=self._call.legal[0],
            begin=self._copy_arguments,
            measure=self._measure,
            decide=self._decide,
        )

    def _wait(self) -> None:
        """For all streams, as another may still be writing beside an argument."""
        for device in {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)

    def _copy_arguments(self) -> None:
        self._wait()
        try:
            self._snapshot = Snapshot(self._tensors)
        except (RuntimeError, MemoryError) as error:
            raise _CannotTune(f"there is no memory for copies of its arguments ({one_line(error)})") from None

    def _launch(self, config: Config) -> Any:
        call, live = self._call, self._call.live(config)
        named = {**call.arguments, **live.all_kwargs()}
        self._before(named)
        try:
            launched = triton_internals.run_config(call.tuner, live, call.args, call.kwargs)
        except Exception as error:
            self._after(named, exception=error)
            raise
        self._after(named, exception=None)
        return launched

    @contextmanager
    def _undone(self, doing: str) -> Iterator[None]:
        """Put the arguments back after the block, whatever ends it."""
        try:
            yield
            last = self._call.tuner.best_config.all_kwargs()
            self._before({**self._call.arguments, **last}, reset_only=True)  # As Triton does before the real launch.
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise _CannotTune(f"there is no memory for {doing} ({one_line(error)})") from None
        except Exception as error:
            raise Failure(one_line(error)) from None
        finally:
            try:
                self._wait()
                self._snapshot.restore()
            except RuntimeError as error:  # After a device fault every call of CUDA fails.
                raise studying.Fatal(f"{doing} left the GPU unusable ({one_line(error)})") from error

    def _resetter(self, configs: Sequence[Config]) -> Callable[[], None]:
        """What puts back all that these configs write. A kernel that advances an index could not run twice without."""
        written: dict[Piece, None] = {}
        for config in configs:
            self._launch(config)
            written |= dict.fromkeys(self._snapshot.written())
            self._snapshot.restore()

        def reset() -> None:
            for piece in written:
                piece.restore()

        return reset

    def _measure(self, config: Config, best_us: float) -> float:
        self.timed += 1
        with self._undone(f"the trial of {keys.describe(config)}"):
            reset, launch = self._resetter([config]), partial(self._launch, config)
            if self._do_bench is None:
                return max(trials.median_us(partial(self._timer, reset=reset), launch, best_us), _SHORTEST_US)
            milliseconds = self._do_bench(lambda: (reset(), launch())[1], quantiles=(0.5, 0.2, 0.8))
            return max(1e3 * float(np.ravel(milliseconds)[0]), _SHORTEST_US)

    def _decide(self, ranked: Sequence[TrialSummary], default: Config) -> Verdict:
        if len(ranked) == 1:
            return studying.cheapest(ranked, default)
        with self._undone("comparing the configs"):
            rejected = self._outvoted([each.config for each in ranked])
            right = [each for each in ranked if all(each.config != wrong.config for wrong in rejected)]
            if self._do_bench is None and len(right) > 1:
                finalists = [each for at, each in enumerate(right) if at < FINALISTS or each.config == default]
                right = self._raced([each.config for each in finalists])
        return replace(studying.cheapest(right, default), rejected=rejected)

    def _raced(self, configs: Sequence[Config]) -> list[TrialSummary]:
        """Timed again in turns, since the trials lay seconds apart, and perhaps on several GPUs."""
        self._snapshot.restore()
        calls = {str(at): partial(self._launch, config) for at, config in enumerate(configs)}
        samples = self._timer(calls, trials.FINAL_ROUNDS, reset=self._resetter(configs))
        costs = [max(round(statistics.median(samples[name].device_us), 3), _SHORTEST_US) for name in calls]
        return [TrialSummary(config=configs[at], cost=costs[at]) for at in np.argsort(costs, kind="stable")]

    def _outvoted(self, passed: Sequence[Config]) -> list[TrialSummary]:
        voters = [config for config in self._call.legal if config in passed]
        launch = self._launch
        vote = voting.Vote(
            self._snapshot, lambda config: triton_internals.typed_ir(launch(config)), self._call.tuner.reset_to_zero
        )
        outcome = vote.hold(voters, voting.weights(voters, self._space))
        if outcome.unsteady:
            self._note(f"not compared, as one config gives differing results: {', '.join(sorted(outcome.unsteady))}")
        others = "most other configs"
        if not outcome.has_majority:
            kept = next(config for at, config in enumerate(voters) if at not in outcome.dissenters)
            others = keys.describe(kept)
            self._note(f"its configs give different results, and none has a majority; {others} is taken to be right")
        elif outcome.dissenters:
            wrong = "; ".join(keys.describe(voters[at]) for at in outcome.dissenters)
            self._note(f"results differ from most other configs', so these never win: {wrong}")
        return [
            TrialSummary(config=voters[at], failure=f"a wrong result: {name} differs from that of {others}")
            for at, name in outcome.dissenters.items()
        ]
