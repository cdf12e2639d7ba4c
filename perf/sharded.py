"""Measures sharded tables: `torchrun --standalone --nproc-per-node 2 -m tkernels.perf.sharded`.

`gather_rows` is timed against torch's `embedding` on the same DTensor, which needs every rank's ids on every rank.
It is also timed against itself on a tenth of the rows, and so is a training step of a `ShardedEmbedding`. That shows
how little the time depends on the size of the table.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.profiler import ProfilerActivity, profile

from tkernels.distributed import ShardedEmbedding, gather_rows
from tkernels.ops.random_inputs import Draw
from tkernels.perf.measuring.checking import RivalCheck
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing
from tkernels.perf.units import counted, duration, size

# The names of the rivals.
EMBEDDING = "torch's embedding"
TENTH = "a tenth of the rows"
OPTIMIZERS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)

_NOTES = (
    "Each time is the median of the slowest rank.",
    "Our bytes sent are counted. Those of torch's embedding are the fewest that its collectives can send.",
)

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class TableSetup:
    """A table of `rows` x `width`, sharded by rows over `mesh`, in which each rank looks up `id_count` ids."""

    mesh: DeviceMesh
    rows: int
    width: int
    id_count: int

    @property
    def device(self) -> torch.device:
        return torch.device(self.mesh.device_type)

    @property
    def shapes(self) -> str:
        ranks = counted(self.mesh.size(), "rank")
        return f"[{self.rows:,}, {self.width}] float32 on {ranks}, {self.id_count:,} Zipf ids a rank"

    def tenth(self) -> "TableSetup":
        return replace(self, rows=max(self.rows // 10, 1))

    def table(self) -> DTensor:
        table = empty(self.rows, self.width, device_mesh=self.mesh, placements=[Shard(0)])
        table.to_local().uniform_(dist.get_rank(), dist.get_rank() + 1)
        return table

    def ids(self) -> Tensor:
        """Draw this rank's ids. All ranks agree on which rows are popular, and those lie in every shard."""
        by_popularity = torch.randperm(self.rows, generator=torch.Generator().manual_seed(0))
        draw = Draw(torch.device("cpu"), seed=dist.get_rank())
        return by_popularity[draw.skewed_indices(self.id_count, self.rows)].to(self.device)


# The two benchmarks. Every rank must run them, and every rank gets the same row.


def gather_row(problem: TableSetup, rounds: int) -> Row:
    """Time `gather_rows` and its rivals. The remarks give each rank's time, bytes sent and peak memory."""
    table, ids, tenth = problem.table(), problem.ids(), problem.tenth()
    calls = {
        AUTO: partial(gather_rows, table, ids),
        EMBEDDING: partial(torchs_embedding, table, ids),
        TENTH: partial(gather_rows, tenth.table(), tenth.ids()),
    }
    RivalCheck(calls[EMBEDDING]).assert_right(calls[AUTO]())
    timings = _time_in_turns(calls, problem.device, rounds)

    # An all-gather of the ids and a reduce-scatter of the rows cannot send less than this.
    result_bytes = problem.id_count * problem.width * table.itemsize
    sent = {EMBEDDING: (problem.mesh.size() - 1) * (ids.nbytes + result_bytes)}
    for name in (AUTO, TENTH):
        with counted_bytes() as exchanges:
            calls[name]()
        sent[name] = sum(exchanges)

    remarks = []
    for name, call in calls.items():
        label = "gather_rows" if name == AUTO else name
        peak = peak_bytes(call, problem.device)
        figures = f"{duration(timings[name].wall_us)}, {size(sent[name])} sent, {size(peak)} of peak memory"
        remarks += _from_every_rank(f"Rank {dist.get_rank()}, {label}: {figures}.")
    return _row("gather_rows", "gather_rows", problem, timings, remarks)


