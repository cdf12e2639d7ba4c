"""The demo's stages. With no GPU, the compiled kernels run on the CPU and tuning is estimated."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from tkernels.autotune.tuner import DEFAULT_TARGET
from tkernels.bridge.explain import explain
from tkernels.bridge.op import Op
from tkernels.bridge.registry import reload_tables
from tkernels.core.context import backend
from tkernels.core.keys import Key
from tkernels.core.routing import Decision
from tkernels.core.tables import table_files
from tkernels.perf.demo import batches
from tkernels.perf.demo.graphs import Dataset, generated_graph
from tkernels.perf.measuring import runner
from tkernels.perf.workloads.cases import Case
from tkernels.testing.check.running import poisoned_outputs
from tkernels.testing.comparing import assert_same
from tkernels.testing.executor.device import execute


@dataclass(frozen=True)
class Sizes:
    batches: int
    seeds: int
    # The most features that one batch may gather; a graph with wide rows gets fewer seeds.
    features: int
    configs: int
    # Of the graph that is generated for the timings.
    timed_nodes: int = 500_000
    timed_edges: int = 10_000_000
    timed_seeds: int = 4096
    rounds: int = 15


ON_GPU = Sizes(batches=8, seeds=8192, features=2**26, configs=12)
# Most of the time goes on compiling: a second or so for each config, and several for one of the sampler.
SIMULATED = Sizes(batches=4, seeds=256, features=2**22, configs=4)


def _sampled_calls(dataset: Dataset, count: int, seeds: int) -> list[list[Case]]:
    """The calls of `count` mini-batches, whose seeds are nodes with an in-edge."""
    random, candidates = torch.Generator().manual_seed(0), dataset.degrees.nonzero()[:, 0]
    drawn = [candidates[torch.randperm(len(candidates), generator=random)[:seeds]] for _ in range(count)]
    return [batches.calls_for(dataset, each, random_seed) for random_seed, each in enumerate(drawn)]


def checked_calls(dataset: Dataset, sizes: Sizes) -> list[list[Case]]:
    return _sampled_calls(dataset, sizes.batches, batches.seeds_within(dataset, sizes.seeds, sizes.features))


def graph_to_time(dataset: Dataset, sizes: Sizes) -> Dataset:
    """A generated graph, unless `dataset` has at least a fifth of its nodes and edges."""
    if 5 * dataset.graph.num_nodes >= sizes.timed_nodes and 5 * dataset.graph.num_edges >= sizes.timed_edges:
        return dataset
    return generated_graph(sizes.timed_nodes, sizes.timed_edges).to(str(dataset.x.device))


def timed_calls(dataset: Dataset, sizes: Sizes) -> list[Case]:
    return _sampled_calls(dataset, 1, batches.seeds_within(dataset, sizes.timed_seeds, ON_GPU.features))[0]


def keys_met(cases: Iterable[Case]) -> list[tuple[Op, Key]]:
    met = [(op, op.key(*args)) for case in cases for op, args in case.op_calls()]
    return [job for at, job in enumerate(met) if job not in met[:at]]


@contextmanager
def tables_in(folder: Path) -> Iterator[None]:
    """In the block, tables are written to and read from `folder`, and the user's own are left alone."""
    previous = os.environ.get("TKERNELS_TUNING_DIR")
    os.environ["TKERNELS_TUNING_DIR"] = str(folder.resolve())
    reload_tables()
    try:
        yield
    finally:
        if previous is None:
            del os.environ["TKERNELS_TUNING_DIR"]
        else:
            os.environ["TKERNELS_TUNING_DIR"] = previous
        reload_tables()


@dataclass(frozen=True)
class Check:
    """One call of the kernels. `is_tuned` if its config came from the tables that this run wrote."""

    case: Case
    decision: Decision
    is_tuned: bool
    failure: str | None


def check(case: Case) -> Check:
    """Run a call through its compiled kernels, and compare every bit of the result with torch's."""
    gpu, failure = runner.this_gpu(), None
    with backend("triton"), execute(DEFAULT_TARGET) if gpu is None else poisoned_outputs(gpu):
        decision = explain(case.function, *case.args)
        try:
            assert_same(case.function(*case.args), case.baseline(*case.args))
        except Exception as error:
            failure = runner.describe_failure(error)
    is_tuned = decision.table is not None and Path(decision.table).parent == table_files.user_folder()
    return Check(case, decision, is_tuned, failure)
