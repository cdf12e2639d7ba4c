"""`build_cache`, which plans the compiles of a recording and runs them on all cores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, NoReturn

from tkernels.autotune.measuring.workers import one_line
from tkernels.autotune.recording.launches import MOST_KEPT
from tkernels.autotune.recording.shapes_file import Launch, Recording, Usage
from tkernels.bridge.registry import load_module
from tkernels.core.private import compile_internals
from tkernels.core.processes import forking
from tkernels.core.tables import lookup
from tkernels.testing.cuda.answers import cuda_answered_by
from tkernels.testing.cuda.pretending import cuda_on_cpu
from tkernels.testing.standin.device import standin
from tkernels.triton.ahead import specialisations
from tkernels.triton.ahead.finding import Finder
from tkernels.triton.ahead.planning import Job, Plan, Planner

# A compile that takes this many seconds counts as hung.
_TIMEOUT = 1200


class _Ending(Enum):
    COMPILED = auto()
    CACHED = auto()
    NOT_VIABLE = auto()  # Triton's autotuner would pass over this config.
    FAILED = auto()


class _Outcome(NamedTuple):
    ending: _Ending
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Built:
    """What came of one kernel or op. The counts are of variants and configs."""

    name: str
    compiled: int
    cached: int
    # Those that do not compile. That is a failure only if a recorded launch needs one.
    rejected: int
    notes: list[str]
    failure: str | None


def build_cache(
    recording: Recording, target: str, *, model: str | None = None, modules: Sequence[str] = ()
) -> Iterator[Built]:
    """Compile all that the recorded program can need into Triton's cache. Yield each kernel's result as it is known.

    Args:
        model: The GPU model whose table the program will use. By default it may be any that has a table.
        modules: Files or modules to import first.
    """
    compile_internals.cache_folder().mkdir(parents=True, exist_ok=True)  # If that fails, no kernel is to blame.
    with gpu_pretended(target, model):
        for module in modules:
            load_module(module)
        planner = Planner(Finder(recording), [model] if model else lookup.measured_models(), target)
        plans = list(_plans(planner, recording))

        jobs = [partial(_run, job) for plan in plans for job in plan.jobs]
        outcomes: dict[Job, _Outcome] = {}
        with forking.isolated(jobs, forking.usable_processes(), timeout=_TIMEOUT) as results:
            for plan in plans:
                for job, result in zip(plan.jobs, results, strict=False):
                    outcomes[job] = result if isinstance(result, _Outcome) else _Outcome(_Ending.FAILED, str(result))
                yield _built(plan, outcomes)


@contextmanager
def gpu_pretended(target: str, model: str | None) -> Iterator[None]:
    """A library chooses its configs and options by what it is told of the GPU, often as it is imported."""

    def refuse(message: str) -> NoReturn:
        raise NotImplementedError(message)

    def ignore(*told: object) -> None:
        pass

    with (
        standin(target, records=False),
        cuda_answered_by(target, counts_processors=False, name=model),
        cuda_on_cpu(left_out=ignore, refuse=refuse, ran_first_config=ignore),
    ):
        yield


def _plans(planner: Planner, recording: Recording) -> Iterator[Plan]:
    launches: defaultdict[tuple[str, str], list[Launch]] = defaultdict(list)
    for launch in recording.launches:
        launches[launch.kind, launch.name].append(launch)
    for own_launches in launches.values():
        plan = planner.plan(own_launches)
        if plan.name in recording.cut_short:
            plan.notes.append(f"a process recorded only the first {MOST_KEPT} of its distinct launches")
        yield plan

    ops_with_launches = {name.partition(":")[2] for kind, name in launches if kind == "op"}
    usages: defaultdict[str, list[Usage]] = defaultdict(list)
    for usage in recording.shapes:
        if usage.op not in ops_with_launches:
            usages[usage.op].append(usage)
    yield from map(planner.plan_keys, usages.values())


def _run(job: Job) -> _Outcome:
    """Run one compile, in a forked process."""
    misses = []
    try:
        with compile_internals.misses_watched(lambda *miss: misses.append(miss)):
            compiled = job.compile()
    except compile_internals.NOT_VIABLE as error:
        for source, options in misses:
            specialisations.store_rejection(specialisations.specialisation_of(source, options), one_line(error))
        return _Outcome(_Ending.NOT_VIABLE, one_line(error))
    except Exception as error:
        return _Outcome(_Ending.FAILED, one_line(error))
    specialisations.store(compiled)
    return _Outcome(_Ending.COMPILED if misses else _Ending.CACHED)


def _built(plan: Plan, outcomes: dict[Job, _Outcome]) -> Built:
    endings = [outcomes[job].ending for job in plan.jobs]
    errors = (_error_of([outcomes[job] for job in jobs]) for jobs in plan.recorded)
    error = next(filter(None, errors), None)
    return Built(
        name=plan.name,
        compiled=endings.count(_Ending.COMPILED),
        cached=endings.count(_Ending.CACHED),
        rejected=endings.count(_Ending.NOT_VIABLE) + endings.count(_Ending.FAILED),
        notes=plan.notes,
        failure=plan.failure or (error and f"a recorded launch does not compile: {error}"),
    )


def _error_of(configs: Sequence[_Outcome]) -> str | None:
    """Why a launch would fail, given the outcome of each of its configs, or None if it would not."""
    errors = [outcome.error for outcome in configs if outcome.ending is _Ending.FAILED]
    if configs and all(outcome.ending is _Ending.NOT_VIABLE for outcome in configs):
        errors.append(configs[0].error)
    return errors[0] if errors else None
