"""A DLRM-style click model with sparse embedding tables.

    python examples/recommender.py
    torchrun --standalone --nproc-per-node 2 examples/recommender.py    # Each rank holds a part of every table.

It has three kinds of feature. A dense feature is a number. A one-hot feature picks one row of its table. A multi-hot
feature is a list of ids, whose rows are averaged.
"""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tkernels as tk

WIDTH = 8  # The length of every feature's vector.
BATCH = 512
EPOCHS = 3
USERS = 200
ITEMS = 50
TAGS = 100


def made_up_clicks(rows=16384):
    """Random features, and clicks that depend on them: `(dense, ids, lists, clicks)`.

    `dense` has three numbers a row, with NaN for a missing one. `ids` has a user and an item, as 64-bit hashes.
    `lists` has two multi-hot features, each as `(ids, offsets)`. Row r holds `ids[offsets[r]:offsets[r + 1]]`.
    """
    dense = torch.randn(rows, 3).exp()
    dense[torch.rand(rows, 3) < 0.1] = torch.nan
    users = torch.randint(USERS, (rows,))
    items = torch.randint(ITEMS, (rows,))
    logit = torch.randn(USERS)[users] + torch.randn(ITEMS)[items] + torch.where(dense[:, 0] > 1, 1.0, -1.0)

    lists = []
    for vocabulary, longest in ((ITEMS, 12), (TAGS, 4)):  # The items that the user saw before, and the item's tags.
        lengths = torch.randint(longest + 1, (rows,))
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        ids = torch.randint(vocabulary, (int(offsets[-1]),))
        effects = torch.randn(vocabulary, 1)
        logit += 3 * tk.gather_reduce(effects, ids, offsets, "mean").squeeze(1)
        lists.append((ids, offsets))

    hashes = torch.randint(-(2**62), 2**62, (USERS,))
    hashed_ids = torch.stack([hashes[users], hashes[items]], dim=1)
    clicks = torch.bernoulli((2 * logit).sigmoid())
    return dense, hashed_ids, lists, clicks


def encode(dense, ids):
    """Turn each column of numbers or ids into a one-hot feature. Return its table rows, and the tables' lengths."""
    # A number becomes the bucket of its decile. Repeated deciles merge, so the columns' boundaries may differ in
    # length. NaN sorts after infinity, so a last boundary of infinity gives missing values a bucket of their own.
    levels = torch.linspace(0.1, 0.9, 9, device=dense.device)
    infinity = dense.new_full((1,), torch.inf)
    boundaries = [tk.cat([column.nanquantile(levels).unique(), infinity]) for column in dense.t()]
    buckets = tk.bucketize_columns(dense, boundaries)
    lengths = [len(edges) + 1 for edges in boundaries]

    # A hashed id becomes its position among the distinct ids of its column.
    codes = []
    for column in ids.t():
        column_codes, vocabulary = tk.factorize(column)
        codes.append(column_codes)
        lengths.append(len(vocabulary))

    return tk.cat([buckets, tk.stack(codes, dim=1)], dim=1), lengths


class Tables(nn.Module):
    """Looks up a vector for each one-hot feature, and the mean vector of each multi-hot feature."""

    def __init__(self, one_hot_lengths, multi_hot_lengths):
        super().__init__()
        self.one_hot = nn.ParameterList([torch.randn(length, WIDTH) for length in one_hot_lengths])
        self.multi_hot = nn.ParameterList([torch.randn(length, WIDTH) for length in multi_hot_lengths])

    def forward(self, rows, ids, offsets):
        one_hot = tk.gather_cat(self.one_hot, rows, sparse=True)
        multi_hot = tk.gather_cat(self.multi_hot, ids, offsets=offsets, reduce="mean", sparse=True)
        return [one_hot, multi_hot]


