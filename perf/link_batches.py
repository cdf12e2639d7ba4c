"""What `exclude_labels` adds to a batch of links, on one CPU thread: `python -m tkernels.perf.link_batches`."""

import statistics
from functools import partial

import torch
from torch_geometric.data import HeteroData

from tkernels.core.measuring.timers import time_on_cpu
from tkernels.perf.units import duration, factor
from tkernels.pyg import LinkNeighborLoader

BUYS, BOUGHT_BY = ("user", "buys", "item"), ("item", "rev_buys", "user")
USERS, ITEMS, FEATURES, FANOUTS, BATCH = 100_000, 20_000, 32, [10, 10], 512


def microseconds_a_batch(purchases: int, rounds: int) -> tuple[float, float]:
    """The medians without and with `exclude_labels`. A few items have most of the purchases."""
    links = torch.stack([torch.randint(USERS, (purchases,)), (torch.rand(purchases) ** 3 * ITEMS).long()])
    shop = HeteroData()
    shop["user"].x, shop["item"].x = torch.randn(USERS, FEATURES), torch.randn(ITEMS, FEATURES)
    shop[BUYS].edge_index, shop[BOUGHT_BY].edge_index = links, links.flip(0)
    loader = partial(LinkNeighborLoader, shop, FANOUTS, BUYS, neg_sampling="binary", batch_size=BATCH, shuffle=True)
    calls = {"without": iter(loader()).__next__, "with": iter(loader(exclude_labels=True)).__next__}
    without, excluding = (statistics.median(each.wall_us) for each in time_on_cpu(calls, rounds).values())
    return without, excluding


def main(purchases: int = 2_000_000, rounds: int = 101) -> None:
    without, excluding = microseconds_a_batch(purchases, rounds)
    print(f"{duration(without)} a batch, and {duration(excluding)} with exclude_labels: {factor(excluding / without)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    main()
