"""The job that the demo runs for each mini-batch: sample, gather, bucketize and concatenate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tkernels as tk
from tkernels.core.arguments import tensors_in
from tkernels.core.keys import dtype_name
from tkernels.ops.sampling.samples import Sample
from tkernels.perf.demo.graphs import Dataset
from tkernels.perf.rivals import sampling_baseline
from tkernels.perf.workloads.cases import Case

FANOUTS = [10, 5]
DEGREE_BOUNDARIES = [2**power for power in range(16)]
_MOST_NODES_A_SEED = 1 + 10 + 10 * 5

# Makes one call, given the step's name, our function, torch's and the arguments.
Caller = Callable[..., Any]


def seeds_within(dataset: Dataset, seeds: int, features: int) -> int:
    """`seeds`, or fewer if their batch could gather more than `features` numbers."""
    return min(seeds, max(features // (dataset.x.shape[1] * _MOST_NODES_A_SEED), 1))


def _inputs(dataset: Dataset, nodes: Tensor, call: Caller) -> Tensor:
    boundaries = dataset.degrees.new_tensor(DEGREE_BOUNDARIES)
    features = call("gather features", tk.index_select, torch.index_select, dataset.x, 0, nodes)
    degrees = call("gather degrees", tk.index_select, torch.index_select, dataset.degrees, 0, nodes)
    buckets = call("bucket degrees", tk.bucketize, torch.bucketize, degrees, boundaries)
    inputs: Tensor = call("join the columns", tk.cat, torch.cat, [features, buckets[:, None]], 1)
    return inputs


def mini_batch(dataset: Dataset, seeds: Tensor, random_seed: int) -> tuple[Sample, Tensor]:
    """The sample around `seeds`, and for each of its nodes a row: its features, then the bucket of its degree."""
    sample = tk.sample_neighbors(dataset.graph, seeds, FANOUTS, random_seed=random_seed)
    return sample, _inputs(dataset, sample.nodes, lambda step, ours, torchs, *args: ours(*args))


def calls_for(dataset: Dataset, seeds: Tensor, random_seed: int) -> list[Case]:
    """The calls of `mini_batch`, each beside torch's way to the same result.

    Each call's arguments are torch's results of those before it, so that a wrong kernel is reported alone and cannot
    derail the rest.
    """
    cases: list[Case] = []

    def call(step: str, ours: Callable[..., Any], torchs: Callable[..., Any], *args: Any) -> Any:
        shapes = ", ".join(f"{list(tensor.shape)} {dtype_name(tensor.dtype)}" for tensor in tensors_in(args))
        name = f"{dataset.name}: {step}"
        cases.append(Case(name=name, op=ours.__name__, shapes=shapes, function=ours, baseline=torchs, args=args))
        return torchs(*args)

    def sample_neighbors(seeds: Tensor) -> list[Any]:
        return list(tk.sample_neighbors(dataset.graph, seeds, FANOUTS, random_seed=random_seed)[:4])

    prepared = sampling_baseline.prepare(dataset.graph, len(seeds), FANOUTS, random_seed)
    composition = partial(sampling_baseline.sample_neighbors, prepared, seed_time=None)
    nodes, *_ = call("sample neighbours", sample_neighbors, composition, seeds)
    _inputs(dataset, nodes, call)
    return cases
