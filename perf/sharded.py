"""Benchmark sharded tables: `torchrun --standalone --nproc-per-node 2 -m tkernels.perf.sharded`.

The rival of `gather_rows` is torch's `embedding` on the same DTensor, which needs the ids of all ranks on each. That of
a training step on a `ShardedEmbedding` is the same step on a tenth of the rows.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.profiler import ProfilerActivity, profile

from tkernels.distributed import ShardedEmbedding, gather_rows
from tkernels.ops.random_inputs import Draw
from tkernels.perf.results import Results
from tkernels.perf.units import duration, factor, size
from tkernels.testing.comparing import assert_same

OURS, TORCH, TENTH = "gather_rows", "torch's embedding", "gather_rows, a tenth of the rows"
OPTIMIZERS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def torchs_embedding(table: DTensor, ids: Tensor) -> Tensor:
    mesh = table.device_mesh
    everyones = DTensor.from_local(ids, mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
    rows: Any = torch.nn.functional.embedding(everyones, table)
    own = rows.redistribute(mesh, [Shard(0)]).to_local()
    result: Tensor = own.wait() if hasattr(own, "wait") else own
    return result


@contextmanager
def counted_bytes() -> Iterator[list[int]]:
    """Yields a list of the bytes that each `all_to_all_single` in the block sends to other ranks."""
    sent: list[int] = []
    exchange: Any = dist.all_to_all_single

    def counting(output: Tensor, input: Tensor, *splits: Sequence[int], group: Any) -> Any:
        own = splits[1][dist.get_rank(group)] * input.itemsize if splits else input.nbytes // group.size()
        sent.append(input.nbytes - own)
        return exchange(output, input, *splits, group=group)

    with mock.patch.object(dist, "all_to_all_single", counting):
        yield sent


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that torch holds during the call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    dist.barrier()
    wait()
    start = time.perf_counter()
    call()
    wait()
    return (time.perf_counter() - start) * 1e6


def _medians(calls: Sequence[Callable[[], object]], device: torch.device, rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            call()  # A call inherits the caches and the heap of the one before it, so each follows itself.
            own.append(_microseconds(call, device))
    return list(map(statistics.median, times))


def _skewed_ids(mesh: DeviceMesh, rows: int, count: int) -> Tensor:
    """All ranks agree on which rows are popular, and those lie in every shard."""
    by_popularity = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return by_popularity[Draw(torch.device("cpu"), dist.get_rank()).skewed_indices(count, rows)].to(mesh.device_type)


def _table_and_ids(mesh: DeviceMesh, rows: int, width: int, count: int) -> tuple[DTensor, Tensor]:
    table = empty(rows, width, device_mesh=mesh, placements=[Shard(0)])
    table.to_local().uniform_(dist.get_rank(), dist.get_rank() + 1)
    return table, _skewed_ids(mesh, rows, count)


def measure(mesh: DeviceMesh, rows: int, width: int, count: int, rounds: int) -> dict[str, tuple[float, int, int]]:
    """This rank's median microseconds, bytes sent and peak bytes, for each rival."""
    table, ids = _table_and_ids(mesh, rows, width, count)
    calls = {
        OURS: partial(gather_rows, table, ids),
        TORCH: partial(torchs_embedding, table, ids),
        TENTH: partial(gather_rows, *_table_and_ids(mesh, max(rows // 10, 1), width, count)),
    }
    assert_same(calls[OURS](), calls[TORCH]())
    times = dict(zip(calls, _medians(list(calls.values()), table.device, rounds), strict=True))
    # An all-gather and a reduce-scatter cannot send less.
    sent = {TORCH: (mesh.size() - 1) * (ids.nbytes + count * width * table.itemsize)}
    for name in (OURS, TENTH):
        with counted_bytes() as each:
            calls[name]()
        sent[name] = sum(each)
    return {name: (times[name], sent[name], peak_bytes(calls[name], table.device)) for name in calls}


def _training_step(mesh: DeviceMesh, rows: int, width: int, count: int, kind: Any) -> Callable[[], None]:
    table, ids = ShardedEmbedding(rows, width, mesh), _skewed_ids(mesh, rows, count)
    optimizer, grad = kind(table.parameters(), lr=0.01), torch.randn(count, width, device=ids.device)

    def step() -> None:
        optimizer.zero_grad()
        table(ids).backward(grad)
        optimizer.step()

    return step


def measure_steps(mesh: DeviceMesh, rows: int, width: int, count: int, rounds: int, kind: Any) -> list[float]:
    """The slowest rank's median microseconds for a step with this kind of optimizer, on all the rows and on a tenth."""
    steps = [_training_step(mesh, each, width, count, kind) for each in (rows, max(rows // 10, 1))]
    medians = torch.tensor(_medians(steps, torch.device(mesh.device_type), rounds), device=mesh.device_type)
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return medians.tolist()


def _report(by_rank: Sequence[Any]) -> None:
    print(f"{'':34}{'rank':>5}{'time':>12}{'sent':>12}{'peak memory':>14}")
    for name in by_rank[0]:
        for rank, (us, sent, peak) in enumerate(figures[name] for figures in by_rank):
            print(f"{name:34}{rank:5}{duration(us):>12}{size(sent):>12}{size(peak):>14}")
    slowest = {name: max(figures[name][0] for figures in by_rank) for name in by_rank[0]}
    print("The bytes of torch's embedding are the fewest that its collectives can send; ours are counted.")
    print(f"Speed-up over torch: {factor(slowest[TORCH] / slowest[OURS])}")
    print(f"Time over that of a tenth of the rows: {factor(slowest[OURS] / slowest[TENTH])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 4_000_000), ("width", 64), ("ids", 100_000), ("rounds", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("--rows, --width, --ids and --rounds must be above 0")
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    by_rank: list[Any] = [None] * mesh.size()
    sizes = options.rows, options.width, options.ids, options.rounds
    dist.all_gather_object(by_rank, measure(mesh, *sizes))
    steps = {kind.__name__: measure_steps(mesh, *sizes, kind) for kind in OPTIMIZERS}
    if dist.get_rank() == 0:
        device = Results.for_this_machine().device
        print(f"{device}: [{options.rows:,}, {options.width}] float32, {options.ids:,} Zipf ids a rank")
        _report(by_rank)
        for name, (whole, tenth) in steps.items():
            over = f"{factor(whole / tenth)} that on a tenth of the rows ({duration(tenth)})"
            print(f"A step of ShardedEmbedding with {name}: {duration(whole)}, {over}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
