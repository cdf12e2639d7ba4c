"""The comparisons that a check makes on one set of arguments, and how their results are entered in the outcome.

Each part of a check passes, fails, or cannot be made here. The last case is noted, and is neither a pass nor a failure.
The op must accept its *main* arguments, which are those of the example. It may refuse any that are derived from them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.arguments import Declined, map_tensors, tensors_in
from tkernels.core.context import backend
from tkernels.core.space import Config
from tkernels.testing.check import blame, running, variants
from tkernels.testing.check.blame import FaultError, WrongError, describe_for_report
from tkernels.testing.check.config_coverage import Candidate, Coverage, autotuners_steered, candidate_of
from tkernels.testing.check.function_check import WayToCall, compare_overloads, overridden_ops, ways_to_call
from tkernels.testing.check.gradient_check import GradientCheck
from tkernels.testing.check.oracle import Oracle
from tkernels.testing.check.outcome import ExampleOutcome
from tkernels.testing.check.redrawing import ArgumentMaker
from tkernels.testing.comparing import copy_of

# With `replay=True` the first call of a signature launches, the second is recorded, and the third is replayed.
CALLS = 3

_GRADIENT = "the gradient"


@dataclass
class Examiner:
    """Compares an op with its reference, and writes what it learns into `outcome`. A fault raises `WrongError`."""

    op: Op
    outcome: ExampleOutcome
    target: str | None
    seed: int
    # Seeds the order of programs on a CPU. Each run adds one to it.
    schedule_seed: int
    looks_for_races: bool = True
    on_gpu: bool = field(default_factory=lambda: torch.cuda.is_available())
    # Whether `triton.autotune` kernels get a trial launch before each launch.
    with_trials: bool = False
    # The configs that the `triton.autotune` kernels of the latest run offered and ran.
    _autotuned: Coverage = field(default_factory=Coverage)

    # What an error means in each part of a check

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """End the block at any error, and record that error as the outcome's failure."""
        try:
            yield
        except Exception as error:
            self.outcome.failure = describe_for_report(error)

    @contextmanager
    def optional_part(self, name: str, *, fails_on: type[Exception] | None = None) -> Iterator[None]:
        """A part that an error leaves unchecked.

        A `WrongError` still passes through. So does an error of the type `fails_on`, unless it is due to this machine.
        """
        try:
            yield
        except WrongError:
            raise
        except Exception as error:
            if fails_on is not None and isinstance(error, fails_on) and not blame.gives_no_verdict(error):
                raise
            self.outcome.unchecked.setdefault(name, describe_for_report(error))

    @contextmanager
    def refusable_part(self, name: str) -> Iterator[None]:
        """A part whose arguments or config the op, or its reference, is free to refuse with an error."""
        try:
            yield
        except WrongError:
            raise
        except variants.UnfitError as error:
            self.outcome.untried.setdefault(name, str(error))
        except Exception as error:
            notes = self.outcome.unchecked if blame.is_beyond_this_machine(error) else self.outcome.refused
            notes.setdefault(name, describe_for_report(error))

    @contextmanager
    def findings_fail(self, context: str, *, any_error: bool = False) -> Iterator[None]:
        """Raise `WrongError` if the test tools find a fault in the block. Its message begins with `context`.

        With `any_error`, an error from the op's own code counts as a fault too.
        """
        self._autotuned = Coverage()
        try:
            with blame.errors_are_findings() if any_error else nullcontext():
                yield
        except Exception as error:
            if not blame.is_finding(error):
                raise
            autotuned = [str(candidate) for candidate in sorted(self._autotuned.ran)]
            circumstances = " and ".join([context, *autotuned])
            raise WrongError(f"{circumstances}: {error}") from error

    # The checks that `checking.py` asks for

    def check_default_config(self, makers: Sequence[ArgumentMaker], *, is_main: bool, is_layout: bool = False) -> int:
        """Check the first arguments that the op accepts, and return the position of their maker.

        With `is_layout`, they differ from the main ones only in their strides. The backward may then not refuse them.
        """
        refusal: Exception = blame.CannotCheckError("it is too large for a CPU")  # That is why there may be no makers.
        for position, make_arguments in enumerate(makers):
            try:
                self._check_everything(make_arguments, is_main=is_main, is_layout=is_layout)
                return position
            except Exception as error:
                if isinstance(error, WrongError) or blame.is_beyond_this_machine(error):
                    raise
                refusal = error
        raise refusal

    def check_for_gross_errors(self, args: Sequence[Any], values: str) -> None:
        """Check the default config on values that the op's tolerances were not chosen for. `values` describes them."""
        op = self.op
        oracle = Oracle(op, args, is_derived=True, is_lenient=True)
        if not all(result.double().isfinite().all() for result in oracle.expected.values() if not result.is_complex()):
            return  # The values may be outside the function's domain.
        self._check_variation(oracle, values)

    def check_other_call(self, args: Sequence[Any], name: str, *, is_lenient: bool) -> None:
        """Check the default config, and the op's drop-ins, on a call that differs from the example in this way."""
        oracle = Oracle(self.op, args, is_derived=True, is_lenient=is_lenient)
        self._check_variation(oracle, name)
        for way in ways_to_call(self.op):
            if way.is_drop_in:
                gradient = self._gradient_for_public_functions(args, is_lenient=is_lenient)
                with self.findings_fail(f"on {name}, at {_shapes(args)}, {way} on the kernels"):
                    self._on_kernels(partial(way.compare, oracle, gradient), must_launch=False)

    def _check_variation(self, oracle: Oracle, name: str) -> None:
        op = self.op
        try:
            self._check_results(op.default_for(op.key(*oracle.args)), [oracle])
            if op.is_differentiable:
                self._check_gradient(oracle.args, must_run=False, is_lenient=oracle.is_lenient)
        except WrongError as error:
            raise WrongError(f"on {name}, {error}") from error

    def check_other_config(
        self, make_arguments: ArgumentMaker, config: Config | None, wanted: Collection[Candidate], *, is_main: bool
    ) -> None:
        """Check a config of the op's space. If `config` is None, check the `wanted` configs of autotuned kernels."""
        op = self.op
        oracle = Oracle(op, make_arguments(self.seed), is_derived=not is_main)
        own_config = config or op.default_for(op.key(*oracle.args))
        self._check_results(own_config, [oracle], wanted=wanted, must_run=is_main)
        if config is None and op.is_differentiable:  # An autotuned kernel may belong to the backward pass.
            self._check_gradient(oracle.args, wanted=wanted, must_run=is_main)

    def _check_everything(self, make_arguments: ArgumentMaker, *, is_main: bool, is_layout: bool) -> None:
        """Make every comparison that applies, with the default config."""
        op, outcome = self.op, self.outcome
        oracle = Oracle(op, make_arguments(self.seed), is_derived=not is_main)
        key = op.key(*oracle.args)
        config = op.default_for(key)
        outcome.key = outcome.key or key

        oracles = [oracle]
        if is_main:
            oracles += [self._oracle_like(oracle, make_arguments(self.seed + call)) for call in range(1, CALLS)]
            if op.replay:  # This comes first, because a stale replay would otherwise show only as a wrong result.
                self._check_replay(config, oracle.args)
        self._check_results(config, oracles, must_launch=is_main)
        outcome.coverage.legal.update(map(candidate_of, op.space_for(key)))

        for name in oracle.results_within_atol_of_zero():
            advice = f"zeros would pass with atol={op.atol}; declare rtol= and a smaller atol="
            outcome.unchecked.setdefault(name, advice)

        if op.is_differentiable:
            with self.optional_part(_GRADIENT if is_main else f"{_GRADIENT} at {_shapes(oracle.args)}"):
                self._check_gradient(oracle.args, must_run=is_main or is_layout, in_every_layout=is_main)
        if op.cpu is not None:  # It is tried at every size, because it may take only the large ones.
            self._check_cpu_function(oracle, must_run=is_main)
        if is_main:
            self._check_public_functions(oracle)
            if any(candidate.kernel for candidate in outcome.coverage.ran):
                replace(self, with_trials=True)._check_first_call(config, oracle)

    def _check_first_call(self, config: Config, oracle: Oracle) -> None:
        try:
            self._check_results(config, [oracle])
            if self.op.is_differentiable and _GRADIENT not in self.outcome.unchecked:
                self._check_gradient(oracle.args, must_run=False)
        except WrongError as error:
            advice = "name what the kernel updates in reset_to_zero= or restore_value="
            raise WrongError(f"after a trial launch, as triton.autotune makes, {error}; {advice}") from error

    def _oracle_like(self, first: Oracle, args: Sequence[Any]) -> Oracle:
        """An oracle for `args` if they have the shapes of the first call, since only such a call is replayed."""
        shapes = [tensor.shape for tensor in tensors_in(args)]
        first_shapes = [tensor.shape for tensor in tensors_in(first.args)]
        return Oracle(self.op, args) if shapes == first_shapes else first

    # The comparisons. With `must_run`, an error from the op is a fault, not a refusal.

    def _check_results(
        self,
        config: Config,
        oracles: Sequence[Oracle],
        *,
        wanted: Collection[Candidate] = (),
        must_run: bool = False,
        must_launch: bool = False,
    ) -> None:
        """Call the kernels once for each oracle."""

        def compare() -> None:
            run = self.op.kernels.bind_config(config)
            for number, oracle in enumerate(oracles, start=1):
                oracle.check_call(lambda *args: run(args), context=f"in call {number}" if number > 1 else None)

        with self.findings_fail(f"at {_shapes(oracles[0].args)}, with {keys.describe(config)}", any_error=must_run):
            self._on_kernels(compare, wanted=wanted, must_launch=must_launch)
        self.outcome.calls += len(oracles)
        self.outcome.coverage.ran.add(candidate_of(config))

    def _check_replay(self, config: Config, args: Sequence[Any]) -> None:
        """`replay=True` promises that the same arguments always lead to the same launches."""

        def compare() -> None:
            first = self.op.kernels.record_config(config, copy_of(args))
            if first is None:  # The call cannot be replayed, so the launcher runs every time.
                return
            for _ in range(1, CALLS):
                again = self.op.kernels.record_config(config, copy_of(args))
                if again is None or not again.does_the_same_as(first):
                    raise FaultError(
                        "it declares replay=True, but its launches differ between calls with the same arguments; "
                        "pass what changes as an argument, or remove replay=True"
                    )

        with self.findings_fail(f"at {_shapes(args)}, with {keys.describe(config)}"):
            self._on_kernels(compare, must_launch=False)

    def _check_gradient(
        self,
        args: Sequence[Any],
        *,
        wanted: Collection[Candidate] = (),
        must_run: bool,
        in_every_layout: bool = False,
        is_lenient: bool = False,
    ) -> None:
        gradient = GradientCheck(self.op, args, self.seed, is_lenient)
        unchecked = self.outcome.unchecked

        # autograd hands on a gradient in the layout that the next op left it in, as after `y.T` or `torch.cat`.
        runs = {"in training": partial(gradient.run, twice=in_every_layout)}
        if in_every_layout:
            runs["in training, given a transposed gradient"] = partial(gradient.run, layout=variants.transposed)
            runs["in training, given a gradient with padded rows"] = partial(gradient.run, layout=variants.padded)
            broadcast = replace(gradient, is_broadcast=True, is_lenient=True)
            runs["in training, given the gradient of a sum, whose strides are 0"] = partial(broadcast.run)

        def compare(context: str) -> None:
            try:
                for name in runs[context]():
                    unchecked.setdefault(f"the gradient of {name}", "the backward gives none")
            except Declined as refusal:
                # The backward calls an op that leaves this size or layout to its reference, as it would in training.
                if in_every_layout and context == "in training":
                    raise
                self.outcome.refused.setdefault(f"{_GRADIENT} at {_shapes(args)}", describe_for_report(refusal))

        if self.op.verify is not None:
            unchecked[_GRADIENT] = "an op with verify= has no reference to equal"
        elif not gradient.names and self.op.mutated:
            unchecked[_GRADIENT] = "no argument of the example requires one"
        elif gradient.names and gradient.expected:  # This computes `expected`, so that its errors are no findings.
            for context in runs:
                with self.findings_fail(f"at {_shapes(args)}, {context}", any_error=must_run):
                    self._on_kernels(partial(compare, context), wanted=wanted, must_launch=must_run)

    def _check_cpu_function(self, oracle: Oracle, *, must_run: bool) -> None:
        """Check the op's `cpu=` function, if it takes these arguments."""
        if self.on_gpu:
            oracle = Oracle(self.op, map_tensors(torch.Tensor.cpu, oracle.args), is_derived=oracle.is_derived)
        way = next(ways_to_call(self.op))
        with self.findings_fail(f"at {_shapes(oracle.args)}, with cpu=", any_error=must_run), backend("auto"):
            if way.route(oracle.args) == "cpu":
                way.compare(oracle, gradient=None)
                self.outcome.ran_cpu = True

    def _check_public_functions(self, oracle: Oracle) -> None:
        """Check each way to call the op, with its gradient, on the `auto` backend and on the kernels."""
        gradient = self._gradient_for_public_functions(oracle.args)
        shapes = _shapes(oracle.args)
        for way in ways_to_call(self.op):
            if not way.is_override:
                with self.findings_fail(f"at {shapes}, {way} on auto", any_error=True), backend("auto"):
                    self._compare_on_auto(way, oracle, gradient)
            if way.callee is not self.op:  # The op itself has just run on the kernels.
                with self.findings_fail(f"at {shapes}, {way} on the kernels", any_error=True):
                    self._on_kernels(partial(way.compare, oracle, gradient), must_launch=True)
                    if gradient is not None and way.is_drop_in:
                        self._on_kernels(partial(way.compare_saved_tensors, gradient), must_launch=True)
        for name, overloads in overridden_ops(self.op):
            with self.findings_fail(f"at {shapes}, torch's own aten.{name}, which aten= names", any_error=True):
                compare_overloads(overloads, oracle)

    def _gradient_for_public_functions(self, args: Sequence[Any], *, is_lenient: bool = False) -> GradientCheck | None:
        """The check of the gradient, or None if there is no gradient to compare."""
        op = self.op
        was_checked = op.is_differentiable and _GRADIENT not in self.outcome.unchecked
        # A built-in op's functions give gradients even if the op does not, unless it writes in place.
        if not (was_checked or (op.is_built_in and not op.mutated)):
            return None
        gradient = GradientCheck(op, args, self.seed, is_lenient)
        if gradient.names and any(expected is not None for expected in gradient.expected):
            return gradient
        return None

    def _compare_on_auto(self, way: WayToCall, oracle: Oracle, gradient: GradientCheck | None) -> None:
        """A user's backward that has passed on the kernels may launch them directly, and so raise on a CPU."""
        try:
            way.compare(oracle, gradient)
        except Exception as error:
            if self.on_gpu or self.op.is_built_in or gradient is None or blame.is_finding(error):
                raise
            way.compare(oracle, gradient=None)  # This raises again if the error was not the backward's.
            self.outcome.refused["training on a CPU"] = (
                "its backward passes on the kernels, but raises without them; if it launches a kernel, make that an op "
                f"too, so that a CPU runs its reference ({describe_for_report(error)})"
            )

    def _on_kernels(self, work: Callable[[], None], *, wanted: Collection[Candidate] = (), must_launch: bool) -> None:
        """Do `work` on the `triton` backend, with the `wanted` configs for autotuned kernels."""

        def steered_work() -> None:
            self._autotuned = Coverage()
            with autotuners_steered(wanted, self._autotuned, with_trials=self.with_trials):
                work()

        def note_difference(message: str) -> None:
            outcome.unchecked.setdefault("the path that a GPU takes", message)

        def work_as_on_gpu() -> None:
            with running.gpu_pretended_for(self.op, note_difference):
                steered_work()

        outcome = self.outcome
        self.schedule_seed += 1
        if self.on_gpu:
            running.on_gpu(steered_work)
        else:
            run = running.on_cpu(work_as_on_gpu, self.target, self.schedule_seed, races=self.looks_for_races)
            if must_launch and not run.grids:
                raise FaultError("no kernel was launched")
            if run.why_simulated is not None:
                outcome.unchecked.setdefault("the compiled code", run.why_simulated)
            for grid in run.grids:
                outcome.most_programs = max(outcome.most_programs, math.prod(grid))
        outcome.coverage.add(self._autotuned)


def _shapes(args: Sequence[Any]) -> str:
    """Describe the first few tensors of a call, for a message."""
    descriptions = []
    for tensor in tensors_in(args)[:4]:
        description = str(list(tensor.shape))
        if not tensor.is_contiguous():
            description += f" of strides {list(tensor.stride())}"
        descriptions.append(description)
    return ", ".join(descriptions)
