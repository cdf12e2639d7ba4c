"""The code that both sides of the comparison with pyg-lib share, and the script that runs pyg-lib's side.

The script runs in another Python, so this file must import nothing of tkernels. It reads requests as lines of JSON,
and answers each with one line. A string is the path of a saved job to prepare. A list asks for a turn at that job.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

# The inputs of a contest: its `kind`, which is "sample", "build", "epoch" or "typed", and that kind's arguments.
# It is a plain dict, so that the other Python can load it.
ContestJob = dict[str, Any]
# One side's work. It takes the number of the call, and returns a turn's `exact_count` and `size`.
Task = Callable[[int], tuple[int, int]]


class Turn(NamedTuple):
    """One timed call, with two counts that show whether both sides did the same work."""

    cpu_us: float
    # A count that does not depend on random draws, such as the edges of the first hop. It must be equal on both sides.
    exact_count: int
    # The number of edges in the result. It need only be about the same on both sides.
    size: int

    @property
    def counts(self) -> list[int]:
        return [self.exact_count, self.size]


def take_turn(task: Task, turn: int, warms_up: bool) -> Turn:
    """Time one call. The warm-up has a number of its own, so that it does not load the timed call's edges."""
    if warms_up:  # The other side has just filled the caches with its own data.
        task(2 * turn)
    start = time.process_time()
    exact_count, size = task(2 * turn + 1)
    return Turn((time.process_time() - start) * 1e6, exact_count, size)


def epoch_task(loader_class: Callable[..., Iterable[Any]], job: ContestJob) -> Task:
    """Return a task that runs one epoch of a neighbour loader, which may be ours or PyG's."""
    from torch_geometric.data import Data

    data = Data(x=torch.ones(job["nodes"], job["features"]), edge_index=job["edge_index"])
    loader = loader_class(data, job["fanouts"], input_nodes=job["seeds"], batch_size=job["batch_size"], shuffle=True)

    def epoch(_: int) -> tuple[int, int]:
        sizes = [(batch.batch_size, batch.num_edges) for batch in loader]
        return sum(seeds for seeds, _ in sizes), sum(edges for _, edges in sizes)

    return epoch


class TypedTasks:
    """Makes the tasks of the typed contests, which all sample one database.

    Only the first job carries the database. The tasks share two samplers, one with times and one without, so that the
    graph is indexed only twice. Making a task reconfigures its sampler, so only the newest task may be run.
    """

    def __init__(self) -> None:
        self._samplers: dict[bool, Any] = {}

    def task(self, loader_class: Callable[..., Any], job: ContestJob) -> Task:
        if job["database"] is not None:
            self._load(job["database"], job["features"])

        is_timed = job["strategy"] is not None
        if is_timed:
            users = self._users
            time_options = {"time_attr": "time", "input_time": self._user_times}
        else:
            users = self._users.unique()
            time_options = {}
        loader = loader_class(
            self._data, job["fanouts"], ("user", users), neighbor_sampler=self._samplers.get(is_timed), **time_options
        )
        sampler = self._samplers[is_timed] = loader.node_sampler
        sampler.num_neighbors = job["fanouts"]
        sampler.temporal_strategy = job["strategy"] or "uniform"

        batch_size = job["batch_size"]
        seeds = list(range(len(users)))

        def sample(call: int) -> tuple[int, int]:
            first = call * batch_size % max(len(seeds) - batch_size, 1)
            out = sampler.sample_from_nodes(loader.input_data[seeds[first : first + batch_size]])
            if job["whole_batch"]:
                loader.filter_fn(out)  # This gathers the features.
            edges_by_type = out.num_sampled_edges.values()
            return sum([per_hop[0] for per_hop in edges_by_type]), sum(map(sum, edges_by_type))

        return sample

    def _load(self, database: tuple[Any, ...], features: int) -> None:
        from torch_geometric.data import HeteroData

        rows, times, edges, self._users, self._user_times = database
        self._data = HeteroData({name: {"edge_index": edge_index} for name, edge_index in edges.items()})
        for table, count in rows.items():
            self._data[table].x = torch.ones(count, features)
            self._data[table].time = times.get(table)


# The rest runs only in pyg-lib's process.


def _pyg_libs_task(job: ContestJob, typed: TypedTasks) -> Task:
    import pyg_lib
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.sampler.utils import to_csc

    def sample(call: int) -> tuple[int, int]:
        time_options = {}
        if job["seed_time"] is not None:
            time_options = {"edge_time": job["edge_time"], "seed_time": job["seed_time"], "disjoint": True}
        *_, edges_per_hop = pyg_lib.sampler.neighbor_sample(
            job["colptr"], job["row"], job["batches"][call], job["fanouts"], csc=True, **time_options
        )
        return edges_per_hop[0], sum(edges_per_hop)

    def build(_: int) -> tuple[int, int]:
        colptr, row, _ = to_csc(Data(edge_index=job["edge_index"], num_nodes=job["nodes"]))
        return int(colptr[job["nodes"] // 2]), len(row)

    if job["kind"] == "typed":
        return typed.task(NeighborLoader, job)
    if job["kind"] == "epoch":
        return epoch_task(NeighborLoader, job)
    return sample if job["kind"] == "sample" else build


def _answer(value: object) -> None:
    print(json.dumps(value), flush=True)


def _serve() -> None:
    import pyg_lib

    torch.set_num_threads(1)
    _answer(f"pyg-lib {pyg_lib.__version__} on torch {torch.__version__}")
    typed = TypedTasks()
    for request in map(json.loads, sys.stdin):
        if isinstance(request, str):
            task = _pyg_libs_task(torch.load(request, weights_only=True), typed)
            _answer(None)
        else:
            turn, warms_up = request
            _answer(take_turn(task, turn, warms_up))


if __name__ == "__main__":
    _serve()
