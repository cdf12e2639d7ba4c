"""Finds out what must be compiled, by making the launches on blank tensors with every compile put off."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from tkernels.autotune.measuring.workers import one_line
from tkernels.autotune.recording.launches import fingerprint
from tkernels.autotune.recording.outlines import blank_from
from tkernels.autotune.recording.shapes_file import Launch, Usage
from tkernels.bridge.op import Op
from tkernels.core.arguments import Declined
from tkernels.core.private import compile_internals
from tkernels.core.private.triton_mend import mended, mending
from tkernels.core.space import Config
from tkernels.testing.check.untouched import LargeTensorsUntouched
from tkernels.triton.ahead import configs, variants
from tkernels.triton.ahead.finding import Finder, NotFoundError

_TOO_MANY_LENGTHS = (
    "{} of its integers vary apart, which makes more than {} variants, so only the recorded ones are compiled"
)


@dataclass(eq=False)
class Job:
    """One compile. Several launches may need it."""

    compile: Callable[[], Any]


@dataclass
class Plan:
    """What to compile for one kernel or op of the recording."""

    name: str
    jobs: list[Job] = field(default_factory=list)
    # The jobs of each recorded launch, one for each config. Any other job is for a launch that may never be made.
    recorded: list[list[Job]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None


class Planner:
    """Makes the plans. Use it on a stand-in for the GPU.

    `autotuned_configs` picks the configs for each call of an autotuned kernel. By default, the tables decide.
    """

    def __init__(
        self,
        finder: Finder,
        models: Sequence[str],
        arch: str,
        autotuned_configs: Callable[..., list[Any]] | None = None,
    ) -> None:
        self._finder = finder
        self._models = models
        self._arch = arch
        self._autotuned_configs = autotuned_configs or configs.AutotunedConfigs(models)
        self._jobs: dict[tuple[int, str], Job] = {}

    def plan(self, launches: Sequence[Launch]) -> Plan:
        """The plan for the launches of one kernel or op."""
        plan = Plan(launches[0].name)
        with self._failure_noted(plan):
            if launches[0].kind == "op":
                self._plan_op(plan, self._finder.find_op(plan.name), launches)
            else:
                self._plan_kernel(plan, self._finder.find(plan.name), launches)
        return plan

    def plan_recorded(self, launches: Sequence[Launch]) -> Plan:
        """The plan for just these launches of one kernel, and for none at other lengths."""
        plan = Plan(launches[0].name)
        with self._failure_noted(plan):
            self._plan_recorded(plan, self._finder.find(plan.name), launches)
        return plan

    def plan_keys(self, usages: Sequence[Usage]) -> Plan:
        """The plan for an op of which only keys are known, as in a first recording format or a hand-written file."""
        plan = Plan(usages[0].op, notes=["only its keys were recorded, so calls of other layouts may still compile"])
        with self._failure_noted(plan):
            op = self._finder.find_op(f"tkernels:{plan.name}")
            for usage in usages:
                with self._failure_noted(plan), LargeTensorsUntouched():  # type: ignore[no-untyped-call]
                    args = op.inputs(usage.key, torch.device("cpu"), 0)
                    plan.recorded += [[job] for job in self._jobs_of(plan, partial(self._run_op, op, args))]
        return plan

    @contextmanager
    def _failure_noted(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        except NotFoundError as error:
            plan.failure = plan.failure or f"not found: {error}"
        except Exception as error:
            plan.failure = plan.failure or f"a recorded launch raises {one_line(error)}"

    def _jobs_of(self, plan: Plan, launch: Callable[[], object]) -> list[Job]:
        """Make a launch, and return the compiles that it needs. New ones are added to the plan."""
        needed = []

        def note(kernel: Any, variant: str, compile: Callable[[], Any]) -> None:
            if (id(kernel), variant) not in self._jobs:
                job = Job(mending(compile) if mended.is_active else compile)
                self._jobs[id(kernel), variant] = job
                plan.jobs.append(job)
            needed.append(self._jobs[id(kernel), variant])

        with compile_internals.compiles_put_off(note), compile_internals.configs_tried_in_turn(self._autotuned_configs):
            launch()
        return needed

    def _variants(
        self, plan: Plan, launches: Sequence[Launch], lengths: Sequence[variants.Length], constexprs: set[str]
    ) -> list[Launch]:
        if len(lengths) > variants.MOST_LENGTHS:
            note = _TOO_MANY_LENGTHS.format(len(lengths), 3**variants.MOST_LENGTHS)
            plan.notes += [] if note in plan.notes else [note]
            return []
        every = (variant for launch in launches for variant in variants.variants_of(launch, lengths))
        return list({fingerprint(each, constexprs, is_coarse=True): each for each in every}.values()) if lengths else []

    def _blanks(self, outlines: dict[str, Any]) -> dict[str, Any]:
        return {name: blank_from(outline, self._finder.find) for name, outline in outlines.items()}

    # Kernels

    def _plan_recorded(self, plan: Plan, kernel: Any, launches: Sequence[Launch]) -> list[Launch]:
        """Return the launches as they were made."""
        if compile_internals.jit_function_of(kernel) is None:
            raise NotFoundError(f"it is now a {type(kernel).__name__}, and not a Triton kernel")
        if any(launch.lacks_autotuner for launch in launches):
            plan.failure = "not found: no global holds its autotuner, so only the recorded configs are compiled"
        names = compile_internals.jit_function_of(kernel).arg_names
        if gone := {name for launch in launches for name in launch.arguments} - set(names):
            plan.notes.append(f"it no longer has the parameter {min(gone)}; if that was renamed, record again")

        launches = [self._with_surprises_only(kernel, launch) for launch in launches]
        for launch in launches:
            with self._failure_noted(plan):
                plan.recorded.append(self._jobs_of(plan, partial(self._launch_kernel, kernel, launch)))
        return launches

    def _plan_kernel(self, plan: Plan, kernel: Any, launches: Sequence[Launch]) -> None:
        launches = self._plan_recorded(plan, kernel, launches)
        constexprs = compile_internals.constexpr_names(kernel)
        unspecialised = compile_internals.unspecialised_names(kernel)
        lengths = variants.varied_lengths(launches, fixed=constexprs)
        lengths = [length for length in lengths if variants.has_scalar(length, other_than=unspecialised)]
        others = self._variants(plan, launches, lengths, constexprs)
        if others:
            round_ones = (each for launch in launches for each in variants.near_powers_of_two(launch, lengths))
            others += {fingerprint(each, constexprs, is_coarse=False): each for each in round_ones}.values()
        # A heuristic may have been edited since, and then it is right and the recording is not.
        others += [replace(launch, derived={}) for launch in (*launches, *others) if launch.derived]
        for other in others:
            with suppress(Exception):  # The kernel may refuse this length, and then a program cannot use it either.
                self._jobs_of(plan, partial(self._launch_kernel, kernel, other))

    def _with_surprises_only(self, kernel: Any, launch: Launch) -> Launch:
        """Keep of the recorded constexprs only those that the heuristics do not give for blank arguments."""
        with suppress(Exception):  # The launch itself will say what is wrong with its arguments.
            again = compile_internals.derived_constexprs(kernel, self._blanks(launch.arguments))
            recorded = self._blanks(launch.derived)
            differing = [name for name in recorded if name not in again or again[name] != recorded[name]]
            return replace(launch, derived={name: launch.derived[name] for name in differing})
        return replace(launch, derived={})

    def _launch_kernel(self, kernel: Any, launch: Launch) -> None:
        # Since it was recorded, the kernel may have lost parameters, or changed their order.
        names = compile_internals.jit_function_of(kernel).arg_names
        kwargs = self._blanks({name: outline for name, outline in launch.arguments.items() if name in names})
        args = []
        for name in names:
            if name not in launch.args:
                break
            args.append(kwargs.pop(name))

        with (
            mended if launch.is_mended else nullcontext(),
            compile_internals.heuristics_fixed(kernel, self._blanks(launch.derived)),
        ):
            kernel.run(*args, grid=(1,), warmup=True, **kwargs, **self._blanks(launch.options))

    # Ops

    def _plan_op(self, plan: Plan, op: Op, launches: Sequence[Launch]) -> None:
        # An op serves calls of many ranks and dtypes. A length is varied only among those that are otherwise alike.
        by_form: defaultdict[str, list[Launch]] = defaultdict(list)
        for launch in launches:
            by_form[variants.form_of(launch)].append(launch)
            with self._failure_noted(plan):
                plan.recorded += [[job] for job in self._jobs_of(plan, partial(self._call_op, op, launch))]

        for alike in by_form.values():
            lengths = variants.varied_lengths(alike)
            others = self._variants(plan, alike, lengths, constexprs=set())
            others += self._with_other_configs(op, alike[0], lengths)
            for other in others:
                with suppress(Exception):  # Sizes that depend on one another may not fit any more.
                    self._jobs_of(plan, partial(self._call_op, op, other))

    def _with_other_configs(self, op: Op, launch: Launch, lengths: Sequence[variants.Length]) -> list[Launch]:
        """Variants of the call at the least sizes that give it each of the configs that it could get."""
        by_configs: dict[str, Launch] = {}
        for size in configs.OTHER_SIZES:
            for changed in [*([length] for length in lengths), lengths]:
                resized = variants.with_lengths(launch, [(length, size) for length in changed])
                with suppress(Exception):
                    args = self._arguments(op, resized)
                    op.meta(*args)
                    by_configs.setdefault(repr(self._configs(op, args)), resized)

        varied = lengths if len(lengths) <= variants.MOST_LENGTHS else []
        return [variant for resized in by_configs.values() for variant in variants.variants_of(resized, varied)]

    def _arguments(self, op: Op, launch: Launch) -> list[Any]:
        named = self._blanks(launch.args)
        if op.parameters.is_variadic:
            return list(named.values())
        return list(op.parameters.bind((), {name: named[name] for name in op.parameters.names if name in named}))

    def _configs(self, op: Op, args: Sequence[Any]) -> list[Config]:
        return configs.of_op(op, args, self._models, self._arch)

    def _call_op(self, op: Op, launch: Launch) -> None:
        args = self._arguments(op, launch)
        with LargeTensorsUntouched():  # type: ignore[no-untyped-call]
            self._run_op(op, args)

    def _run_op(self, op: Op, args: Sequence[Any]) -> None:
        for config in self._configs(op, args):
            with suppress(Declined):  # The call would go to torch.
                op.kernels.run_config(config, args)
