"""A DLRM-style click model with numeric, one-hot and multi-hot features, and sparse embedding tables.

python examples/recommender.py
torchrun --standalone --nproc-per-node 2 examples/recommender.py    # Each rank holds a part of every table.
"""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tkernels as tk

WIDTH, BATCH, EPOCHS = 8, 512, 3
USERS, ITEMS, TAGS = 200, 50, 100


def made_up_clicks(rows=16384):
    """Numbers with NaN for missing, 64-bit hashed ids, two lists of ids for each row, and a label made from them all.

    A list feature is `(ids, offsets)`: row r has `ids[offsets[r]:offsets[r + 1]]`, perhaps none.
    """
    dense = torch.randn(rows, 3).exp()
    dense[torch.rand(rows, 3) < 0.1] = torch.nan
    users, items = torch.randint(USERS, (rows,)), torch.randint(ITEMS, (rows,))
    logit = torch.randn(USERS)[users] + torch.randn(ITEMS)[items] + 2 * (dense[:, 0] > 1) - 1
    lists = []
    for vocabulary, longest in ((ITEMS, 12), (TAGS, 4)):  # The items that the user saw before, and the item's tags.
        offsets = nn.functional.pad(torch.randint(longest + 1, (rows,)).cumsum(0), (1, 0))
        ids = torch.randint(vocabulary, (int(offsets[-1]),))
        logit += 3 * tk.gather_reduce(torch.randn(vocabulary, 1), ids, offsets, "mean").squeeze(1)
        lists.append((ids, offsets))
    hashes = torch.randint(-(2**62), 2**62, (USERS,))
    return dense, torch.stack([hashes[users], hashes[items]], 1), lists, torch.bernoulli((2 * logit).sigmoid())


def encode(dense, ids):
    """For each one-hot feature, its row in that feature's table, and the tables' lengths."""
    # Repeated quantiles merge, so the columns' boundaries may differ in length. NaN gets the bucket after infinity.
    levels, infinity = torch.linspace(0.1, 0.9, 9, device=dense.device), dense.new_full((1,), torch.inf)
    boundaries = [tk.cat([column.nanquantile(levels).unique(), infinity]) for column in dense.t()]
    buckets = tk.bucketize_columns(dense, boundaries)
    codes, vocabularies = zip(*[tk.factorize(column) for column in ids.t()], strict=True)
    lengths = [len(edges) + 1 for edges in boundaries] + [len(vocabulary) for vocabulary in vocabularies]
    return tk.cat([buckets, tk.stack(codes, 1)], 1), lengths


class Tables(nn.Module):
    """A vector for each one-hot feature, then the mean vector of each list."""

    def __init__(self, one_hot_lengths, multi_hot_lengths):
        super().__init__()
        self.one_hot = nn.ParameterList([torch.randn(length, WIDTH) for length in one_hot_lengths])
        self.multi_hot = nn.ParameterList([torch.randn(length, WIDTH) for length in multi_hot_lengths])

    def forward(self, rows, ids, offsets):
        one_hot = tk.gather_cat(self.one_hot, rows, sparse=True)
        return [one_hot, tk.gather_cat(self.multi_hot, ids, offsets=offsets, reduce="mean", sparse=True)]


class ShardedTables(nn.Module):
    """The same over several ranks. The tables lie end to end in one, so that a batch needs one exchange."""

    def __init__(self, one_hot_lengths, multi_hot_lengths, mesh):
        super().__init__()
        *self.starts, total = torch.tensor([0, *one_hot_lengths, *multi_hot_lengths]).cumsum(0).tolist()
        self.table = tk.distributed.ShardedEmbedding(total, WIDTH, mesh)

    def forward(self, rows, ids, offsets):
        picks = [each + start for each, start in zip([*rows.t(), *ids], self.starts, strict=True)]
        vectors = self.table(tk.cat(picks)).split([len(each) for each in picks])
        one_hot, lists = vectors[: rows.shape[1]], vectors[rows.shape[1] :]
        in_order = [torch.arange(len(each), device=each.device) for each in lists]
        return [*one_hot, tk.gather_cat(lists, in_order, offsets=offsets, reduce="mean")]


class ClickModel(nn.Module):
    """Every feature becomes a vector. The top layers see the vectors and the dot product of each pair."""

    def __init__(self, one_hot_lengths, multi_hot_lengths, mesh=None):
        super().__init__()
        lengths = one_hot_lengths, multi_hot_lengths
        self.tables = Tables(*lengths) if mesh is None else ShardedTables(*lengths, mesh)
        for table in self.tables.parameters():
            table.detach().mul_(0.1)
        vectors = 1 + len(one_hot_lengths) + len(multi_hot_lengths)
        self.register_buffer("pairs", torch.triu_indices(vectors, vectors, 1))
        self.bottom = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(vectors * WIDTH + self.pairs.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, rows, ids, offsets):
        joined = tk.cat([self.bottom(dense.nan_to_num().log1p()), *self.tables(rows, ids, offsets)], 1)
        vectors = joined.unflatten(1, (-1, WIDTH))
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(tk.cat([joined, dots], 1)).squeeze(1)


def batch(dense, rows, lists, clicks, start, size):
    own = slice(start, start + size)
    bounds = [offsets[start : start + size + 1] for _, offsets in lists]
    ids = [ids[offsets[0] : offsets[-1]] for (ids, _), offsets in zip(lists, bounds, strict=True)]
    return (dense[own], rows[own], ids, [offsets - offsets[0] for offsets in bounds]), clicks[own]


def main():
    torch.manual_seed(0)  # All ranks make the same clicks.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    mesh = init_device_mesh(device, (ranks,)) if ranks > 1 else None
    dense, ids, lists, clicks = made_up_clicks()
    dense, ids, clicks = dense.to(device), ids.to(device), clicks.to(device)
    lists = [(values.to(device), offsets.to(device)) for values, offsets in lists]
    rows, lengths = encode(dense, ids)
    model = ClickModel(lengths, [ITEMS, TAGS], mesh).to(device)
    if mesh is not None:  # The tables stay outside DDP, which is for what every rank has a copy of.
        model.bottom, model.top = DistributedDataParallel(model.bottom), DistributedDataParallel(model.top)
    optimizers = [
        torch.optim.SparseAdam(model.tables.parameters(), lr=0.02),
        torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=0.01),
    ]
    # The first batch is held out. Each rank trains on its share of every other.
    data, share = (dense, rows, lists, clicks), BATCH // ranks
    test_features, test_clicks = batch(*data, 0, BATCH)
    for epoch in range(1, EPOCHS + 1):
        for start in range(BATCH, len(clicks), BATCH):
            features, labels = batch(*data, start + rank * share, share)
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(*features), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
        with torch.no_grad():
            accuracy = ((model(*test_features) > 0) == test_clicks).float().mean()
        if rank == 0:
            print(f"epoch {epoch} on {ranks} x {device}: held-out accuracy {accuracy:.3f}")
    if mesh is not None:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
