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

FANOUTS = [10, 5]  # How many in-edges to sample for each node, in each hop.
BATCH = 512
EPOCHS = 2
WIDTH = 32


def ring(nodes=2000, degree=150):
    """Edges between nodes that lie close together on a circle."""
    src = torch.arange(nodes).repeat_interleave(degree)
    dst = (src + torch.randint(1, degree, src.shape)) % nodes
    return torch.stack([src, dst])


class LinkModel(torch.nn.Module):
    """Scores each link of a batch by the dot product of the vectors of its two ends."""

    def __init__(self, nodes):
        super().__init__()
        self.embedding = torch.nn.Embedding(nodes, WIDTH)
        self.sage = GraphSAGE(WIDTH, WIDTH, num_layers=len(FANOUTS))

    def forward(self, batch):
        vectors = self.sage(self.embedding(batch.n_id), batch.edge_index)
        src, dst = vectors[batch.edge_label_index]
        return (src * dst).sum(1)


@torch.no_grad()
def area_under_curve(model, loader):
    """The chance that a true link scores above a false one."""
    true_scores = []
    false_scores = []
    for batch in loader:
        scores = model(batch)
        true_scores.append(scores[batch.edge_label == 1])
        false_scores.append(scores[batch.edge_label == 0])

    ascending = torch.cat(false_scores).sort().values
    beaten = torch.searchsorted(ascending, torch.cat(true_scores))
    return beaten.float().mean() / len(ascending)


def main(path=None):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    edges = torch.from_numpy(np.load(path)["edge_index"]).long() if path else ring()
    nodes = int(edges.max()) + 1

    # Keep each undirected link once, and hold out one in fifty.
    links = edges.sort(0).values.unique(dim=1)
    links = links[:, torch.randperm(links.shape[1])]
    test_links, train_links = links.tensor_split([links.shape[1] // 50], dim=1)

    def loader(known, predicted, **options):
        data = Data(edge_index=to_undirected(known), num_nodes=nodes).to(device)
        return LinkNeighborLoader(data, FANOUTS, predicted, neg_sampling="binary", batch_size=BATCH, **options)

    # A link that is predicted must not carry messages too, or the model would only learn to look it up.
    supervised_links = train_links[:, : train_links.shape[1] // 5]
    train_loader = loader(known=train_links, predicted=supervised_links, exclude_labels=True, shuffle=True)

    # These two should give about the same score. The first hides the test links batch by batch, and the second
    # samples from a graph that never had them.
    hiding_loader = loader(known=links, predicted=test_links, exclude_labels=True)
    removing_loader = loader(known=train_links, predicted=test_links)

    model = LinkModel(nodes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(1, EPOCHS + 1):
        for batch in train_loader:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.edge_label).backward()
            optimizer.step()

        hidden = area_under_curve(model, hiding_loader)
        removed = area_under_curve(model, removing_loader)
        print(f"epoch {epoch} on {device}: held-out AUC with the links hidden {hidden:.3f}, and removed {removed:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
