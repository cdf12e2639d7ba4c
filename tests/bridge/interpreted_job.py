"""A user's job under Triton's stock interpreter. `test_processes.py` runs it, and it prints each part that held."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from helpers.against_torch import assert_matches
from test_drop_in import SERVED

import tkernels as tk


def looked_up(seed):
    """A call by name, a plain call and a reindex, checked against Python."""
    ids = [seed % 5, 4, seed % 3]
    table, rows = torch.arange(10.0).view(5, 2), torch.tensor(ids)
    with tk.enabled() as summary:
        results = [tk.index_select(table, 0, rows), table[rows]]
    assert [result.tolist() for result in results] == [[table.tolist()[row] for row in ids]] * 2
    assert tk.reindex(rows[:1], rows[1:], torch.tensor([2]))[2].tolist() == list(dict.fromkeys(ids))
    return summary.served["index"]


def rank_main(rank, rendezvous):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1))
    with tk.enabled() as summary:
        tk.cat([model(torch.tensor([rank, 3]))] * 2).sum().backward()
        assert summary.served["index_select"] == 1
        assert model.module.weight.grad.view(-1).tolist() == [1, 1, 0, 2]
        sharded = DTensor.from_local(torch.full((1, 1), float(rank)), init_device_mesh("cpu", (2,)), [Shard(0)])
        with tk.backend("auto"):
            assert tk.cat([sharded, sharded], 1).full_tensor().tolist() == [[0, 0], [1, 1]]
    dist.barrier()  # Without it, a thread of gloo's that is still freeing a tensor can abort the exit.
    dist.destroy_process_group()


def main(rendezvous):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tk.enable()
        tk.disable()

    for case in SERVED:
        name, args, kwargs = case.values
        assert_matches(name, *args, **kwargs)
    print("results")

    for call in (lambda x, rows: tk.index_select(x, 1, rows), lambda x, rows: x[rows]):
        messages = []
        for backend in ("torch", "triton"):
            try:
                with tk.backend(backend), tk.enabled():
                    call(torch.ones(2, 2), torch.tensor([2]))
            except (IndexError, RuntimeError) as error:
                messages.append(repr(error))
        assert messages[0] == messages[1]
    print("errors")

    with tk.enabled() as summary, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(looked_up, range(12)))
    assert summary.served["index"] == 12
    print("threads")

    with tk.enabled():
        loader = torch.utils.data.DataLoader(
            range(4), batch_size=None, collate_fn=looked_up, num_workers=2, multiprocessing_context="fork"
        )
        assert list(loader) == [1] * 4
    print("workers")

    import torch._dynamo as _  # noqa: F401  Both ranks need it, so it is imported once.

    torch.multiprocessing.start_processes(rank_main, (rendezvous,), nprocs=2, start_method="fork")
    print("ranks")


if __name__ == "__main__":
    main(sys.argv[1])
