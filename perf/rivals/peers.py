"""Other libraries' versions of our ops, where they are installed. Only those that have been run have an adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

import tkernels as tk
from tkernels.perf.workloads.cases import Case


@dataclass(frozen=True)
class Peer:
    """`call()` is timed on arguments converted beforehand. `comparable` turns its result and ours into like tensors."""

    call: Callable[[], Any]
    comparable: Callable[[Any, Any], tuple[Any, Any]] = lambda theirs, ours: (theirs, ours)


def _paddle_reindex(x: torch.Tensor, neighbors: torch.Tensor, count: torch.Tensor) -> Peer:
    import paddle

    args = [paddle.to_tensor(tensor.numpy(), place="cpu") for tensor in (x, neighbors, count)]
    return Peer(
        lambda: paddle.geometric.reindex_graph(*args),
        lambda theirs, ours: ([torch.from_numpy(output.numpy()) for output in theirs], ours),
    )


def _pandas_factorize(ids: Sequence[torch.Tensor]) -> Peer:
    """For `reindex` it does less than we do: the ids come already joined, and it makes no `dst`."""
    import pandas

    joined = torch.cat(list(ids)).numpy()
    return Peer(lambda: pandas.factorize(joined), lambda theirs, ours: (torch.from_numpy(theirs[1]), ours[-1]))


def _torch_unique(ids: torch.Tensor) -> Peer:
    """It numbers the ids in sorted order, so only the sets of unique ids can be compared."""
    return Peer(lambda: torch.unique(ids, return_inverse=True), lambda theirs, ours: (theirs[0], ours[1].sort().values))


def peers_of(case: Case, with_compile: bool) -> dict[str, Peer]:
    peers = {}
    if with_compile:
        torch.compiler.reset()
        compiled = torch.compile(lambda: case.baseline(*case.args), dynamic=False)
        peers["torch.compile"] = Peer(compiled)
    is_plain = all(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in case.args)
    if is_plain and case.function in (tk.reindex, tk.factorize) and find_spec("pandas"):
        peers["pandas"] = _pandas_factorize(case.args[:2])
    if is_plain and case.function is tk.factorize:
        peers["torch.unique"] = _torch_unique(*case.args)
    # Paddle's CPU kernel does not merge repeated seeds.
    if (
        is_plain
        and case.function is tk.reindex
        and find_spec("paddle")
        and len(case.args[0].unique()) == len(case.args[0])
    ):
        peers["paddle"] = _paddle_reindex(*case.args)
    return peers
