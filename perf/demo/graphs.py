"""The graphs that the demo samples from: a user's file, one that ships with networkx, and a generated large one."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tkernels.core.files.json_files import FileError
from tkernels.ops.random_inputs import Draw
from tkernels.ops.sampling.graph import Graph
from tkernels.perf.demo.graph_files import Array, read_arrays
from tkernels.perf.workloads.sampling_workloads import power_law_graph

RANDOM_FEATURES = 32
_GENERATED_FEATURES = 64
# With no x, every id up to the largest gets random features, so ids far sparser than the edges are renumbered.
_FREE_IDS = 2**18
_IDS_PER_EDGE = 4


@dataclass(frozen=True)
class Dataset:
    """A graph, and for each node its features, the number of its in-edges and perhaps a label."""

    name: str
    graph: Graph
    x: torch.Tensor
    degrees: torch.Tensor
    has_own_features: bool
    y: torch.Tensor | None = None
    # For a text file, a sentence on which of its columns were read.
    columns: str | None = None

    def to(self, device: str) -> "Dataset":
        return replace(self, graph=self.graph.to(device), x=self.x.to(device), degrees=self.degrees.to(device))

    def __str__(self) -> str:
        features = f"{self.x.shape[1]:,} {'features' if self.has_own_features else 'random features'}"
        return f"{self.name}: {len(self.x):,} nodes, {self.graph.num_edges:,} edges, {features}"


def default_graph() -> Dataset:
    import networkx

    network = networkx.convert_node_labels_to_integers(networkx.les_miserables_graph()).to_directed()
    return _dataset("Les Miserables", np.array(network.edges, dtype=np.int64).T, None)


def generated_graph(nodes: int, edges: int) -> Dataset:
    draw = Draw(torch.device("cpu"), seed=0)
    graph, x = power_law_graph(draw, nodes, edges), draw.values((nodes, _GENERATED_FEATURES), torch.float32)
    return Dataset("Generated power-law graph", graph, x, graph.colptr.diff(), has_own_features=False)


def load_graph(path: Path, columns: str | None = None) -> Dataset:
    """The graph in `path`, or a `FileError` that names the file and the cause. Nothing is ever unpickled."""
    try:
        arrays, read = read_arrays(path, columns)
        edge_index, x, y = _as_edges(arrays["edge_index"]), arrays.get("x"), arrays.get("y")
        nodes = int(edge_index.max()) + 1
        if x is not None:
            _check_features(nodes, x)
            nodes = len(x)
        elif nodes > max(_FREE_IDS, _IDS_PER_EDGE * edge_index.shape[1]):
            ids, positions = np.unique(edge_index, return_inverse=True)
            y = y[ids] if y is not None and y.ndim and len(y) >= nodes else None
            edge_index, nodes = positions.reshape(2, -1), len(ids)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error
    name = Path(path.name.removesuffix(".gz")).stem
    return replace(_dataset(name, edge_index, x), y=None if y is None else _labels(y, nodes), columns=read)


def _as_edges(array: Array) -> Array:
    if array.ndim != 2 or 2 not in array.shape:
        raise ValueError(f"edge_index must have the shape [2, E] or [E, 2], not {list(array.shape)}")
    if array.size == 0:
        raise ValueError("edge_index has no edges")
    if array.dtype.kind == "f":
        if (broken := array[~np.isfinite(array) | (array != np.floor(array))]).size:
            raise ValueError(f"edge_index must hold whole numbers, not {broken[0]}")
        if np.abs(array).max() > 2 ** min(np.finfo(array.dtype).nmant + 1, 62):
            raise ValueError(f"edge_index holds ids that {array.dtype} has rounded; save them as integers")
        array = array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise ValueError(f"edge_index must hold integers, not {array.dtype}")
    if array.min() < 0:
        raise ValueError(f"edge_index holds the negative id {array.min()}")
    return array if len(array) == 2 else array.T


def _labels(y: Array, nodes: int) -> torch.Tensor | None:
    """None unless there is a number, or a row of them, for each node."""
    if y.ndim not in (1, 2) or len(y) < nodes or y.dtype.kind not in "biuf":
        return None
    y = y[:nodes, 0] if y.shape[1:] == (1,) else y[:nodes]
    return torch.from_numpy(y.astype(np.float32 if y.dtype.kind == "f" else np.int64))


def _check_features(nodes: int, x: Array) -> None:
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x must have the shape [nodes, features], not {list(x.shape)}")
    if x.dtype.kind not in "biuf":
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    if len(x) < nodes:
        raise ValueError(f"x has {len(x):,} rows, but edge_index names node {nodes - 1:,}")


def _dataset(name: str, edge_index: Array, x: Array | None) -> Dataset:
    if x is None:
        shape = (int(edge_index.max()) + 1, RANDOM_FEATURES)
        features = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    else:
        dtype = x.dtype.type if x.dtype.type in (np.float16, np.float64) else np.float32
        features = np.ascontiguousarray(x, dtype=dtype)
    graph = Graph(edge_index.astype(np.int64, copy=False), len(features))
    return Dataset(name, graph, torch.from_numpy(features), graph.colptr.diff(), has_own_features=x is not None)
