"""`tkernels.Graph`: a graph, indexed for sampling."""

import copy
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from tkernels.core.arguments import check_one_device
from tkernels.core.private.torch_internals import break_graph, detached_as, version_of
from tkernels.ops.sampling.indexing import csc, weight_sums
from tkernels.ops.sampling.indexing.watched import Watched, private_copy
from tkernels.shapes.sizes import as_int, require_index, require_rank, require_tensor

Array = Tensor | np.ndarray[Any, Any]
NumNodes = int | tuple[int, int] | None

# So that a tree and a node fit in one int64.
MAX_NODES = 2**32

_TENSORS = ("colptr", "row", "edge_ids", "edge_weight", "edge_time", "node_time")


def _indexed_attribute(name: str) -> property:
    """One that a graph's index may rest on. The graph then owns its tensor, and shows it as `Watched`."""

    def get(graph: "Graph") -> Any:
        break_graph("a graph's tensors are watched")  # On torch 2.11, tracing the next line would never end.
        tensor = vars(graph)[name]
        if torch.compiler.is_compiling() or not isinstance(tensor, Tensor) or name not in graph._plain._indexed():
            return tensor
        return detached_as(Watched, tensor)

    def replace(graph: "Graph", value: Any) -> None:
        plain = graph._plain
        owned = set(plain._indexed()) - {name}
        setattr(plain, name, value)
        plain._own(set(plain._indexed()) - owned)

    return property(get, replace)


