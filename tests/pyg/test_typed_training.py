"""A model of a relational database, trained through the loader."""

import pytest
import torch

import tkernels as tk

pytestmark = pytest.mark.ecosystem

USERS, ITEMS, ORDERS, SWITCH = 300, 20, 6000, 100


def shop(pyg):
    """Each user orders one kind of item until the time `SWITCH`, and one drawn anew from then on."""
    user, time = torch.randint(USERS, (ORDERS,)), torch.randint(2 * SWITCH, (ORDERS,))
    tastes = torch.randint(2, (2, USERS))
    item = 2 * torch.randint(ITEMS // 2, (ORDERS,)) + tastes[(time >= SWITCH).long(), user]
    data = pyg.data.HeteroData()
    data["user"].x, data["order"].x, data["order"].time = torch.ones(USERS, 2), torch.ones(ORDERS, 2), time
    data["item"].x = torch.eye(2).repeat(ITEMS // 2, 1)
    data["order", "by", "user"].edge_index = torch.stack([torch.arange(ORDERS), user])
    data["order", "of", "item"].edge_index = torch.stack([torch.arange(ORDERS), item])
    return pyg.transforms.ToUndirected()(data), tastes


@pytest.mark.filterwarnings("ignore")
def test_a_typed_temporal_model_learns_the_past_and_cannot_see_the_future():
    import torch_geometric as pyg

    torch.manual_seed(0)
    data, tastes = shop(pyg)
    model = pyg.nn.to_hetero(pyg.nn.GraphSAGE(2, 16, 2, out_channels=2), data.metadata())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def predictions(users, time):
        timing = {"time_attr": "time", "input_time": torch.full_like(users, time), "temporal_strategy": "last"}
        for batch in tk.pyg.NeighborLoader(data, [3, 3], ("user", users), batch_size=50, shuffle=True, **timing):
            assert (batch["order"].time <= time).all()
            seeds = batch["user"].n_id[: batch["user"].batch_size]
            yield model(batch.x_dict, batch.edge_index_dict)["user"][: len(seeds)], seeds

    for _ in range(8):
        for logits, users in predictions(torch.arange(200), SWITCH - 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, tastes[0, users]).backward()
            optimizer.step()

    def accuracy(time, truth):
        hits = [logits.argmax(1) == truth[users] for logits, users in predictions(torch.arange(200, USERS), time)]
        return torch.cat(hits).float().mean()

    assert accuracy(SWITCH - 1, tastes[0]) > 0.95
    assert accuracy(2 * SWITCH, tastes[1]) > 0.95
    assert accuracy(SWITCH - 1, tastes[1]) < 0.65