def training_row(problem: TableSetup, rounds: int, optimizer_class: Any) -> Row:
    """Time a training step of a `ShardedEmbedding`, against the same step on a tenth of the rows."""
    steps = {
        AUTO: _training_step(problem, optimizer_class),
        TENTH: _training_step(problem.tenth(), optimizer_class),
    }
    timings = _time_in_turns(steps, problem.device, rounds)
    name = f"A step of ShardedEmbedding with {optimizer_class.__name__}"
    return _row(name, "ShardedEmbedding", problem, timings, remarks=[])


def torchs_embedding(table: DTensor, ids: Tensor) -> Tensor:
    """Look up this rank's ids with torch's own ops on the DTensor."""
    mesh = table.device_mesh
    all_ids = DTensor.from_local(ids, mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
    all_rows: Any = torch.nn.functional.embedding(all_ids, table)
    own_rows = all_rows.redistribute(mesh, [Shard(0)]).to_local()
    result: Tensor = own_rows.wait() if hasattr(own_rows, "wait") else own_rows
    return result


def _training_step(problem: TableSetup, optimizer_class: Any) -> Callable[[], None]:
    table = ShardedEmbedding(problem.rows, problem.width, problem.mesh)
    ids = problem.ids()
    optimizer = optimizer_class(table.parameters(), lr=0.01)
    grad = torch.randn(problem.id_count, problem.width, device=ids.device)

    def step() -> None:
        optimizer.zero_grad()
        table(ids).backward(grad)
        optimizer.step()

    return step


def _row(name: str, op: str, problem: TableSetup, own_timings: dict[str, Timing], remarks: list[str]) -> Row:
    slowest = {}
    for call, timing in own_timings.items():
        slowest[call] = max(_from_every_rank(timing), key=lambda each: each.wall_us)
    return Row(
        name=name,
        op=op,
        group="standalone",
        shapes=problem.shapes,
        timings=slowest,
        standalone=Standalone(benchmark="sharded tables", clock="wall", remarks=remarks),
    )


def _from_every_rank(own: Value) -> list[Value]:
    by_rank = [own] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    return by_rank


# Measuring time, traffic and memory on one rank.


def _time_in_turns(calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, Timing]:
    times_us: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # A call inherits the caches and the heap of the one before it, so each follows itself.
            times_us[name].append(_wall_us(call, device))
    return {name: Timing.on_host(times) for name, times in times_us.items()}


def _wall_us(call: Callable[[], object], device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    dist.barrier()
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


@contextmanager
def counted_bytes() -> Iterator[list[int]]:
    """Yield a list, which gets the bytes that each `all_to_all_single` in the block sends to other ranks."""
    sent: list[int] = []
    exchange: Any = dist.all_to_all_single

    def counting(output: Tensor, input: Tensor, *splits: Sequence[int], group: Any) -> Any:
        if splits:
            input_splits = splits[1]
            kept_bytes = input_splits[dist.get_rank(group)] * input.itemsize
        else:
            kept_bytes = input.nbytes // group.size()
        sent.append(input.nbytes - kept_bytes)
        return exchange(output, input, *splits, group=group)

    with mock.patch.object(dist, "all_to_all_single", counting):
        yield sent


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most memory that torch holds during the call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    # On a CPU, add up the allocations and releases that the profiler saw.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def main() -> None:
    parser = standalone_parser(__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000, help="the rows of the whole table")
    parser.add_argument("--width", type=int, default=64, help="the floats in a row")
    parser.add_argument("--ids", type=int, default=100_000, help="the ids that each rank looks up")
    parser.add_argument("--rounds", type=int, default=15, help="how often each call is timed")
    options = parser.parse_args()
    if min(options.rows, options.width, options.ids, options.rounds) < 1:
        parser.error("--rows, --width, --ids and --rounds must be above 0")
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")

    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    problem = TableSetup(mesh=mesh, rows=options.rows, width=options.width, id_count=options.ids)
    rows = [gather_row(problem, options.rounds)]
    rows += [training_row(problem, options.rounds, optimizer_class) for optimizer_class in OPTIMIZERS]

    if dist.get_rank() == 0:
        results = Results.for_this_machine()
        results.notes += _NOTES
        report_rows(results, rows, options.out)
    dist.barrier()  # Without it, a thread of gloo's that is still freeing a tensor can abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
