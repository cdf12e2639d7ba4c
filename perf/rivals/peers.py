"""Adapters for peers, which are the rivals other than the case's baseline in eager torch.

A peer from another library is timed only where that library is installed.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

import tkernels as tk
from tkernels.perf.measuring.contenders import Contender
from tkernels.perf.workloads.cases import Case


def peers_of(case: Case, *, with_compile: bool) -> dict[str, Contender]:
    """Return the peers that can run the case, by name."""
    peers = {}
    if with_compile:
        torch.compiler.reset()
        peers["torch.compile"] = Contender(torch.compile(lambda: case.baseline(*case.args), dynamic=False))

    if not all(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in case.args):
        return peers
    if case.function in (tk.reindex, tk.factorize) and find_spec("pandas"):
        peers["pandas"] = _pandas_factorize(case.args[:2])
    if case.function is tk.factorize:
        peers["torch.unique"] = _torch_unique(*case.args)
    if case.function is tk.reindex and find_spec("paddle"):
        seeds = case.args[0]
        if len(seeds.unique()) == len(seeds):  # Paddle's CPU kernel does not merge repeated seeds.
            peers["paddle"] = _paddle_reindex(*case.args)
    return peers


def _pandas_factorize(ids: Sequence[torch.Tensor]) -> Contender:
    """As a rival of `reindex`, pandas does less than we do: it gets the ids already joined, and makes no `dst`."""
    import pandas

    def unique_ids(result: Any, expected: Any) -> tuple[Any, Any]:
        _, uniques = result
        return torch.from_numpy(uniques), expected[-1]

    joined = torch.cat(list(ids)).numpy()
    return Contender(lambda: pandas.factorize(joined), to_comparable=unique_ids)


def _torch_unique(ids: torch.Tensor) -> Contender:
    """`torch.unique` numbers the ids in sorted order, so only the sets of unique ids can be compared."""

    def sorted_unique_ids(result: Any, expected: Any) -> tuple[Any, Any]:
        return result[0], expected[1].sort().values

    return Contender(lambda: torch.unique(ids, return_inverse=True), to_comparable=sorted_unique_ids)


def _paddle_reindex(x: torch.Tensor, neighbors: torch.Tensor, count: torch.Tensor) -> Contender:
    import paddle

    def as_torch_tensors(result: Any, expected: Any) -> tuple[Any, Any]:
        return [torch.from_numpy(output.numpy()) for output in result], expected

    args = [paddle.to_tensor(tensor.numpy(), place="cpu") for tensor in (x, neighbors, count)]
    return Contender(lambda: paddle.geometric.reindex_graph(*args), to_comparable=as_torch_tensors)
