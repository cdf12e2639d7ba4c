"""The comparisons that a check makes on one set of arguments, and how each is entered in its outcome.

Each part of a check passes, fails, or cannot be made here. The last is noted, and counts as neither of the others.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.context import backend
from tkernels.core.space import Config
from tkernels.testing.check import blame, running
from tkernels.testing.check.blame import WrongError, as_failure, one_line
from tkernels.testing.check.config_coverage import Candidate, Coverage, autotuners_steered, candidate_of
from tkernels.testing.check.function_check import ways_to_call
from tkernels.testing.check.gradient_check import GradientCheck
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.outcome import Outcome
from tkernels.testing.comparing import copy_of

# With `replay=True` the first call of a signature launches, the second is recorded, and the third is replayed.
CALLS = 3

# From a seed to the arguments of a call.
Draw = Callable[[int], Sequence[Any]]


def _shapes(args: Sequence[Any]) -> str:
    def shape(tensor: torch.Tensor) -> str:
        return str(list(tensor.shape)) + ("" if tensor.is_contiguous() else f" of strides {list(tensor.stride())}")

    return ", ".join(map(shape, tensors_in(args)[:4]))


@dataclass
class Examiner:
    """A fault raises `WrongError`. The main arguments are the example's own; any others were derived from it."""

    op: Op
    outcome: Outcome
    target: str | None
    seed: int
    # The seed of the latest run's schedule.
    schedule: int
    seeks_races: bool = True
    on_gpu: bool = field(default_factory=lambda: torch.cuda.is_available())
    # What the `triton.autotune` kernels of the latest run were offered, and took.
    _tuned: Coverage = field(default_factory=Coverage)

    @contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.outcome.failure = one_line(error)

    @contextmanager
    def part(self, name: str, is_verdict: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
        """An error that is no verdict on the op leaves the part unchecked."""
        try:
            yield
        except Exception as error:
            if isinstance(error, WrongError) or (is_verdict(error) and not blame.is_beyond_this_machine(error)):
                raise
            self.outcome.unchecked.setdefault(name, one_line(error))

    @contextmanager
    def refusable(self, name: str) -> Iterator[None]:
        """A part whose arguments or config the op, or its reference, is free to refuse with an error."""
        try:
            yield
        except WrongError:
            raise
        except Exception as error:
            notes = self.outcome.unchecked if blame.is_beyond_this_machine(error) else self.outcome.refused
            notes.setdefault(name, one_line(error))

    @contextmanager
    def judging(self, context: str) -> Iterator[None]:
        """What the tools find in the block is a fault of the op."""
        self._tuned = Coverage()
        try:
            yield
        except Exception as error:
            if not blame.is_finding(error):
                raise
            raise WrongError(f"{' and '.join([context, *map(str, sorted(self._tuned.ran))])}: {error}") from error

    def default_config(self, draws: Sequence[Draw], *, is_main: bool) -> int:
        """Check the first arguments that the op accepts, and return their place."""
        refusal: Exception = NotImplementedError("it is too large for a CPU")
        for at, draw in enumerate(draws):
            try:
                self._at_size(draw, is_main)
                return at
            except Exception as error:
                if isinstance(error, WrongError) or blame.is_beyond_this_machine(error):
                    raise
                refusal = error
        raise refusal

    def other_config(self, draw: Draw, config: Config | None, tuned: Collection[Candidate], *, is_main: bool) -> None:
        """A config of the op's space, or else those in `tuned`, whose kernels may be the backward's."""
        oracle = Oracle(self.op, draw(self.seed))
        self._results(config or self.op.default_for(self.op.key(*oracle.args)), [oracle], tuned, must_run=is_main)
        if config is None and self.op.is_differentiable:
            self._gradient(oracle.args, tuned, must_run=is_main)

    def _at_size(self, draw: Draw, is_main: bool) -> None:
        op, outcome = self.op, self.outcome
        oracle = Oracle(op, draw(self.seed))
        key, shapes = op.key(*oracle.args), _shapes(oracle.args)
        outcome.key = outcome.key or key
        later = [self._alike(oracle, draw(self.seed + at)) for at in range(1, CALLS if is_main else 1)]
        if is_main and op.replay:  # First, since a stale replay would show only as a wrong result.
            self._replay_promise(op.default_for(key), oracle.args)
        self._results(op.default_for(key), [oracle, *later], must_launch=is_main)
        outcome.coverage.legal.update(map(candidate_of, op.space_for(key)))
        for name in oracle.lenient_towards():
            outcome.unchecked.setdefault(
                name, f"zeros would pass with atol={op.atol}; declare rtol= and a smaller atol="
            )
        if op.is_differentiable:
            with self.part("the gradient") if is_main else self.refusable(f"the gradient at {shapes}"):
                self._gradient(oracle.args, must_run=is_main)
        if op.cpu is not None:
            self._on_cpu(Oracle(op, map_tensors(torch.Tensor.cpu, oracle.args)) if self.on_gpu else oracle, is_main)
        if is_main:
            self._public_functions(oracle)

    def _alike(self, first: Oracle, args: Sequence[Any]) -> Oracle:
        """Only a call with the first one's shapes is replayed."""
        is_alike = [each.shape for each in tensors_in(args)] == [each.shape for each in tensors_in(first.args)]
        return Oracle(self.op, args) if is_alike else first

    def _results(
        self,
        config: Config,
        oracles: Sequence[Oracle],
        tuned: Collection[Candidate] = (),
        *,
        must_run: bool = False,
        must_launch: bool = False,
    ) -> None:
        def compare() -> None:
            call = self.op.kernels.bind_config(config)
            for at, oracle in enumerate(oracles):
                scratch = copy_of(oracle.args)
                result = call(scratch)
                try:
                    oracle.assert_right(result, scratch)
                except AssertionError as error:
                    raise AssertionError(f"in call {at + 1}, {error}" if at else error) from error

        context = f"at {_shapes(oracles[0].args)}, with {keys.describe(config)}"
        with self.judging(context), as_failure() if must_run else nullcontext():
            self._on_kernels(compare, tuned, must_launch)
        self.outcome.calls += len(oracles)
        self.outcome.coverage.ran.add(candidate_of(config))

    def _replay_promise(self, config: Config, args: Sequence[Any]) -> None:
        """A launcher that depends on its arguments alone does the same each time that it is given them."""

        def compare() -> None:
            first = self.op.kernels.record_config(config, copy_of(args))
            if first is None:  # It runs on every call all the same.
                return
            for _ in range(1, CALLS):
                again = self.op.kernels.record_config(config, copy_of(args))
                if again is None or not again.does_the_same_as(first):
                    raise AssertionError(
                        "it declares replay=True, but its launches differ between calls with the same arguments; "
                        "pass what changes as an argument, or remove replay=True"
                    )

        with self.judging(f"at {_shapes(args)}, with {keys.describe(config)}"):
            self._on_kernels(compare, must_launch=False)

    def _public_functions(self, oracle: Oracle) -> None:
        """Each on `auto` and on the kernels, with its gradient. The op itself has just run on the kernels."""
        gradient = GradientCheck(self.op, oracle.args, self.seed)
        is_compared = self.op.is_built_in or (
            self.op.is_differentiable and "the gradient" not in self.outcome.unchecked
        )
        has_gradient = is_compared and gradient.names and any(each is not None for each in gradient.expected)
        for way in ways_to_call(self.op):
            compare = partial(way.compare, oracle, gradient if has_gradient else None)
            if not way.is_override:
                with self.judging(f"at {_shapes(oracle.args)}, {way} on auto"), as_failure(), backend("auto"):
                    self._unless_backward_needs_triton(compare)
            if way.callee is not self.op:
                with self.judging(f"at {_shapes(oracle.args)}, {way} on the kernels"), as_failure():
                    self._on_kernels(compare)

    def _unless_backward_needs_triton(self, compare: Callable[[], None]) -> None:
        """A backward that launches its kernels itself is right on a GPU, and cannot run on a CPU."""
        try:
            compare()
        except RuntimeError as error:
            if self.op.is_built_in or not blame.passed_through(error, "/triton/runtime/driver.py"):
                raise
            self.outcome.refused["training on a CPU"] = "its backward launches a kernel; make that an op too"

    def _on_cpu(self, oracle: Oracle, is_main: bool) -> None:
        """At every size, since `cpu=` may take only the large ones."""
        way = next(ways_to_call(self.op))
        with (
            self.judging(f"at {_shapes(oracle.args)}, with cpu="),
            as_failure() if is_main else nullcontext(),
            backend("auto"),
        ):
            if way.route(oracle.args) == "cpu":
                way.compare(oracle, None)
                self.outcome.ran_cpu = True

    def _gradient(self, args: Sequence[Any], tuned: Collection[Candidate] = (), *, must_run: bool) -> None:
        gradient, unchecked = GradientCheck(self.op, args, self.seed), self.outcome.unchecked

        def compare() -> None:
            for name in gradient.run():
                unchecked.setdefault(f"the gradient of {name}", "the backward gives none")

        if self.op.verify is not None:
            unchecked["the gradient"] = "an op with verify= has no reference to equal"
        elif not gradient.names and self.op.mutated:
            unchecked["the gradient"] = "no argument of the example requires one"
        elif gradient.names and gradient.expected:
            with self.judging(f"at {_shapes(args)}, in training"), as_failure() if must_run else nullcontext():
                self._on_kernels(compare, tuned, must_run)

    def _on_kernels(
        self, work: Callable[[], None], tuned: Collection[Candidate] = (), must_launch: bool = True
    ) -> None:
        def steered() -> None:
            self._tuned = Coverage()
            with autotuners_steered(tuned, self._tuned):
                work()

        outcome = self.outcome
        self.schedule += 1
        if self.on_gpu:
            running.on_gpu(steered)
        else:
            grids, lack = running.on_cpu(steered, self.target, self.schedule, self.seeks_races)
            if must_launch and not grids:
                raise AssertionError("no kernel was launched")
            if lack is not None:
                outcome.unchecked.setdefault("the compiled code", lack)
            outcome.most_programs = max([outcome.most_programs, *map(math.prod, grids)])
        outcome.coverage.add(self._tuned)
