"""Mini-batch GraphSAGE. Apart from one import it is a plain PyG program, and it needs no pyg-lib.

    pip install ".[pyg]"
    python examples/graphsage.py [GRAPH.npz]

The file holds `edge_index` [2, E], `x` [N, F] and `y` [N]. Without one, a graph of noisy communities is made up.
"""

import sys

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from tkernels.pyg import NeighborLoader

FANOUTS = [10, 5]  # How many in-edges to sample for each node, in each hop.
BATCH = 256
EPOCHS = 5


def communities(nodes=3000, classes=6, degree=12):
    """A graph in which most edges join nodes of one class, and each node's features are a noisy hint of its class."""
    y = torch.arange(nodes) % classes
    dst = torch.arange(nodes).repeat_interleave(degree)
    same_class = torch.randint(nodes // classes, dst.shape) * classes + y[dst]
    stays_in_class = torch.rand(dst.shape) < 0.8
    src = torch.where(stays_in_class, same_class, torch.randint(nodes, dst.shape))
    x = torch.eye(classes, 32)[y] + torch.randn(nodes, 32)
    return Data(x=x, edge_index=torch.stack([src, dst]), y=y)


def load(path):
    with np.load(path) as arrays:
        return Data(
            x=torch.from_numpy(arrays["x"]).float(),
            edge_index=torch.from_numpy(arrays["edge_index"]),
            y=torch.from_numpy(arrays["y"]).long(),
        )


def predict(model, batch):
    """The logits and labels of the batch's seeds, which are its first nodes."""
    # Given the size of each hop, a layer skips the hops that are too far away to affect the seeds.
    logits = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    return logits[: batch.batch_size], batch.y[: batch.batch_size]


@torch.no_grad()
def count_correct(model, loader):
    correct = 0
    for batch in loader:
        logits, labels = predict(model, batch)
        correct += (logits.argmax(1) == labels).sum()
    return correct


def main(path=None):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = load(path) if path else communities()
    data = data.to(device)  # The loaders sample on the device that holds the edges.

    train_nodes, test_nodes = torch.randperm(data.num_nodes).tensor_split([data.num_nodes * 4 // 5])
    train_loader = NeighborLoader(data, FANOUTS, input_nodes=train_nodes, batch_size=BATCH, shuffle=True)
    all_neighbors = [-1] * len(FANOUTS)
    test_loader = NeighborLoader(data, all_neighbors, input_nodes=test_nodes, batch_size=BATCH)

    classes = int(data.y.max()) + 1
    model = GraphSAGE(data.num_features, hidden_channels=64, num_layers=len(FANOUTS), out_channels=classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(1, EPOCHS + 1):
        for batch in train_loader:
            optimizer.zero_grad()
            logits, labels = predict(model, batch)
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()

        accuracy = count_correct(model, test_loader) / len(test_nodes)
        print(f"epoch {epoch} on {device}: held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