class ShardedTables(nn.Module):
    """`Tables` over several ranks. All tables lie end to end in one, so that a batch needs only one lookup."""

    def __init__(self, one_hot_lengths, multi_hot_lengths, mesh):
        super().__init__()
        *self.starts, total = torch.tensor([0, *one_hot_lengths, *multi_hot_lengths]).cumsum(0).tolist()
        self.table = tk.distributed.ShardedEmbedding(total, WIDTH, mesh)

    def forward(self, rows, ids, offsets):
        features = [*rows.t(), *ids]
        shifted = [feature + start for feature, start in zip(features, self.starts, strict=True)]
        vectors = self.table(tk.cat(shifted)).split([len(feature) for feature in features])
        one_hot = vectors[: rows.shape[1]]
        listed = vectors[rows.shape[1] :]

        # The lists' vectors have been fetched in order, so pooling them needs only the indices 0, 1, 2 and so on.
        in_order = [torch.arange(len(each), device=each.device) for each in listed]
        multi_hot = tk.gather_cat(listed, in_order, offsets=offsets, reduce="mean")
        return [*one_hot, multi_hot]


class ClickModel(nn.Module):
    """Turns every feature into a vector. The top layers see those vectors, and the dot product of each pair."""

    def __init__(self, one_hot_lengths, multi_hot_lengths, mesh=None):
        super().__init__()
        if mesh is None:
            self.tables = Tables(one_hot_lengths, multi_hot_lengths)
        else:
            self.tables = ShardedTables(one_hot_lengths, multi_hot_lengths, mesh)
        for table in self.tables.parameters():
            table.detach().mul_(0.1)

        vectors = 1 + len(one_hot_lengths) + len(multi_hot_lengths)  # The dense features share the first.
        self.register_buffer("pairs", torch.triu_indices(vectors, vectors, offset=1))
        top_inputs = vectors * WIDTH + self.pairs.shape[1]
        self.bottom = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(top_inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, rows, ids, offsets):
        dense_vector = self.bottom(dense.nan_to_num().log1p())
        joined = tk.cat([dense_vector, *self.tables(rows, ids, offsets)], dim=1)
        vectors = joined.unflatten(1, (-1, WIDTH))
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(tk.cat([joined, dots], dim=1)).squeeze(1)


def batch(dense, rows, lists, clicks, start, size):
    """The model's arguments and the labels, for `size` rows of the data from `start` on."""
    stop = start + size
    batch_ids = []
    batch_offsets = []
    for ids, offsets in lists:
        bounds = offsets[start : stop + 1]
        batch_ids.append(ids[bounds[0] : bounds[-1]])
        batch_offsets.append(bounds - bounds[0])

    features = (dense[start:stop], rows[start:stop], batch_ids, batch_offsets)
    return features, clicks[start:stop]


def main():
    torch.manual_seed(0)  # All ranks make the same clicks.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    mesh = init_device_mesh(device, (ranks,)) if ranks > 1 else None

    dense, ids, lists, clicks = made_up_clicks()
    dense, ids, clicks = dense.to(device), ids.to(device), clicks.to(device)
    lists = [(values.to(device), offsets.to(device)) for values, offsets in lists]
    rows, lengths = encode(dense, ids)
    data = (dense, rows, lists, clicks)

    model = ClickModel(lengths, [ITEMS, TAGS], mesh).to(device)
    if mesh is not None:
        # DDP is for parameters that every rank has a copy of, so the sharded tables stay outside it.
        model.bottom = DistributedDataParallel(model.bottom)
        model.top = DistributedDataParallel(model.top)
    optimizers = [
        torch.optim.SparseAdam(model.tables.parameters(), lr=0.02),
        torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=0.01),
    ]

    # The first batch is held out. Each later batch is split among the ranks.
    test_features, test_clicks = batch(*data, start=0, size=BATCH)
    share = BATCH // ranks
    for epoch in range(1, EPOCHS + 1):
        for start in range(BATCH, len(clicks), BATCH):
            features, labels = batch(*data, start=start + rank * share, size=share)
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(*features), labels).backward()
            for optimizer in optimizers:
                optimizer.step()

        with torch.no_grad():
            predicted = model(*test_features) > 0
        accuracy = (predicted == test_clicks).float().mean()
        if rank == 0:
            print(f"epoch {epoch} on {ranks} x {device}: held-out accuracy {accuracy:.3f}")

    if mesh is not None:
        # Without a barrier, a thread of gloo's that is still freeing a tensor can abort the exit.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