class Graph:
    """A directed graph whose in-edges are grouped by target, for `sample_neighbors`.

    Args:
        edge_index: `[2, edges]`, int32 or int64: the sources, then the targets.
        num_nodes: By default the length of `node_time`, or else one more than the largest id. For a bipartite graph,
            `(sources, targets)`.
        edge_weight: A finite number >= 0 for each edge.
        edge_time: An integer for each edge.
        node_time: An integer for each source node. A graph has one kind of time at most.

    Attributes:
        colptr: Node v's in-edges lie at the places from `colptr[v]` up to `colptr[v + 1]`; with times, oldest first.
        row: The source of the edge at each place.
        edge_ids: The number that the edge at each place had when it was given; None if that is the place itself.
        edge_weight: By place, float32 or float64; or None.
        edge_time: By place, int64; or None.
        node_time: By source node, int64; or None.
        num_sources: The bound on `row`. It is `num_nodes` unless the graph is bipartite.
        max_degree: The most in-edges that a node has.

    The tensors are contiguous vectors on one device. The first three are each int32 or int64. A graph has its own
    copy of weights and times. They may be replaced, or written through these attributes, and the next sample then
    checks the graph again. NumPy gets read-only copies.
    """

    if TYPE_CHECKING:
        colptr: Tensor
        row: Tensor
        edge_weight: Tensor | None
        edge_time: Tensor | None
        node_time: Tensor | None
    else:
        colptr, row = map(_indexed_attribute, _TENSORS[:2])
        edge_weight, edge_time, node_time = map(_indexed_attribute, _TENSORS[3:])
    edge_ids: Tensor | None
    num_sources: int
    max_degree: int
    # See `weight_sums`. None without weights or without hubs.
    log_weight_sums: Tensor | None = None
    # Of the tensors, when they were last checked.
    _versions: list[int] | None = None

    def __init__(
        self,
        edge_index: Array,
        num_nodes: NumNodes = None,
        *,
        edge_weight: Array | None = None,
        edge_time: Array | None = None,
        node_time: Array | None = None,
    ) -> None:
        self._plain._build(edge_index, num_nodes, edge_weight, edge_time, private_copy(node_time))

    @torch.inference_mode(False)
    def _build(self, edge_index: Array, num_nodes: NumNodes, *attributes: Array | None) -> None:
        edges = _as_tensor("edge_index", edge_index)
        require_index("edge_index", edges)
        if edges.ndim != 2 or edges.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, edges], but has {list(edges.shape)}")
        source, target = edges
        self.edge_ids = None
        self._take_attributes(source, *attributes)
        if num_nodes is None:
            largest = int(edges.max()) if edges.numel() else -1
            num_nodes = max(largest + 1, 0) if self.node_time is None else len(self.node_time)
        self.num_sources, num_targets = _node_counts(num_nodes)
        self._check_node_time()
        require_inside("edge_index", source, self.num_sources)
        require_inside("edge_index", target, num_targets)
        self._sort(source, target, num_targets)
        self.max_degree = _longest_column(self.colptr)
        self._seal()

    @classmethod
    def from_csc(
        cls,
        colptr: Array,
        row: Array,
        num_nodes: NumNodes = None,
        *,
        edge_weight: Array | None = None,
        edge_time: Array | None = None,
        node_time: Array | None = None,
    ) -> Self:
        """A graph in which node v has in-edges from `row[colptr[v]:colptr[v + 1]]`. Edges are numbered as in `row`.

        A file that NumPy mapped read-only is not copied, nor is any contiguous `row` unless there is `node_time`. `row`
        is read, and checked, only where it is sampled. If a column is not oldest first, a sorted copy is made.
        """
        built = cls.__new__(cls)
        graph = built._plain
        graph.edge_ids = None
        graph._take_columns(colptr, row)
        graph.num_sources, num_targets = _node_counts(graph.num_nodes if num_nodes is None else num_nodes)
        if num_targets != graph.num_nodes:
            entries = len(graph.colptr)
            raise ValueError(f"colptr must have {num_targets + 1} entries for {num_targets} nodes, not {entries}")
        graph._take_attributes(graph.row, edge_weight, edge_time, node_time)
        graph._check_node_time()
        if not graph._is_oldest_first():
            graph._sort_columns_by_time()
        given = dict(zip(_TENSORS, (colptr, row, None, edge_weight, edge_time, node_time), strict=True))
        graph._own(name for name in graph._indexed() if not _is_read_only_file(given[name]))
        graph._seal()
        return built

    @property
    def _plain(self) -> "Graph":
        """This very graph with plain tensors, for tkernels' own code, which writes none of them."""
        plain = _PlainGraph.__new__(_PlainGraph)
        object.__setattr__(plain, "__dict__", vars(self))
        return plain

    def _indexed(self) -> list[str]:
        """The tensors on which the order of the times and the sums of the weights rest."""
        given = [name for name in _TENSORS[3:] if getattr(self, name) is not None]
        return [*given, *["colptr"] * self.has_times, *["row"] * (self.node_time is not None)]

    def _own(self, names: Iterable[str]) -> None:
        for name in names:
            setattr(self, name, private_copy(getattr(self, name)))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _TENSORS or name == "num_sources":
            self._versions = None

    def __getstate__(self) -> dict[str, Any]:
        self._plain._check_if_changed()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._versions is not None:  # A copy of a tensor counts its versions anew.
            self._plain._count_versions_anew()

    def _count_versions_anew(self) -> None:
        self._own(name for name in self._indexed() if getattr(self, name).is_inference())  # Those count none.
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        """A hop checks the entries of `colptr` and `row` that it reads, but takes the order of their times on trust."""
        watched = _TENSORS if self.has_times else _TENSORS[2:4]
        return [version_of(tensor) for name in watched if (tensor := getattr(self, name)) is not None]

    def _check_if_changed(self) -> None:
        """Compiled code trusts the attributes' dtypes and lengths, the order of the times, and the sums of weights."""
        if self._versions is not None and self._versions == self._current_versions():
            return
        self._check_again()

    @torch.inference_mode(False)
    def _check_again(self) -> None:
        self._take_columns(self.colptr, self.row)
        self.num_sources, _ = _node_counts((self.num_sources, self.num_nodes))
        self.edge_ids = None if self.edge_ids is None else _indices("edge_ids", self.edge_ids)
        self._take_attributes(self.row, self.edge_weight, self.edge_time, self.node_time)
        self._check_node_time()
        if not self._is_oldest_first():
            name = "edge_time" if self.node_time is None else "node_time"
            raise ValueError(
                f"the graph was changed, and its columns are no longer in order of {name}; build a new one"
            )
        self._seal()

    def _seal(self) -> None:
        weights = self.edge_weight if self.max_degree > weight_sums.HUB_EDGES_A_DRAW else None
        self.log_weight_sums = None if weights is None else weight_sums.log_sums(weights)
        self._versions = self._current_versions()

    def _take_columns(self, colptr: Array, row: Array) -> None:
        self.colptr, self.row = _indices("colptr", colptr), _indices("row", row)
        check_one_device("Graph", [self.colptr, self.row])
        _require_entries(self.colptr)
        require_columns(self.colptr[:-1], self.colptr[1:], len(self.row))
        self.max_degree = _longest_column(self.colptr)

    def _take_attributes(self, source: Tensor, weight: Array | None, edge: Array | None, node: Array | None) -> None:
        if edge is not None and node is not None:
            raise ValueError("a graph takes edge_time or node_time, not both")
        self.edge_weight = None if weight is None else _weights(weight)
        self.edge_time = None if edge is None else _indices("edge_time", edge).long()
        self.node_time = None if node is None else _indices("node_time", node).long()
        for name in ("edge_ids", "edge_weight", "edge_time"):
            if (values := getattr(self, name)) is not None and len(values) != len(source):
                raise ValueError(f"{name} has {len(values)} entries, but there are {len(source)} edges")
        given = (source, self.edge_ids, self.edge_weight, self.edge_time, self.node_time)
        check_one_device("Graph", [tensor for tensor in given if tensor is not None])

    def _check_node_time(self) -> None:
        if self.node_time is not None and len(self.node_time) != self.num_sources:
            raise ValueError(f"node_time has {len(self.node_time)} entries, but there are {self.num_sources} nodes")

    def _times_of(self, source: Tensor) -> Tensor | None:
        return self.edge_time if self.node_time is None else self.node_time[source]

    def _sort(self, source: Tensor, target: Tensor, num_targets: int) -> None:
        sorted_edges = csc.sort_into_columns(source, target, self.num_sources, num_targets, self._times_of(source))
        self.colptr, self.row, self.edge_ids = sorted_edges
        self.edge_weight = None if self.edge_weight is None else self.edge_weight[self.edge_ids]
        self.edge_time = None if self.edge_time is None else self.edge_time[self.edge_ids]

    def _is_oldest_first(self) -> bool:
        if self.node_time is not None:
            require_inside("row", self.row, self.num_sources)
        if (time := self._times_of(self.row)) is None:
            return True
        goes_back = torch.zeros(len(time) + 1, dtype=torch.bool, device=self.device)
        torch.lt(time[1:], time[:-1], out=goes_back[1:-1])
        goes_back[self.colptr] = False
        return not goes_back.any()

    def _sort_columns_by_time(self) -> None:
        colptr = self.colptr
        require_inside("row", self.row, self.num_sources)
        # The places before the first column and after the last belong to no node, and get a column each for the sort.
        lengths = colptr.diff(prepend=colptr.new_zeros(1), append=colptr.new_full((1,), self.num_edges))
        self._sort(self.row, torch.repeat_interleave(lengths), len(lengths))
        self.colptr = colptr

    @property
    def num_nodes(self) -> int:
        """Of a bipartite graph, the number of targets."""
        return self.colptr.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.row.shape[0]

    @property
    def device(self) -> torch.device:
        return self.row.device

    @property
    def has_times(self) -> bool:
        return self.edge_time is not None or self.node_time is not None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """This graph on `device`. Tensors that are already there are shared."""
        moved, where = copy.copy(self), torch.device(device)
        plain = moved._plain
        for name in (*_TENSORS, "log_weight_sums"):
            if (tensor := getattr(plain, name)) is not None:
                setattr(plain, name, tensor.to(where, non_blocking=non_blocking))
        plain._count_versions_anew()
        return moved

    def __repr__(self) -> str:
        nodes = self.num_nodes if self.num_sources == self.num_nodes else (self.num_sources, self.num_nodes)
        extras = "".join(f", {name}" for name in _TENSORS[3:] if getattr(self, name) is not None)
        return f"Graph(num_nodes={nodes}, num_edges={self.num_edges}{extras}, device='{self.device}')"


