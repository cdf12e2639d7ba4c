"""Checks of the arrays that a `Graph` is made of, and their conversion to the tensors that it stores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.shapes.sizes import as_int, require_index, require_rank, require_tensor

Array = Tensor | np.ndarray[Any, Any]

# With this limit, a tree and a node fit in one int64.
MAX_NODES = 2**32


# Conversions


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside PyG's `EdgeIndex` or `Index`, which have no memory of their own. Others are unchanged."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def checked_tensor(name: str, value: Any) -> Tensor:
    """A dense tensor or a NumPy array as a plain, detached tensor. It shares the value's memory where it can."""
    if isinstance(value, np.ndarray):
        has_negative_stride = min(value.strides, default=0) < 0
        # torch warns about a read-only array, but a graph never writes to it.
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(value.copy() if has_negative_stride else value)

    require_tensor(name, value)
    tensor = unwrapped(value)
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
    return tensor.detach()


def checked_indices(name: str, value: Array) -> Tensor:
    """The value as a contiguous int32 or int64 vector."""
    tensor = checked_tensor(name, value)
    require_index(name, tensor)
    require_rank(name, tensor, 1)
    return tensor.contiguous()


def checked_weights(value: Array) -> Tensor:
    """The weights as a contiguous float32 or float64 vector."""
    weights = checked_tensor("edge_weight", value)
    require_rank("edge_weight", weights, 1)
    if weights.is_complex():
        raise TypeError(f"edge_weight must be real, not {weights.dtype}")
    if weights.dtype != torch.float64:
        weights = weights.float()
    weights = weights.contiguous()

    if len(weights):
        for extreme in map(float, weights.aminmax()):
            if not 0 <= extreme < float("inf"):  # This also refuses NaN.
                raise ValueError(f"edge_weight must be finite and not negative, but holds {extreme}")
    return weights


def checked_node_counts(num_nodes: Any) -> tuple[int, int]:
    """The numbers of sources and of targets, from a pair of them or from one count for both."""
    is_pair = isinstance(num_nodes, (tuple, list)) and len(num_nodes) == 2
    counts = num_nodes if is_pair else (num_nodes, num_nodes)
    sources = as_int("num_nodes", counts[0])
    targets = as_int("num_nodes", counts[1])
    if min(sources, targets) < 0:
        raise ValueError(f"num_nodes must not be negative, but is {num_nodes}")
    if targets > MAX_NODES:
        raise ValueError(f"a graph has at most 2^32 nodes, not {targets}; tkernels.factorize renumbers sparse ids")
    return sources, targets


# Checks of values


def require_inside(name: str, ids: Tensor, num_nodes: int, error: type[Exception] = ValueError) -> None:
    """Raise `error` unless every id is in `[0, num_nodes)`."""
    if not ids.numel():
        return
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < num_nodes:
            raise error(f"{name} holds the node {extreme}, which is outside [0, {num_nodes})")


def require_columns(starts: Tensor, ends: Tensor, num_edges: int) -> None:
    """Raise unless each column is a valid range of `row`. `starts` and `ends` are neighbouring entries of `colptr`."""
    is_bad = (starts > ends) | (starts < 0) | (ends > min(num_edges, torch.iinfo(ends.dtype).max))
    if not is_bad.any():
        return
    first_bad = is_bad.byte().argmax()
    start, end = int(starts[first_bad]), int(ends[first_bad])
    if start > end:
        raise ValueError(f"colptr must not fall, but goes from {start} to {end}")
    raise ValueError(f"colptr holds {start if start < 0 else end}, which is outside the {num_edges} entries of row")


def require_nonempty_colptr(colptr: Tensor) -> None:
    if len(colptr) == 0:
        raise ValueError("colptr must have one entry more than there are nodes, but is empty")


# Which argument an error is about. A caller that knows the argument by another name can then add that name.


@contextmanager
def blaming(argument: str) -> Iterator[None]:
    """Mark a `TypeError` or a `ValueError` that is raised inside as being about this argument of `Graph`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        vars(error)["graph_argument"] = argument
        raise


def blamed_argument(error: Exception) -> str | None:
    """The argument that `blaming` marked on the error, if any."""
    return vars(error).get("graph_argument")
