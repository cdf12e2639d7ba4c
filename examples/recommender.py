"""A DLRM-style click model with sparse embedding tables, trained side by side with the same model in plain torch.

    python examples/recommender.py
    torchrun --standalone --nproc-per-node 2 examples/recommender.py    # Each rank holds a part of every table.

It has three kinds of feature. A dense feature is a number. A one-hot feature picks one row of its table. A multi-hot
feature is a list of ids, whose rows are averaged.
"""

import os
import statistics
import time

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tkernels as tk

WIDTH = 32  # The length of every feature's vector.
BATCH = 2048
USERS = 200
ITEMS = 50
TAGS = 100
# Besides the user and the item, a click has this many other ids, such as a site or a device.
CONTEXTS = 19
CONTEXT_IDS = 200_000


def made_up_clicks(rows=65536):
    """Random features, and clicks that depend on them: `(dense, ids, lists, clicks)`.

    `dense` has three numbers a row, with NaN for a missing one. `ids` has a user, an item and the contexts, as 64-bit
    hashes. `lists` has two multi-hot features, each as `(ids, offsets)`. Row r holds `ids[offsets[r]:offsets[r + 1]]`.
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

    contexts = (torch.rand(rows, CONTEXTS) ** 3 * CONTEXT_IDS).long()  # A few are frequent, and most are rare.
    hashes = torch.randint(-(2**62), 2**62, (CONTEXT_IDS,))
    hashed_ids = hashes[torch.column_stack([users, items, contexts])]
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
        lengths = [*one_hot_lengths, *multi_hot_lengths]
        self.weights = nn.ParameterList([torch.randn(length, WIDTH) for length in lengths])

    def forward(self, rows, ids, offsets):
        one_hot = rows.unbind(1)
        offsets = [None] * len(one_hot) + [*offsets]
        return [tk.gather_cat(self.weights, [*one_hot, *ids], offsets=offsets, reduce="mean", sparse=True)]


class TorchTables(Tables):
    """`Tables` in plain torch."""

    def forward(self, rows, ids, offsets):
        tables = [*self.weights]
        one_hot = zip(rows.unbind(1), tables[: rows.shape[1]], strict=True)
        multi_hot = zip(ids, tables[rows.shape[1] :], offsets, strict=True)
        return [
            *[nn.functional.embedding(*lookup, sparse=True) for lookup in one_hot],
            *[nn.functional.embedding_bag(*lookup, sparse=True, include_last_offset=True) for lookup in multi_hot],
        ]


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

    def __init__(self, tables, features):
        super().__init__()
        self.tables = tables
        for table in self.tables.parameters():
            table.detach().mul_(0.01)

        vectors = 1 + features  # The dense features share the first.
        top_inputs = vectors * WIDTH + vectors**2
        self.bottom = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(top_inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, rows, ids, offsets):
        dense_vector = self.bottom(dense.nan_to_num().log1p())
        joined = torch.cat([dense_vector, *self.tables(rows, ids, offsets)], dim=1)
        vectors = joined.unflatten(1, (-1, WIDTH))
        dots = (vectors @ vectors.mT).flatten(1)
        return self.top(torch.cat([joined, dots], dim=1)).squeeze(1)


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


class Trainer:
    """A model with its optimizers. Every trainer starts from the same weights."""

    def __init__(self, lengths, device, mesh, *, in_plain_torch):
        torch.manual_seed(1)
        if mesh is not None:  # torch has no sharded table with sparse gradients, so then only the optimizers differ.
            tables = ShardedTables(lengths, [ITEMS, TAGS], mesh)
        else:
            tables = (TorchTables if in_plain_torch else Tables)(lengths, [ITEMS, TAGS])
        self.model = model = ClickModel(tables, features=len(lengths) + 2).to(device)
        if mesh is not None:
            # DDP is for parameters that every rank has a copy of, so the sharded tables stay outside it.
            model.bottom = DistributedDataParallel(model.bottom)
            model.top = DistributedDataParallel(model.top)

        sparse_adam = torch.optim.SparseAdam if in_plain_torch else tk.optim.SparseAdam
        # With the default `eps`, mere rounding would decide the direction of a step for a gradient near zero.
        self.optimizers = [
            sparse_adam(tables.parameters(), lr=0.01, eps=1e-5),
            torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=0.01, eps=1e-5),
        ]
        self.losses = []
        self.seconds = []

    def step(self, features, labels):
        began = time.perf_counter()
        self.model.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(self.model(*features), labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        self.losses.append(loss.item())  # On a GPU, this waits for the step to end.
        self.seconds.append(time.perf_counter() - began)

    def report(self, test_features, test_clicks):
        with torch.no_grad():
            accuracy = ((self.model(*test_features) > 0) == test_clicks).float().mean()
        milliseconds = 1e3 * statistics.median(self.seconds)
        loss = statistics.mean(self.losses)
        return f"{milliseconds:5.1f} ms a step, mean loss {loss:.4f}, held-out accuracy {accuracy:.3f}"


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

    trainers = {
        "torch": Trainer(lengths, device, mesh, in_plain_torch=True),
        "tkernels": Trainer(lengths, device, mesh, in_plain_torch=False),
    }

    # The first batch is held out. Each later batch is split among the ranks.
    share = BATCH // ranks
    for start in range(BATCH, len(clicks), BATCH):
        for trainer in trainers.values():
            trainer.step(*batch(*data, start=start + rank * share, size=share))

    for name, trainer in trainers.items():
        report = trainer.report(*batch(*data, start=0, size=BATCH))
        if rank == 0:
            print(f"{name:>8} on {ranks} x {device}: {report}")

    if mesh is not None:
        # Without a barrier, a thread of gloo's that is still freeing a tensor can abort the exit.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
