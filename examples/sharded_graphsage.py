"""GraphSAGE on features that are sharded over the ranks. Each rank samples its own batches, and DDP trains the model.

    pip install ".[pyg]"
    torchrun --standalone --nproc-per-node 2 examples/sharded_graphsage.py [GRAPH.npz]

The file holds `edge_index` [2, E], `x` [N, F] and `y` [N]. Without one, a graph of noisy communities is made up.
"""

import argparse
import itertools
import math
import os
import zipfile

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from tkernels.distributed import gather_rows
from tkernels.pyg import NeighborLoader

FANOUTS = [10, 5]  # How many in-edges to sample for each node, in each hop.
BATCH = 128


def own_rows(nodes):
    """The range of rows that `Shard(0)` gives this rank."""
    shard_size = math.ceil(nodes / dist.get_world_size())
    start = dist.get_rank() * shard_size
    return range(nodes)[start : start + shard_size]


def communities(nodes=3000, classes=6, degree=12):
    """The edges, the labels and this rank's features, for a graph in which most edges join nodes of one class."""
    y = torch.arange(nodes) % classes
    dst = torch.arange(nodes).repeat_interleave(degree)
    same_class = torch.randint(nodes // classes, dst.shape) * classes + y[dst]
    stays_in_class = torch.rand(dst.shape) < 0.8
    src = torch.where(stays_in_class, same_class, torch.randint(nodes, dst.shape))

    rows = own_rows(nodes)
    noise = torch.randn(len(rows), 32, generator=torch.Generator().manual_seed(dist.get_rank()))
    shard = torch.eye(classes, 32)[y[rows]] + noise
    return torch.stack([src, dst]), y, shard


def load(path):
    """The edges, the labels, and this rank's rows of `x`. The other rows are never held in memory."""
    with zipfile.ZipFile(path) as archive, archive.open("x.npy") as file:
        np.lib.format.read_magic(file)
        (nodes, width), is_column_major, dtype = np.lib.format.read_array_header_1_0(file)
        if is_column_major:
            raise ValueError(f"{path}: x is stored by columns; save numpy.ascontiguousarray(x)")

        rows = own_rows(nodes)
        row_bytes = width * dtype.itemsize
        file.seek(rows.start * row_bytes, os.SEEK_CUR)
        shard = np.frombuffer(file.read(len(rows) * row_bytes), dtype).reshape(-1, width).astype(np.float32)

    with np.load(path) as arrays:
        edge_index = torch.from_numpy(arrays["edge_index"]).long()
        y = torch.from_numpy(arrays["y"]).long()
    return edge_index, y, torch.from_numpy(shard)


def batches_in_step(graph, nodes, shuffle):
    """Each rank's number of batches, and this rank's batches padded with empty ones to the largest number.

    Every rank must take part in each collective, so one that runs out of nodes cannot stop early.
    """
    loader = []
    if len(nodes):
        loader = NeighborLoader(graph, FANOUTS, input_nodes=nodes, batch_size=BATCH, shuffle=shuffle)
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, len(loader))

    empty_batch = Data(n_id=graph.y[:0], y=graph.y[:0], edge_index=graph.edge_index[:, :0], batch_size=0)
    padding = [empty_batch] * (max(counts) - len(loader))
    return counts, itertools.chain(loader, padding)


def predict(model, features, batch):
    """The logits and labels of the batch's seeds, which are its first nodes."""
    x = gather_rows(features, batch.n_id)  # Fetches each row from the rank that holds it.
    logits = model(x, batch.edge_index)
    return logits[: batch.batch_size], batch.y[: batch.batch_size]


@torch.no_grad()
def count_correct(model, features, graph, nodes):
    """The number of right predictions on all ranks together. `nodes` are this rank's."""
    correct = torch.zeros((), device=graph.y.device)
    _, batches = batches_in_step(graph, nodes, shuffle=False)
    for batch in batches:
        logits, labels = predict(model, features, batch)
        correct += (logits.argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return correct


def main(path, epochs):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    rank = dist.get_rank()

    torch.manual_seed(0)  # All ranks make the same graph and the same split.
    edge_index, y, shard = load(path) if path else communities()
    nodes = len(y)
    width = shard.shape[1]
    graph = Data(edge_index=edge_index, y=y, num_nodes=nodes).to(device)
    features = DTensor.from_local(shard.to(device), mesh, [Shard(0)], shape=(nodes, width), stride=(width, 1))

    # Like a real partition, this one is uneven: rank r owns r + 1 shares of the nodes.
    shares = torch.arange(1.0, mesh.size() + 1)
    is_own = torch.multinomial(shares, nodes, replacement=True) == rank
    is_held_out = torch.rand(nodes) < 0.2
    train_nodes = (is_own & ~is_held_out).nonzero()[:, 0]
    test_nodes = (is_own & is_held_out).nonzero()[:, 0]

    sage = GraphSAGE(width, hidden_channels=64, num_layers=len(FANOUTS), out_channels=int(y.max()) + 1)
    model = torch.nn.parallel.DistributedDataParallel(sage.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)  # From here on, each rank draws its own samples.

    for epoch in range(1, epochs + 1):
        counts, batches = batches_in_step(graph, train_nodes, shuffle=True)
        for batch in batches:
            optimizer.zero_grad()
            logits, labels = predict(model, features, batch)
            # The loss is a sum, because the mean of an empty batch is NaN.
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / BATCH
            loss.backward()
            optimizer.step()

        accuracy = count_correct(model, features, graph, test_nodes) / is_held_out.sum()
        if rank == 0:
            print(f"epoch {epoch}, batches by rank: {counts}, held-out accuracy {accuracy:.3f}")

    dist.barrier()  # Without it, a thread of gloo's that is still freeing a tensor can abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", metavar="GRAPH.npz")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    main(options.path, options.epochs)