class _PlainGraph(Graph):
    colptr = row = edge_weight = edge_time = node_time = None  # type: ignore[assignment]


def require_inside(name: str, ids: Tensor, num_nodes: int, error: type[Exception] = ValueError) -> None:
    for extreme in map(int, ids.aminmax() if ids.numel() else ()):
        if not 0 <= extreme < num_nodes:
            raise error(f"{name} holds the node {extreme}, which is outside [0, {num_nodes})")


def require_columns(starts: Tensor, ends: Tensor, num_edges: int) -> None:
    """`starts` and `ends` are neighbouring entries of `colptr`."""
    is_bad = (starts > ends) | (starts < 0) | (ends > min(num_edges, torch.iinfo(ends.dtype).max))
    if is_bad.any():
        at = is_bad.byte().argmax()
        start, end = int(starts[at]), int(ends[at])
        if start > end:
            raise ValueError(f"colptr must not fall, but goes from {start} to {end}")
        raise ValueError(f"colptr holds {start if start < 0 else end}, which is outside the {num_edges} entries of row")


def _require_entries(colptr: Tensor) -> None:
    if len(colptr) == 0:
        raise ValueError("colptr must have one entry more than there are nodes, but is empty")


def _longest_column(colptr: Tensor) -> int:
    return int(colptr.diff().max()) if len(colptr) > 1 else 0


