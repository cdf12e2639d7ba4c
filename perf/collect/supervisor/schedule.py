"""The order of a collection's stages, the share of the time that each gets, and the summary at the end."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tkernels.perf.collect import summary
from tkernels.perf.collect.job import Job
from tkernels.perf.collect.supervisor import cache, checks, timings
from tkernels.perf.collect.supervisor.collection import Collection

# The collection fails unless these stages finish.
ESSENTIAL_STAGES = (checks.KERNELS, timings.benchmark_title("default"), checks.TESTS)

_CHECKOUT = Path(__file__).resolve().parents[3]
_MOST_PROBLEMS_SHOWN = 30


class Stage(NamedTuple):
    title: str
    # The stage may use this share of the time that is left when it starts.
    share: float
    # It takes the collection and the stage's deadline.
    run: Callable[[Collection, float], None]


def stages_of(job: Job) -> list[Stage]:
    """List the stages, the most important first. The first two may use all the time, so nothing starts before them."""
    tests = _CHECKOUT / ("tests/ops/numbering" if job.tiny else "tests")
    stages = [
        Stage(checks.KERNELS, 1, checks.check_kernels),
        Stage(timings.benchmark_title("default"), 1, partial(timings.benchmark, stage="default")),
        Stage(checks.TESTS, 0.4, partial(checks.run_tests, folder=tests)),
    ]
    # Two stages tell nothing about ops that were chosen by name. The contest also needs a real GPU.
    has_all_ops = not (job.op or job.module)
    if has_all_ops:
        stages.append(Stage(cache.TITLE, 0.3, cache.start_from_cache))
    stages.append(Stage(checks.SANITIZER, 0.25, checks.sanitize))
    stages.append(Stage(timings.TUNING, 0.6, timings.tune))
    if has_all_ops and not job.is_shrunk:
        stages.append(Stage(timings.CONTEST, 0.5, timings.compare_tuners))
    stages.append(Stage(timings.benchmark_title("tuned"), 1, partial(timings.benchmark, stage="tuned")))
    return stages


def collect(collection: Collection) -> None:
    """Run every stage that there is time for, and sum up."""
    for stage in stages_of(collection.job):
        now = collection.now()
        if now < collection.end:
            stage.run(collection, now + stage.share * (collection.end - now))
        else:
            collection.conclude(stage.title, "not started", is_finished=False)

    folder = collection.job.out
    for leftover in (*folder.glob("*.lock"), *folder.glob(".*.tmp")):
        leftover.unlink()
    summarize(collection)


def summarize(collection: Collection) -> None:
    """Write the table of times, the problems, and what is left to do."""
    results = summary.best_results(collection.job.out)
    if results is not None:
        collection.write("\n".join(summary.times_and_goals(results)))

    problems = list(dict.fromkeys(collection.problems))
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        collection.say(f"Problem: {problem}")
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        collection.say(f"{len(problems) - _MOST_PROBLEMS_SHOWN} more problems are in the files.")

    if collection.unfinished:
        collection.say(f"Out of time: {'; '.join(collection.unfinished)}. Run it again with the same OUT to go on.")
    collection.say(f"The results and the log are in {collection.job.out}")
