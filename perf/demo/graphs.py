"""The graphs that the demo samples from: a user's file, a small one that ships with networkx, or a generated one."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tkernels.core.files.json_files import FileError
from tkernels.ops.random_inputs import Draw
from tkernels.ops.sampling.graph import Graph
from tkernels.perf.demo.edge_lists import Array
from tkernels.perf.demo.graph_files import read_arrays
from tkernels.perf.workloads.sampling_workloads import power_law_graph

RANDOM_FEATURES = 32
_GENERATED_FEATURES = 64

# If a file has no features, every id up to the largest gets random ones. That would waste memory on sparse ids, so the
# nodes are renumbered if their ids exceed both of these limits.
_MOST_IDS_KEPT = 2**18
_MOST_IDS_PER_EDGE = 4

# NumPy's codes for bools, signed integers, unsigned integers and floats.
_REAL_KINDS = "biuf"


@dataclass(frozen=True)
class Dataset:
    """A graph with its nodes' features `x`, their in-degrees, and perhaps their labels `y`."""

    name: str
    graph: Graph
    x: torch.Tensor
    degrees: torch.Tensor
    has_own_features: bool  # False if `x` is random.
    y: torch.Tensor | None = None
    # For a text file, a sentence that tells the user which columns were read.
    columns: str | None = None

    def to(self, device: str) -> "Dataset":
        return replace(self, graph=self.graph.to(device), x=self.x.to(device), degrees=self.degrees.to(device))

    def __str__(self) -> str:
        nodes, width = self.x.shape
        features = "features" if self.has_own_features else "random features"
        return f"{self.name}: {nodes:,} nodes, {self.graph.num_edges:,} edges, {width:,} {features}"


def default_graph() -> Dataset:
    """The characters of Les Miserables, which needs no download."""
    import networkx

    network = networkx.convert_node_labels_to_integers(networkx.les_miserables_graph()).to_directed()
    edge_index = np.array(network.edges, dtype=np.int64).T
    return _dataset("Les Miserables", edge_index, x=None)


def generated_graph(nodes: int, edges: int) -> Dataset:
    """A random graph with power-law degrees, which is the same in every run."""
    draw = Draw(torch.device("cpu"), seed=0)
    graph = power_law_graph(draw, nodes, edges)
    x = draw.values((nodes, _GENERATED_FEATURES), torch.float32)
    return Dataset("Generated power-law graph", graph, x, degrees=graph.colptr.diff(), has_own_features=False)


def load_graph(path: Path, columns: str | None = None) -> Dataset:
    """Read the graph in `path`, or raise a `FileError` that names the file and the cause.

    For an edge list, `columns` may name the source and target columns, as `--columns` does.
    """
    try:
        edge_index, x, y, columns_note = read_arrays(path, columns)
        edge_index = _checked_edges(edge_index)
        nodes = int(edge_index.max()) + 1
        if x is not None:
            _check_features(x, nodes)
            nodes = len(x)
        elif nodes > max(_MOST_IDS_KEPT, _MOST_IDS_PER_EDGE * edge_index.shape[1]):
            old_ids, new_ids = np.unique(edge_index, return_inverse=True)
            y = y[old_ids] if y is not None and y.ndim > 0 and len(y) >= nodes else None
            edge_index = new_ids.reshape(2, -1)
            nodes = len(old_ids)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        raise FileError(f"{path}: {error}") from error

    name = Path(path.name.removesuffix(".gz")).stem
    dataset = _dataset(name, edge_index, x)
    return replace(dataset, y=_usable_labels(y, nodes), columns=columns_note)


def _checked_edges(array: Array) -> Array:
    """The edges as a `[2, E]` array of integers. Raises ValueError if `array` cannot be read as that."""
    if array.ndim != 2 or 2 not in array.shape:
        raise ValueError(f"edge_index must have the shape [2, E] or [E, 2], not {list(array.shape)}")
    if array.size == 0:
        raise ValueError("edge_index has no edges")

    if array.dtype.kind == "f":
        array = _floats_as_ids(array)
    if array.dtype.kind not in "iu":
        raise ValueError(f"edge_index must hold integers, not {array.dtype}")
    if array.min() < 0:
        raise ValueError(f"edge_index holds the negative id {array.min()}")
    return array if len(array) == 2 else array.T


def _floats_as_ids(array: Array) -> Array:
    not_whole = array[~np.isfinite(array) | (array != np.floor(array))]
    if not_whole.size:
        raise ValueError(f"edge_index must hold whole numbers, not {not_whole[0]}")

    # A float holds every integer only up to its precision. The ids must also fit in int64.
    exact_bits = min(np.finfo(array.dtype).nmant + 1, 62)
    if np.abs(array).max() > 2**exact_bits:
        raise ValueError(f"edge_index holds ids that {array.dtype} has rounded; save them as integers")
    return array.astype(np.int64)


def _check_features(x: Array, nodes: int) -> None:
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x must have the shape [nodes, features], not {list(x.shape)}")
    if x.dtype.kind not in _REAL_KINDS:
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    if len(x) < nodes:
        raise ValueError(f"x has {len(x):,} rows, but edge_index names node {nodes - 1:,}")


def _usable_labels(y: Array | None, nodes: int) -> torch.Tensor | None:
    """The labels as a tensor, or None unless `y` has a number or a row of numbers for each node."""
    if y is None or y.ndim not in (1, 2) or len(y) < nodes or y.dtype.kind not in _REAL_KINDS:
        return None

    is_one_column = y.shape[1:] == (1,)
    y = y[:nodes, 0] if is_one_column else y[:nodes]
    dtype = np.float32 if y.dtype.kind == "f" else np.int64
    return torch.from_numpy(y.astype(dtype))


def _dataset(name: str, edge_index: Array, x: Array | None) -> Dataset:
    """Build the graph from checked arrays. With no `x`, the nodes get random features."""
    if x is None:
        shape = (int(edge_index.max()) + 1, RANDOM_FEATURES)
        features = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    else:
        dtype = x.dtype.type if x.dtype.type in (np.float16, np.float64) else np.float32
        features = np.ascontiguousarray(x, dtype=dtype)

    graph = Graph(edge_index.astype(np.int64, copy=False), len(features))
    return Dataset(name, graph, torch.from_numpy(features), degrees=graph.colptr.diff(), has_own_features=x is not None)
