"""What both sides of the comparison share. Run as a script it is pyg-lib's side, and so imports nothing of tkernels.

The script answers each line of JSON with one: a path prepares the job saved there, and a list takes a turn at it.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

# A `kind`, which is "sample", "build", "epoch" or "typed", and its arguments.
Job = dict[str, Any]
# From the number of a call to a count that both sides must agree on, and one that they need only be near.
Task = Callable[[int], tuple[int, int]]


def take_turn(task: Task, turn: int, warms_up: bool) -> list[Any]:
    """Microseconds of CPU time, and the task's counts."""
    if warms_up:  # The other side has had the caches.
        task(2 * turn)
    start = time.process_time()
    counts = task(2 * turn + 1)
    return [(time.process_time() - start) * 1e6, *counts]


def epoch_task(loader_class: Callable[..., Iterable[Any]], job: Job) -> Task:
    from torch_geometric.data import Data

    data = Data(x=torch.ones(job["nodes"], job["features"]), edge_index=job["edge_index"])
    loader = loader_class(data, job["fanouts"], input_nodes=job["seeds"], batch_size=job["batch_size"], shuffle=True)

    def epoch(_: int) -> tuple[int, int]:
        sizes = [(batch.batch_size, batch.num_edges) for batch in loader]
        return sum(seeds for seeds, _ in sizes), sum(edges for _, edges in sizes)

    return epoch


class TypedTasks:
    """Loaders on one database, which only the first job holds. They share an index with times, and one without."""

    def __init__(self) -> None:
        self.samplers: dict[bool, Any] = {}

    def task(self, loader_class: Callable[..., Any], job: Job) -> Task:
        from torch_geometric.data import HeteroData

        if job["database"] is not None:
            rows, times, edges, self.users, self.user_times = job["database"]
            self.data = HeteroData({name: {"edge_index": edge_index} for name, edge_index in edges.items()})
            for table, count in rows.items():
                self.data[table].x, self.data[table].time = torch.ones(count, job["features"]), times.get(table)
        size, is_timed = job["batch_size"], job["strategy"] is not None
        users, timing = (
            (self.users, {"time_attr": "time", "input_time": self.user_times})
            if is_timed
            else (self.users.unique(), {})
        )
        loader = loader_class(
            self.data, job["fanouts"], ("user", users), neighbor_sampler=self.samplers.get(is_timed), **timing
        )
        sampler = self.samplers[is_timed] = loader.node_sampler
        sampler.num_neighbors, sampler.temporal_strategy = job["fanouts"], job["strategy"] or "uniform"
        seeds = list(range(len(users)))

        def sample(call: int) -> tuple[int, int]:
            first = call * size % max(len(seeds) - size, 1)
            out = sampler.sample_from_nodes(loader.input_data[seeds[first : first + size]])
            if job["whole_batch"]:
                loader.filter_fn(out)
            per_hop = out.num_sampled_edges.values()
            return sum([edges[0] for edges in per_hop]), sum(map(sum, per_hop))

        return sample


def _pyg_libs_task(job: Job, typed: TypedTasks) -> Task:
    import pyg_lib
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.sampler.utils import to_csc

    def sample(call: int) -> tuple[int, int]:
        times = job["seed_time"]
        timing = {} if times is None else {"edge_time": job["edge_time"], "seed_time": times, "disjoint": True}
        *_, edges_per_hop = pyg_lib.sampler.neighbor_sample(
            job["colptr"], job["row"], job["batches"][call], job["fanouts"], csc=True, **timing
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


def _serve() -> None:
    import pyg_lib

    torch.set_num_threads(1)
    print(json.dumps(f"pyg-lib {pyg_lib.__version__} on torch {torch.__version__}"), flush=True)
    typed = TypedTasks()
    for request in map(json.loads, sys.stdin):
        if isinstance(request, str):
            task, answer = _pyg_libs_task(torch.load(request, weights_only=True), typed), None
        else:
            answer = take_turn(task, *request)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
