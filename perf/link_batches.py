"""Measures what `exclude_labels` adds to the time of a batch of links, on one CPU thread.

Run `python -m tkernels.perf.link_batches`.
"""

from functools import partial
from pathlib import Path

import torch
from torch_geometric.data import HeteroData

from tkernels.core.measuring.timers import time_on_cpu
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing
from tkernels.pyg import LinkNeighborLoader

BUYS = ("user", "buys", "item")
BOUGHT_BY = ("item", "rev_buys", "user")
USERS = 100_000
ITEMS = 20_000
FEATURES = 32
FANOUTS = [10, 10]
BATCH = 512


def _shop(purchases: int) -> HeteroData:
    """Return a graph of users and items, in which a few items have most of the purchases."""
    buyers = torch.randint(USERS, (purchases,))
    bought = (torch.rand(purchases) ** 3 * ITEMS).long()
    links = torch.stack([buyers, bought])

    shop = HeteroData()
    shop["user"].x = torch.randn(USERS, FEATURES)
    shop["item"].x = torch.randn(ITEMS, FEATURES)
    shop[BUYS].edge_index = links
    shop[BOUGHT_BY].edge_index = links.flip(0)
    return shop


def measure(purchases: int, rounds: int) -> Row:
    """Time a batch from a loader with `exclude_labels`, against one from the same loader without it."""
    loader = partial(
        LinkNeighborLoader, _shop(purchases), FANOUTS, BUYS, neg_sampling="binary", batch_size=BATCH, shuffle=True
    )
    next_batch = {
        "without exclude_labels": iter(loader()).__next__,
        AUTO: iter(loader(exclude_labels=True)).__next__,
    }
    return Row(
        name="A batch with exclude_labels",
        op="LinkNeighborLoader",
        group="standalone",
        shapes=f"{BATCH} links and as many negatives x {FANOUTS}; {purchases:,} purchases",
        timings={name: Timing.of(samples) for name, samples in time_on_cpu(next_batch, rounds).items()},
        standalone=Standalone(benchmark="excluded labels", clock="wall"),
    )


def main(purchases: int = 2_000_000, rounds: int = 101, out: Path | None = None) -> None:
    report_rows(Results.for_this_machine(on_cpu=True), [measure(purchases, rounds)], out)


if __name__ == "__main__":
    options = standalone_parser(__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    main(out=options.out)
