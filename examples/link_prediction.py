"""Link prediction with GraphSAGE over learned node embeddings, on `tkernels.pyg.LinkNeighborLoader`.

    pip install ".[pyg]"
    python examples/link_prediction.py [GRAPH.npz]

The file holds `edge_index` [2, E], taken as undirected. Without one, a ring of close neighbours is made up.
"""

import sys

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

from tkernels.pyg import LinkNeighborLoader

FANOUTS, BATCH, EPOCHS, WIDTH = [10, 5], 512, 2, 32


def ring(nodes=2000, degree=150):
    src = torch.arange(nodes).repeat_interleave(degree)
    return torch.stack([src, (src + torch.randint(1, degree, src.shape)) % nodes])


def area_under_curve(scores, labels):
    """The chance that a true link scores above a false one."""
    false_scores = scores[labels == 0].sort().values
    return torch.searchsorted(false_scores, scores[labels == 1]).float().mean() / len(false_scores)


def main(path=None):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    edges = torch.from_numpy(np.load(path)["edge_index"]).long() if path else ring()
    links, nodes = edges.sort(0).values.unique(dim=1), int(edges.max()) + 1
    links = links[:, torch.randperm(links.shape[1])]
    test, train = links.tensor_split([links.shape[1] // 50], dim=1)

    def loader(known, predicted, **options):
        data = Data(edge_index=to_undirected(known), num_nodes=nodes).to(device)
        return LinkNeighborLoader(data, FANOUTS, predicted, neg_sampling="binary", batch_size=BATCH, **options)

    # A link that is predicted must not carry messages too, or the model would only learn to look it up.
    train_loader = loader(train, train[:, : train.shape[1] // 5], exclude_labels=True, shuffle=True)
    # The two should agree: the test links hidden batch by batch, and removed from the graph beforehand.
    test_loaders = loader(links, test, exclude_labels=True), loader(train, test)
    embedding, sage = torch.nn.Embedding(nodes, WIDTH), GraphSAGE(WIDTH, WIDTH, len(FANOUTS))
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embedding, sage]).to(device).parameters(), lr=0.01)

    def predict(batch):
        src, dst = sage(embedding(batch.n_id), batch.edge_index)[batch.edge_label_index]
        return (src * dst).sum(1), batch.edge_label

    def evaluate(batches):
        return area_under_curve(*map(torch.cat, zip(*map(predict, batches), strict=True)))

    for epoch in range(1, EPOCHS + 1):
        for batch in train_loader:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(*predict(batch)).backward()
            optimizer.step()
        with torch.no_grad():
            hidden, removed = map(evaluate, test_loaders)
        print(f"epoch {epoch} on {device}: held-out AUC with the links hidden {hidden:.3f}, and removed {removed:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
