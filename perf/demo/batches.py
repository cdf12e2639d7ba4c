"""The work that the demo does for each mini-batch: sample, gather, bucketize and concatenate.

`mini_batch` runs these steps for training. `calls_for` lists the same steps, so that each can be checked and timed.
"""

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
# The seed itself, its neighbours, and theirs.
_MOST_NODES_PER_SEED = 1 + FANOUTS[0] + FANOUTS[0] * FANOUTS[1]

# Runs one step and returns its result. It takes the step's name, our function, torch's function and the arguments.
StepRunner = Callable[..., Any]


def mini_batch(dataset: Dataset, seeds: Tensor, random_seed: int) -> tuple[Sample, Tensor]:
    """Sample around `seeds`, and return the sample with the model's input for each of its nodes."""
    sample = tk.sample_neighbors(dataset.graph, seeds, FANOUTS, random_seed=random_seed)
    return sample, _model_inputs(dataset, sample.nodes, _run_ours)


def calls_for(dataset: Dataset, seeds: Tensor, random_seed: int) -> list[Case]:
    """The calls that `mini_batch` makes, each paired with torch's way to the same result.

    Each call's arguments come from torch's results for the calls before it. So a wrong kernel fails only its own step.
    """
    cases: list[Case] = []

    def record_step(step: str, ours: Callable[..., Any], baseline: Callable[..., Any], *args: Any) -> Any:
        shapes = ", ".join(f"{list(tensor.shape)} {dtype_name(tensor.dtype)}" for tensor in tensors_in(args))
        name = f"{dataset.name}: {step}"
        cases.append(Case(name=name, op=ours.__name__, shapes=shapes, function=ours, baseline=baseline, args=args))
        return baseline(*args)

    # This function has the op's name because `record_step` takes the name from it.
    def sample_neighbors(seeds: Tensor) -> list[Any]:
        sample = tk.sample_neighbors(dataset.graph, seeds, FANOUTS, random_seed=random_seed)
        return [sample.nodes, sample.src, sample.dst, sample.edges]

    prepared = sampling_baseline.prepare(dataset.graph, len(seeds), FANOUTS, random_seed)
    sample_with_torch = partial(sampling_baseline.sample_neighbors, prepared, seed_time=None)
    nodes, *_ = record_step("sample neighbours", sample_neighbors, sample_with_torch, seeds)
    _model_inputs(dataset, nodes, record_step)
    return cases


def step_name(call_name: str) -> str:
    """The name of a call from `calls_for`, without its dataset's name."""
    return call_name.rpartition(": ")[2]


def seeds_within(dataset: Dataset, seeds: int, features: int) -> int:
    """How many seeds a batch gets: `seeds`, or fewer if it could otherwise gather more than `features` values."""
    features_per_seed = dataset.x.shape[1] * _MOST_NODES_PER_SEED
    affordable = max(features // features_per_seed, 1)
    return min(seeds, affordable)


def _model_inputs(dataset: Dataset, nodes: Tensor, run_step: StepRunner) -> Tensor:
    """A row for each node: its features, and then the bucket of its degree."""
    boundaries = dataset.degrees.new_tensor(DEGREE_BOUNDARIES)
    features = run_step("gather features", tk.index_select, torch.index_select, dataset.x, 0, nodes)
    degrees = run_step("gather degrees", tk.index_select, torch.index_select, dataset.degrees, 0, nodes)
    buckets = run_step("bucket degrees", tk.bucketize, torch.bucketize, degrees, boundaries)
    inputs: Tensor = run_step("join the columns", tk.cat, torch.cat, [features, buckets[:, None]], 1)
    return inputs


def _run_ours(step: str, ours: Callable[..., Any], baseline: Callable[..., Any], *args: Any) -> Any:
    return ours(*args)