def unwrapped(tensor: Tensor) -> Tensor:
    """PyG's `EdgeIndex` and `Index` are subclasses with no memory of their own."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def _is_read_only_file(value: Any) -> bool:
    return isinstance(value, np.memmap) and value.mode == "r"


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only array; a graph never writes.
            return torch.from_numpy(value if min(value.strides, default=0) >= 0 else value.copy())
    require_tensor(name, value)
    tensor = unwrapped(value)
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
    return tensor.detach()


def _indices(name: str, value: Array) -> Tensor:
    tensor = _as_tensor(name, value)
    require_index(name, tensor)
    require_rank(name, tensor, 1)
    return tensor.contiguous()


def _weights(value: Array) -> Tensor:
    weights = _as_tensor("edge_weight", value)
    require_rank("edge_weight", weights, 1)
    if weights.is_complex():
        raise TypeError(f"edge_weight must be real, not {weights.dtype}")
    weights = (weights if weights.dtype == torch.float64 else weights.float()).contiguous()
    for extreme in map(float, weights.aminmax() if len(weights) else ()):
        if not 0 <= extreme < float("inf"):
            raise ValueError(f"edge_weight must be finite and not negative, but holds {extreme}")
    return weights


def _node_counts(num_nodes: Any) -> tuple[int, int]:
    """`(sources, targets)`."""
    is_pair = isinstance(num_nodes, (tuple, list)) and len(num_nodes) == 2
    sources, targets = (as_int("num_nodes", count) for count in (num_nodes if is_pair else [num_nodes] * 2))
    if min(sources, targets) < 0:
        raise ValueError(f"num_nodes must not be negative, but is {num_nodes}")
    if targets > MAX_NODES:
        raise ValueError(f"a graph has at most 2^32 nodes, not {targets}; tkernels.factorize renumbers sparse ids")
    return sources, targets


def unchecked_graph(colptr: Tensor, row: Tensor, num_sources: int, max_degree: int, **others: Tensor | None) -> Graph:
    """A graph of attributes that the caller vouches for. `max_degree` only has to be a bound."""
    graph = _PlainGraph.__new__(_PlainGraph)
    vars(graph).update(dict.fromkeys(_TENSORS) | others, colptr=colptr, row=row)
    graph.num_sources, graph.max_degree = num_sources, max_degree
    graph._seal()
    return graph


def unread_graph(row: Tensor, colptr: Tensor) -> Graph:
    """`Graph.from_csc` reads all of `colptr`, too slow for each batch. A hop checks the entries that it reads."""
    _require_entries(colptr)
    max_degree = len(row) if len(colptr) > 1 else 0
    return unchecked_graph(colptr.contiguous(), row.contiguous(), torch.iinfo(row.dtype).max, max_degree)
