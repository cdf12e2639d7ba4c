"""A small GraphSAGE, trained on the demo's mini-batches to predict the graph's labels."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

import tkernels as tk
from tkernels.ops.sampling.samples import Sample
from tkernels.perf.demo.batches import DEGREE_BOUNDARIES, mini_batch, seeds_within
from tkernels.perf.demo.graphs import Dataset

STEPS = 60
_SEEDS, _FEATURES_A_BATCH, _HIDDEN = 256, 2**25, 64
_FEWEST_LABELS, _MOST_CLASSES, _MOST_HELD_OUT = 10, 1000, 4096
_ROWS_FOR_SCALES = 4096


class NoClasses(Exception):
    """The labels are not one class for each node. The message says why."""


@dataclass(frozen=True)
class Training:
    classes: int
    held_out: int
    accuracy: float
    # That of always guessing the commonest class of the training nodes.
    guessing_accuracy: float


class GraphSage(torch.nn.Module):
    """Two layers, each of which mixes a node's row with the mean of its sampled neighbours' rows."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [torch.nn.Linear(2 * features, _HIDDEN), torch.nn.Linear(2 * _HIDDEN, classes)]
        )

    def forward(self, sample: Sample, rows: Tensor) -> Tensor:
        """The seeds' logits. Nodes and edges are in order of hop, so each layer works on a shorter start of them."""
        nodes, edges = list(accumulate(sample.nodes_per_hop)), list(accumulate(sample.edges_per_hop))
        offsets = tk.searchsorted(sample.dst, torch.arange(nodes[-2] + 1, device=rows.device))
        for layer, hop in zip(self.layers, (1, 0), strict=True):
            means = tk.gather_reduce(rows, sample.src[: edges[hop]], offsets[: nodes[hop] + 1], "mean")
            rows = layer(tk.cat([rows[: nodes[hop]], means], 1))
            rows = rows.relu() if hop else rows
        return rows


def classes_of(y: Tensor | None) -> tuple[Tensor, Tensor]:
    """The nodes that have a label, and their classes numbered from 0. A negative number or NaN is no label."""
    if y is None:
        raise NoClasses("the graph has no labels (an array y with one for each node)")
    if y.ndim == 2:
        if not (((y == 0) | (y == 1)).all() and (y.sum(1) <= 1).all() and y.shape[1]):
            raise NoClasses("y has several labels for a node")
        y = torch.where(y.any(1), y.argmax(1), -1)
    nodes = (y >= 0).nonzero()[:, 0]
    if y.is_floating_point() and y[nodes].frac().any():
        raise NoClasses("y holds fractions, not classes")
    if len(nodes) < _FEWEST_LABELS:
        raise NoClasses(f"fewer than {_FEWEST_LABELS} nodes have a label")
    names, classes = y[nodes].unique(return_inverse=True)
    if not 2 <= len(names) <= _MOST_CLASSES:
        raise NoClasses(f"y must have 2 to {_MOST_CLASSES:,} classes, but has {len(names):,}")
    return nodes, classes


def _scales(x: Tensor) -> Tensor:
    """For each column of a batch, about its largest size, so that one learning rate suits any units."""
    rows = x[:: max(len(x) // _ROWS_FOR_SCALES, 1)].float().nan_to_num(0, 0, 0)
    largest = torch.cat([rows.abs().amax(0), rows.new_tensor([len(DEGREE_BOUNDARIES)])])
    return largest.masked_fill(largest == 0, 1)


def train(dataset: Dataset) -> Training:
    """Train on four fifths of the labelled nodes and test on the rest. It leaves torch's generators as they were."""
    device = dataset.x.device
    nodes, classes = (tensor.to(device) for tensor in classes_of(dataset.y))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = GraphSage(dataset.x.shape[1] + 1, int(classes.max()) + 1).to(device)
        order = torch.randperm(len(nodes)).to(device)
    held_out, training = order.tensor_split([min(len(nodes) // 5, _MOST_HELD_OUT)])
    scales, seeds = _scales(dataset.x), seeds_within(dataset, _SEEDS, _FEATURES_A_BATCH)

    def logits(chosen: Tensor, random_seed: int) -> Tensor:
        sample, inputs = mini_batch(dataset, nodes[chosen], random_seed)
        result: Tensor = model(sample, inputs.float().nan_to_num_(0, 0, 0).div_(scales))
        return result

    optimizer, batches = torch.optim.Adam(model.parameters(), lr=0.01), training.split(seeds)
    for step in range(STEPS):
        chosen = batches[step % len(batches)]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(chosen, step), classes[chosen]).backward()
        optimizer.step()
    with torch.no_grad():
        predicted = torch.cat([logits(chosen, STEPS).argmax(1) for chosen in held_out.split(seeds)])
    accuracy, guessing = (
        float((guess == classes[held_out]).float().mean())
        for guess in (predicted, classes[training].bincount().argmax())
    )
    return Training(int(classes.max()) + 1, len(held_out), accuracy, guessing)
