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
_SEEDS_PER_BATCH = 256
_MOST_FEATURES_PER_BATCH = 2**25
_HIDDEN_WIDTH = 64

_FEWEST_LABELS = 10
_MOST_CLASSES = 1000
_MOST_HELD_OUT = 4096
# About this many rows are read to estimate the scale of each feature.
_ROWS_FOR_SCALES = 4096


class NoClasses(Exception):
    """The graph's labels cannot be used to train a classifier. The message says why."""


@dataclass(frozen=True)
class TrainingResult:
    """How well the model did on the nodes that were held out of training."""

    classes: int
    held_out: int
    accuracy: float
    # The accuracy of always guessing the commonest class among the training nodes.
    guessing_accuracy: float


class GraphSage(torch.nn.Module):
    """Two layers, each of which combines a node's row with the mean of its sampled neighbours' rows."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(2 * features, _HIDDEN_WIDTH)
        self.output = torch.nn.Linear(2 * _HIDDEN_WIDTH, classes)

    def forward(self, sample: Sample, rows: Tensor) -> Tensor:
        """The seeds' logits, given a row of inputs for each node of a two-hop sample."""
        # A sample's nodes and edges are in order of hop, so each layer works on a prefix of them.
        seeds, within_one_hop, _ = accumulate(sample.nodes_per_hop)
        first_hop_edges, all_edges = accumulate(sample.edges_per_hop)
        # `dst` is sorted, so the in-edges of node v run from offsets[v] to offsets[v + 1].
        offsets = tk.searchsorted(sample.dst, torch.arange(within_one_hop + 1, device=rows.device))

        def beside_neighbor_means(rows: Tensor, nodes: int, edges: int) -> Tensor:
            means = tk.gather_reduce(rows, sample.src[:edges], offsets[: nodes + 1], "mean")
            return tk.cat([rows[:nodes], means], dim=1)

        hidden = self.hidden(beside_neighbor_means(rows, within_one_hop, all_edges)).relu()
        logits: Tensor = self.output(beside_neighbor_means(hidden, seeds, first_hop_edges))
        return logits


def train(dataset: Dataset) -> TrainingResult:
    """Train on most of the labelled nodes, and test on the rest. It leaves torch's random generators as they were."""
    device = dataset.x.device
    nodes, classes = classes_of(dataset.y)
    nodes = nodes.to(device)
    classes = classes.to(device)
    class_count = int(classes.max()) + 1

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        input_width = dataset.x.shape[1] + 1  # The last column is the bucket of the degree.
        model = GraphSage(input_width, class_count).to(device)
        shuffled = torch.randperm(len(nodes)).to(device)

    # Both parts hold positions in `nodes` and `classes`.
    held_out, training = shuffled.tensor_split([min(len(nodes) // 5, _MOST_HELD_OUT)])
    batch_size = seeds_within(dataset, _SEEDS_PER_BATCH, _MOST_FEATURES_PER_BATCH)
    scales = _column_scales(dataset.x)

    def logits_for(batch: Tensor, random_seed: int) -> Tensor:
        sample, inputs = mini_batch(dataset, nodes[batch], random_seed)
        scaled = inputs.float().nan_to_num_(nan=0, posinf=0, neginf=0).div_(scales)
        logits: Tensor = model(sample, scaled)
        return logits

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = training.split(batch_size)
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits_for(batch, random_seed=step), classes[batch]).backward()
        optimizer.step()

    with torch.no_grad():
        predicted = [logits_for(batch, random_seed=STEPS).argmax(1) for batch in held_out.split(batch_size)]
    commonest_class = classes[training].bincount().argmax()
    return TrainingResult(
        classes=class_count,
        held_out=len(held_out),
        accuracy=_accuracy(torch.cat(predicted), classes[held_out]),
        guessing_accuracy=_accuracy(commonest_class, classes[held_out]),
    )


def classes_of(y: Tensor | None) -> tuple[Tensor, Tensor]:
    """The nodes that have a label, and their classes numbered from 0. A negative number or NaN is no label."""
    if y is None:
        raise NoClasses("the graph has no labels (an array y with one for each node)")
    if y.ndim == 2:
        y = _labels_from_one_hot(y)

    nodes = (y >= 0).nonzero()[:, 0]
    if y.is_floating_point() and y[nodes].frac().any():
        raise NoClasses("y holds fractions, not classes")
    if len(nodes) < _FEWEST_LABELS:
        raise NoClasses(f"fewer than {_FEWEST_LABELS} nodes have a label")

    distinct, classes = y[nodes].unique(return_inverse=True)
    if not 2 <= len(distinct) <= _MOST_CLASSES:
        raise NoClasses(f"y must have 2 to {_MOST_CLASSES:,} classes, but has {len(distinct):,}")
    return nodes, classes


def _labels_from_one_hot(y: Tensor) -> Tensor:
    """The column of each row's 1, or -1 for a row of zeros."""
    is_binary = ((y == 0) | (y == 1)).all()
    has_at_most_one = (y.sum(1) <= 1).all()
    if not (is_binary and has_at_most_one and y.shape[1] > 0):
        raise NoClasses("y has several labels for a node")
    return torch.where(y.any(1), y.argmax(1), -1)


def _column_scales(x: Tensor) -> Tensor:
    """About the largest magnitude in each input column. Dividing by these lets one learning rate suit any units."""
    stride = max(len(x) // _ROWS_FOR_SCALES, 1)
    rows = x[::stride].float().nan_to_num(nan=0, posinf=0, neginf=0)
    largest_degree_bucket = rows.new_tensor([len(DEGREE_BOUNDARIES)])
    largest = torch.cat([rows.abs().amax(0), largest_degree_bucket])
    return largest.masked_fill(largest == 0, 1)


def _accuracy(predicted: Tensor, classes: Tensor) -> float:
    return float((predicted == classes).float().mean())
