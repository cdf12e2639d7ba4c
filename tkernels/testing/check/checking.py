"""`check`, which decides at which sizes, layouts and configs each example of an op is compared with its reference.

An example is either a key, from which the op makes arguments, or a function that returns arguments. Its check has three
steps, and `_ExampleCheck` has a section for each:

1. Compile the example at its declared size.
2. Run the default config on the *main* arguments, and then on arguments that are *derived* from the example: other
   sizes, layouts, values and flags. The main arguments are the example's own, but on a CPU a key or a large
   example is first cut down.
3. Run other configs on the arguments that the op accepted.

An `Examiner` makes the comparisons themselves.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.arguments import tensors_in
from tkernels.core.declaration import Example
from tkernels.core.inference import bytes_of_each_tensor, listed
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.forking import JobLost, in_processes, isolated
from tkernels.core.space import Config
from tkernels.testing.blanks import blank_copy_of
from tkernels.testing.check import blame, config_coverage, full_size, redrawing, running, sizes, variants
from tkernels.testing.check.blame import FaultError, WrongError
from tkernels.testing.check.config_coverage import MOST_CONFIGS, Candidate, Coverage, autotuners_steered, candidate_of
from tkernels.testing.check.examiner import Examiner
from tkernels.testing.check.other_calls import OtherCall, other_calls
from tkernels.testing.check.outcome import ExampleOutcome
from tkernels.testing.check.redrawing import ArgumentMaker
from tkernels.testing.check.untouched import LargestTensor, LargeTensorsUntouched
from tkernels.testing.comparing import are_same
from tkernels.testing.memory import SimulationError
from tkernels.testing.standin.device import compile_for

if HAS_TRITON:
    import triton

# A CPU cuts an example down if it has more bytes of arguments and results. A search for races takes 30 times that.
LARGEST_RACED = 2**26
# If the op refuses every smaller size, an example of up to this many bytes runs whole, with no search for races.
LARGEST_EXECUTED = 2**28
# If an example cannot be drawn at a smaller size, one of up to this many bytes is made whole and then cut.
_LARGEST_MADE = 2**30

_DECLARED_SIZE = "the declared size"
_RESULTS = "the results"


def check(
    op: Op | Sequence[Op],
    target: str | None = None,
    seed: int = 0,
    *,
    configs: int | Literal["all"] = MOST_CONFIGS,
    processes: int = 1,
    progress: Callable[[str], None] = lambda step: None,
) -> Iterator[ExampleOutcome]:
    """Check each example of one op or of several, and yield its outcome.

    Args:
        target: The architecture to compile for. With no GPU it is sm_90 by default.
        seed: Fixes the inputs, the configs that are tried, and the schedules of the programs.
        configs: The most configs to run of each list. A longer list is sampled.
        processes: How many processes may work at once. The outcomes do not depend on it.
        progress: Is told of each step, by whichever process makes it.
    """
    examples: list[tuple[Op, Example | None]] = []
    for each_op in [op] if isinstance(op, Op) else op:
        if not each_op.examples:
            examples.append((each_op, None))
        examples += [(each_op, example) for example in each_op.examples]

    if processes > 1 and not torch.cuda.is_available() and not _autograd_survives_a_fork():
        processes = 1
    # CUDA does not survive a fork, so with a GPU the examples take turns.
    examples_at_once = 1 if torch.cuda.is_available() else max(min(processes, len(examples)), 1)
    options = _CheckOptions(
        target=target,
        seed=seed,
        config_limit=math.inf if configs == "all" else configs,
        processes=math.ceil(processes / examples_at_once),
        progress=progress,
    )
    jobs = [partial(_check_example, each_op, example, options) for each_op, example in examples]
    with in_processes(jobs, examples_at_once) as outcomes:
        yield from outcomes


def _autograd_survives_a_fork() -> bool:
    """It does not if it has started threads for devices. It decides that at its first pass, which this makes."""

    def backward_pass() -> None:
        with torch.enable_grad():
            torch.ones((), requires_grad=True).mul(2).backward()

    backward_pass()
    with isolated([backward_pass], processes=1, timeout=math.inf) as outcomes:
        return next(outcomes) is None


@dataclass(frozen=True)
class _CheckOptions:
    """The arguments of `check`, as they apply to one example."""

    target: str | None
    seed: int
    config_limit: float
    processes: int
    progress: Callable[[str], None]


def _check_example(op: Op, example: Example | None, options: _CheckOptions) -> ExampleOutcome:
    if example is None:
        return ExampleOutcome(op.name, key={}, failure="it declares no examples= to check")
    return _ExampleCheck(op, example, options).run()


class _Derived(NamedTuple):
    """Another size or layout to try."""

    name: str
    # In order of preference, because the op may refuse some.
    makers: Sequence[ArgumentMaker]
    # What to try instead if the op refuses them all.
    if_refused: "_Derived | None" = None
    is_layout: bool = False
    # Whether the size leaves many lanes of a block to padding.
    is_padded: bool = False


@dataclass(eq=False)
class _Accepted:
    """Arguments that the op accepted, and that its default config got right."""

    name: str | None  # None for the main arguments.
    make_arguments: ArgumentMaker
    coverage: Coverage  # The configs that are legal for these arguments, and those that have run on them.
    is_padded: bool = False


class _ConfigRun(NamedTuple):
    """One run of step 3."""

    arguments: _Accepted
    # A config of the op's own space. It is None if the candidates are configs of `triton.autotune` kernels.
    config: Config | None
    candidates: list[Candidate]


class _ExampleCheck:
    """The check of one example."""

    def __init__(self, op: Op, example: Example, options: _CheckOptions) -> None:
        self.op = op
        self.example = example
        self.options = options
        self.seed = options.seed
        # The key of a function is not known until it has made its arguments.
        self.outcome = ExampleOutcome(op.name, key={} if callable(example) else example)
        self.examiner = Examiner(op, self.outcome, options.target, self.seed, schedule_seed=1000 * self.seed)
        self.on_gpu = self.examiner.on_gpu
        # Step 1 finds these for a function's example that is too large for a CPU.
        self.large_bytes = 0
        self.cut_down: dict[int | None, ArgumentMaker] = {}  # By the size that stays as it was, if any does.

    def run(self) -> ExampleOutcome:
        outcome = self.outcome
        self.options.progress(f"{self.op.name}: the default config")
        with self.examiner.recording_failure():
            # A GPU runs the example at its declared size in any case, so step 1 is then only for another target.
            if not self.on_gpu or self.options.target is not None:
                self._check_declared_size()
            if accepted := self._run_default_config():
                self._run_other_configs(accepted)

            if self.op.cpu is not None and outcome.calls and not outcome.ran_cpu:
                outcome.unchecked["cpu="] = "it left every call to torch; add an example that it takes"
            if outcome.most_programs == 1:
                outcome.unchecked["several programs"] = "every launch had one; add a larger example"
        return outcome

    def _in_parallel(self, what: str, tasks: Sequence[Callable[[Examiner], Any]]) -> list[tuple[ExampleOutcome, Any]]:
        """Give each task an examiner of its own, perhaps in another process. Return each one's outcome and result.

        The outcomes are also added to the example's. `what` names the tasks in the lines of progress.
        """

        def run_task(position: int) -> tuple[ExampleOutcome, Any]:
            outcome = ExampleOutcome(self.op.name, self.outcome.key)
            examiner = replace(self.examiner, outcome=outcome, schedule_seed=self.examiner.schedule_seed + position)
            result = None
            with examiner.recording_failure():
                result = tasks[position](examiner)
            return outcome, result

        finished = []
        jobs = [partial(run_task, position) for position in range(len(tasks))]
        with in_processes(jobs, 1 if self.on_gpu else self.options.processes) as results:
            for outcome, result in results:
                self.outcome.add(outcome)
                if outcome.failure is not None:
                    raise WrongError(outcome.failure)
                finished.append((outcome, result))
                self.options.progress(f"{self.op.name}: {len(finished)} of {len(tasks)} {what}")
        self.examiner.schedule_seed += len(tasks)
        return finished

    # 1. The declared size

    def _check_declared_size(self) -> None:
        """Compile the example, check its offsets past 2^31, and cut it down if a CPU cannot run it."""
        op, examiner = self.op, self.examiner
        # Large arguments are zeros here, and no kernel runs. The op's own code need not survive that.
        with examiner.optional_part(_DECLARED_SIZE), LargeTensorsUntouched():  # type: ignore[no-untyped-call]
            args = op.example_arguments(self.example, torch.device("cpu"), self.seed)
            if callable(self.example):
                self.outcome.key = op.key(*args)
                if not self.on_gpu:
                    self._cut_down_if_large(args)
            config = op.default_for(op.key(*args))
            self.outcome.has_large_offsets = full_size.has_offsets_past_int32(op, args)

            with examiner.findings_fail(f"at the declared size, with {keys.describe(config)}"):
                self._compile(config, args)
                if not self.on_gpu and full_size.exceeds_int32(op, args):
                    with examiner.optional_part("offsets past 2^31", fails_on=SimulationError):
                        full_size.check_offsets(op, config, args)

    def _compile(self, config: Config, args: Sequence[Any]) -> None:
        def launch() -> None:
            with running.gpu_pretended_for(self.op):
                self.op.kernels.run_config(config, args)

        try:
            self.outcome.facts = compile_for(self.options.target or running.DEFAULT_TARGET, launch)
        except Exception as error:
            if not (isinstance(error, triton.TritonError) or blame.raised_during(triton.compile, error)):
                raise
            raise FaultError(f"it does not compile: {blame.describe_for_report(error)}") from error

    def _cut_down_if_large(self, args: Sequence[Any]) -> None:
        results = self.op.meta(*args)
        example_bytes = bytes_of_each_tensor(args, results)
        if example_bytes <= LARGEST_RACED:
            return
        self.large_bytes = example_bytes

        shapes = [each.shape for each in (*tensors_in(args), *listed(results))]
        lengths = sorted({length for tensor in tensors_in(args) for length in tensor.shape})
        (make_whole,) = self._makers_of([self.example])
        # First every size may shrink. Then each that did shrink is kept in turn.
        all_cut = sizes.cut_down(shapes, lengths, kept=None) or {}
        for kept in (None, *all_cut):
            if new_lengths := sizes.cut_down(shapes, lengths, kept=kept):
                maker = redrawing.resized(make_whole, new_lengths, may_make_whole=example_bytes <= _LARGEST_MADE)
                if example_bytes <= _LARGEST_MADE or self._is_drawn_small(maker):
                    self.cut_down[kept] = maker

    def _is_drawn_small(self, make_arguments: ArgumentMaker) -> bool:
        """Whether a maker works without a huge tensor on the way. Call it while large tensors take no memory."""
        try:
            with LargestTensor() as largest:  # type: ignore[no-untyped-call]
                make_arguments(self.seed)
        except Exception:
            return False
        return bool(largest.nbytes <= _LARGEST_MADE)

    # 2. The default config, at each size and layout

    def _run_default_config(self) -> list[_Accepted]:
        """Return the arguments on which other configs should run, with the main ones first."""
        main = self._run_main_arguments()
        derived = list(self._long_sizes())
        if main is None:
            accepted = self._run_each(derived)
        else:
            args = main.make_arguments(self.seed)
            if callable(self.example):  # A key gets its odd sizes from `_long_sizes`.
                derived += self._other_sizes(main.make_arguments, args)
            derived += self._other_layouts(main.make_arguments, args)
            accepted = [main, *self._run_each(derived)]
        padded = [each for each in accepted if each.is_padded]
        self._run_one_sided(padded or accepted[:1])
        self._run_other_calls(list(dict.fromkeys(accepted[:1] + padded)))
        return accepted

    def _run_main_arguments(self) -> _Accepted | None:
        outcome = self.outcome
        if self.on_gpu or (callable(self.example) and not self.large_bytes):
            return self._run_whole_example()

        smaller = list(self.cut_down.values()) if self.large_bytes else self._makers_of(sizes.balanced(outcome.key))
        # If the declared size has compiled, an error at a smaller size is only the op's way of refusing that size.
        main = self._run_as_main(smaller, may_refuse=bool(outcome.facts or self.large_bytes))
        if main is None and 0 < self.large_bytes <= LARGEST_EXECUTED:
            reason = outcome.unchecked.pop(_RESULTS)
            outcome.unchecked["races"] = f"it could not be cut down ({reason}); add a smaller example"
            self.examiner.looks_for_races = False
            return self._run_whole_example()
        return main

    def _run_whole_example(self) -> _Accepted | None:
        main = self._run_as_main(self._makers_of([self.example]), may_refuse=False)
        if main is None:
            return None
        if self.on_gpu:
            self.outcome.has_large_offsets = full_size.has_offsets_past_int32(self.op, main.make_arguments(self.seed))
        elif self.options.target in (None, running.executed_target(self.options.target)):
            self.outcome.unchecked.pop(_DECLARED_SIZE, None)  # It has now been compiled after all, with real data.
        return main

    def _run_as_main(self, makers: Sequence[ArgumentMaker], *, may_refuse: bool) -> _Accepted | None:
        with self.examiner.optional_part(_RESULTS, fails_on=None if may_refuse else Exception):
            position = self.examiner.check_default_config(makers, is_main=True)
            return _Accepted(name=None, make_arguments=makers[position], coverage=copy.deepcopy(self.outcome.coverage))
        return None

    def _makers_of(self, examples: Sequence[Example]) -> list[ArgumentMaker]:
        device = torch.device("cuda" if self.on_gpu else "cpu")
        return [partial(self.op.example_arguments, example, device) for example in examples]

    def _long_sizes(self) -> Iterator[_Derived]:
        for kept, maker in self.cut_down.items():
            if kept is not None:
                yield _Derived(f"the size {kept}, with the others cut down", [maker])
        if not callable(self.example):
            for name, candidates in sizes.long_in_turn(self.example):
                yield _Derived(f"a long {name}", self._makers_of(candidates), is_padded=True)

    def _other_sizes(self, make_main: ArgumentMaker, args: Sequence[Any]) -> Iterator[_Derived]:
        def make_resized(new_lengths: sizes.NewLengths, seed: int) -> Sequence[Any]:
            resized_args = redrawing.resized(make_main, new_lengths)(seed)
            variants.try_indices_on_cpu(self.op.reference, resized_args)
            return resized_args

        def derived(name: str, candidates: Sequence[sizes.NewLengths]) -> _Derived:
            return _Derived(name, [partial(make_resized, new_lengths) for new_lengths in candidates])

        lengths = variants.changeable_lengths(args)
        ints = sorted({arg for arg in args if type(arg) is int})
        for length in lengths:
            if length % 2 == 0:
                odd = derived(f"the size {length - 1} in place of {length}", [{length: length - 1}])
                multiple = derived(f"a size just below {length}", sizes.one_step_shorter(length, lengths, ints))
                yield odd._replace(if_refused=multiple)
            short = derived(f"a size well below {length}", sizes.well_short(length, lengths, ints))
            yield short._replace(is_padded=True)
        for factor in ints:
            yield derived(f"the argument {factor - 1} in place of {factor}", sizes.with_smaller_factor(factor, lengths))

    def _other_layouts(self, make_main: ArgumentMaker, args: Sequence[Any]) -> Iterator[_Derived]:
        def make_in(layout: variants.Layout, seed: int) -> Sequence[Any]:
            return layout(make_main(seed))

        # Without `strided` a launcher is given contiguous copies, but a backward still gets the tensors as they were.
        if self.op.strided or self.op.is_differentiable:
            for name, layout in variants.layouts_for(args).items():
                yield _Derived(f"{name} inputs", [partial(make_in, layout)], is_layout=True)

    def _run_each(self, derived: Sequence[_Derived]) -> list[_Accepted]:
        """Run the default config on each, and return those on which other configs should run."""
        derived = [each for each in derived if each.makers]
        results = self._in_parallel("sizes and layouts", [partial(self._run_derived, each) for each in derived])

        accepted, instead = [], []
        for each, (outcome, position) in zip(derived, results, strict=True):
            if position is None:
                instead += [each.if_refused] if each.if_refused else []
            elif self.op.strided or not each.is_layout:
                accepted.append(_Accepted(each.name, each.makers[position], outcome.coverage, each.is_padded))
        return accepted + self._run_each(instead) if instead else accepted

    def _run_derived(self, derived: _Derived, examiner: Examiner) -> int | None:
        """Return the position of the maker whose arguments the op got right, or None if there is none."""
        with examiner.refusable_part(derived.name):
            return examiner.check_default_config(derived.makers, is_main=False, is_layout=derived.is_layout)
        return None

    def _run_one_sided(self, accepted: Sequence[_Accepted]) -> None:
        """Run the default config on positive and on negative values, which show padding that is counted."""

        def run(arguments: _Accepted, sign: int, examiner: Examiner) -> None:
            values = "positive inputs" if sign > 0 else "negative inputs"
            with examiner.refusable_part(values):
                args = redrawing.one_sided(arguments.make_arguments, sign)(self.seed)
                if not are_same(tensors_in(args), tensors_in(arguments.make_arguments(self.seed))):
                    examiner.check_for_gross_errors(args, values)
                elif redrawing.count_two_sided(args):
                    raise variants.UnfitError("the example does not draw its numbers with torch's rand or randn")

        tasks = [partial(run, arguments, sign) for arguments in accepted for sign in (1, -1)]
        self._in_parallel("runs on other values", tasks)

    def _run_other_calls(self, accepted: Sequence[_Accepted]) -> None:
        """Run the default config with its flags turned over, and along each other dimension."""

        def run(call: OtherCall, examiner: Examiner) -> None:
            with examiner.refusable_part(call.name):
                examiner.check_other_call(call.make_arguments(self.seed), call.name, is_lenient=call.is_lenient)
            examiner.outcome.coverage = Coverage()  # Step 3 is for the kernels that the example itself launches.

        calls = [call for arguments in accepted for call in other_calls(self.op, arguments.make_arguments, self.seed)]
        self._in_parallel("other calls", [partial(run, call) for call in calls])

    # 3. Other configs

    def _run_other_configs(self, accepted: list[_Accepted]) -> None:
        op, coverage = self.op, self.outcome.coverage
        coverage.legal.update(map(candidate_of, op.space_for(self.outcome.key)))
        plan = config_coverage.plan(
            coverage,
            at_sizes=[arguments.coverage for arguments in accepted],
            winners=config_coverage.stored_winners(op),
            limit=self.options.config_limit,
            seed=self.seed,
        )
        own_configs = {candidate_of(config): config for config in op.space}
        runs = [_ConfigRun(accepted[size], own_configs.get(candidates[0]), candidates) for size, candidates in plan]

        if self.on_gpu and self.options.processes > 1:
            self._compile_ahead(runs, running.this_gpu().arch)
        self._in_parallel("runs of other configs", [partial(self._run_config, run) for run in runs])
        self._note_configs_left(runs, accepted)

    def _run_config(self, run: _ConfigRun, examiner: Examiner) -> None:
        is_main = run.arguments.name is None
        name = " and ".join(map(str, run.candidates))
        if not is_main:
            name += f" with {run.arguments.name}"
        with examiner.refusable_part(name):
            examiner.check_other_config(run.arguments.make_arguments, run.config, run.candidates, is_main=is_main)

    def _note_configs_left(self, runs: Sequence[_ConfigRun], accepted: Sequence[_Accepted]) -> None:
        """If some legal configs did not run, say so, and say whether a higher limit would help."""
        outcome = self.outcome
        left = outcome.coverage.legal - outcome.coverage.ran
        if not left:
            return
        tried = {candidate for run in runs for candidate in run.candidates}
        legal_at_some_size = {candidate for arguments in accepted for candidate in arguments.coverage.legal}
        if (left - tried) & legal_at_some_size:
            advice = "--configs all runs the rest"
        else:
            advice = f"{min(left)} cannot run at these sizes here"
        outcome.unchecked["some configs"] = f"{outcome.configs} of {outcome.legal_configs} ran; {advice}"

    def _compile_ahead(self, runs: Sequence[_ConfigRun], arch: str) -> None:
        """Fill Triton's cache from several processes. They cannot run the kernels too: CUDA does not survive a fork."""
        op = self.op
        blank_args = {
            accepted: blank_copy_of(accepted.make_arguments(self.seed)) for accepted in {run.arguments for run in runs}
        }

        def launch(run: _ConfigRun) -> None:
            args = blank_args[run.arguments]
            with autotuners_steered(run.candidates, Coverage()):
                op.kernels.run_config(run.config or op.default_for(op.key(*args)), args)

        def compile_one(run: _ConfigRun) -> None:
            running.compile_quietly(partial(launch, run), arch)

        jobs = [partial(compile_one, run) for run in runs]
        with suppress(JobLost), in_processes(jobs, self.options.processes) as results:
            for done, _ in enumerate(results, start=1):
                self.options.progress(f"{op.name}: {done} of {len(jobs)} compiled")
