"""Prepares the calls that the demo tunes, checks and times, and checks one call against torch.

With no GPU, tuning is estimated and the compiled kernels are executed on the CPU.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from tkernels.autotune.tuner import DEFAULT_TARGET
from tkernels.bridge.explain import explain
from tkernels.bridge.op import Op
from tkernels.core.context import backend
from tkernels.core.keys import Key
from tkernels.core.routing import Decision
from tkernels.core.tables import table_files
from tkernels.perf.demo import batches
from tkernels.perf.demo.graphs import Dataset, generated_graph
from tkernels.perf.measuring import runner
from tkernels.perf.measuring.checking import RivalCheck
from tkernels.perf.workloads.cases import Case
from tkernels.testing.check.running import poisoned_outputs
from tkernels.testing.executor.device import execute


@dataclass(frozen=True)
class Sizes:
    """How much work the demo does."""

    # The batches that are tuned and checked.
    batches: int
    seeds: int
    features: int  # The most feature values that one batch may gather. A graph with wide rows gets fewer seeds.
    configs: int  # The most configs to try for each key.

    # The one batch that is timed, and the graph that is generated for it if the user's is too small.
    timed_nodes: int = 500_000
    timed_edges: int = 10_000_000
    timed_seeds: int = 4096
    rounds: int = 15


ON_GPU = Sizes(batches=8, seeds=8192, features=2**26, configs=12)
# With no GPU, most of the time goes on compiling: about a second for each config, and several for one of the sampler's.
SIMULATED = Sizes(batches=4, seeds=256, features=2**22, configs=4)


def checked_calls(dataset: Dataset, sizes: Sizes) -> list[list[Case]]:
    """The calls of each batch that is to be tuned and checked."""
    seeds = batches.seeds_within(dataset, sizes.seeds, sizes.features)
    return _calls_of_batches(dataset, batch_count=sizes.batches, seed_count=seeds)


def graph_to_time(dataset: Dataset, sizes: Sizes) -> Dataset:
    """`dataset` if it has at least a fifth of the nodes and edges that timing asks for, or else a generated graph."""
    has_enough_nodes = 5 * dataset.graph.num_nodes >= sizes.timed_nodes
    has_enough_edges = 5 * dataset.graph.num_edges >= sizes.timed_edges
    if has_enough_nodes and has_enough_edges:
        return dataset
    return generated_graph(sizes.timed_nodes, sizes.timed_edges).to(str(dataset.x.device))


def timed_calls(dataset: Dataset, sizes: Sizes) -> list[Case]:
    """The calls of the batch that is to be timed."""
    # Timing never executes a kernel on the CPU, so the batch may be as large as on a GPU.
    seeds = batches.seeds_within(dataset, sizes.timed_seeds, ON_GPU.features)
    (calls,) = _calls_of_batches(dataset, batch_count=1, seed_count=seeds)
    return calls


def _calls_of_batches(dataset: Dataset, batch_count: int, seed_count: int) -> list[list[Case]]:
    """The calls of each of some mini-batches. Their seeds are random nodes that have an in-edge."""
    generator = torch.Generator().manual_seed(0)
    candidates = dataset.degrees.nonzero()[:, 0]

    calls = []
    for number in range(batch_count):
        chosen = torch.randperm(len(candidates), generator=generator)[:seed_count]
        calls.append(batches.calls_for(dataset, candidates[chosen], random_seed=number))
    return calls


def tuning_jobs(cases: Iterable[Case]) -> list[tuple[Op, Key]]:
    """The distinct ops and keys that these calls use, in order of first use."""
    jobs: list[tuple[Op, Key]] = []
    for case in cases:
        for op, args in case.op_calls():
            job = (op, op.key(*args))
            if job not in jobs:
                jobs.append(job)
    return jobs


@dataclass(frozen=True)
class CheckedCall:
    """The result of running one call on the kernels."""

    case: Case
    decision: Decision
    is_tuned: bool  # Whether its config came from the demo's own tables.
    failure: str | None  # None if the result equals torch's.


def check(case: Case) -> CheckedCall:
    """Run a call on its compiled kernels, and compare every bit of the result with torch's."""
    gpu = runner.this_gpu()
    failure = None
    # Either way the outputs start out filled with a marker, so an element that no kernel writes is noticed.
    with backend("triton"), execute(DEFAULT_TARGET) if gpu is None else poisoned_outputs(gpu):
        decision = explain(case.function, *case.args)
        try:
            RivalCheck(lambda: case.baseline(*case.args)).assert_right(case.function(*case.args))
        except Exception as error:
            failure = runner.describe_failure(error)

    is_tuned = decision.table is not None and Path(decision.table).parent == table_files.user_folder()
    return CheckedCall(case=case, decision=decision, is_tuned=is_tuned, failure=failure)
