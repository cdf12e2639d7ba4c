"""`tkernels.Graph`: a graph, indexed for sampling.

A graph is stored in compressed sparse columns (CSC), where column v holds the in-edges of node v.

The samplers trust two things that would be too slow to check in each call: that every column is in order of time, and
that the sums of the weights are up to date. So a graph owns the tensors that these depend on, hands them to users as
`Watched` tensors whose writes are all counted, and checks itself again after a write.
"""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from tkernels.core.arguments import check_one_device
from tkernels.core.private.torch_internals import break_graph, detached_as, version_of
from tkernels.ops.sampling.indexing import checks, csc, weight_sums
from tkernels.ops.sampling.indexing.checks import Array
from tkernels.ops.sampling.indexing.watched import Watched, private_copy
from tkernels.shapes.sizes import require_index

NumNodes = int | tuple[int, int] | None

_WEIGHTS_AND_TIMES = ("edge_weight", "edge_time", "node_time")
_TENSORS = ("colptr", "row", "edge_ids", *_WEIGHTS_AND_TIMES)


def _watched_attribute(name: str) -> property:
    """The property for a tensor that a graph may have to own. While the graph owns it, users get it as `Watched`."""

    def get(graph: "Graph") -> Any:
        break_graph("a graph's tensors are watched")  # On torch 2.11, tracing the next line would never end.
        tensor = vars(graph)[name]
        if torch.compiler.is_compiling() or not isinstance(tensor, Tensor) or name not in graph._plain._owned_names():
            return tensor
        return detached_as(Watched, tensor)

    def replace(graph: "Graph", value: Any) -> None:
        # The new value may make the graph depend on other tensors too, as times make it depend on `colptr`.
        plain = graph._plain
        already_copied = set(plain._owned_names()) - {name}
        setattr(plain, name, value)
        plain._make_private(set(plain._owned_names()) - already_copied)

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
        colptr: Node v's in-edges lie at the *places* from `colptr[v]` up to `colptr[v + 1]`. If the graph has times,
            the oldest comes first.
        row: The source of the edge at each place.
        edge_ids: The number that the edge at each place had when it was given. None if that is the place itself.
        edge_weight: The weight at each place, float32 or float64. Or None.
        edge_time: The time at each place, int64. Or None.
        node_time: The time of each source node, int64. Or None.
        num_sources: Every entry of `row` is below this. It is `num_nodes` unless the graph is bipartite.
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
        colptr = _watched_attribute("colptr")
        row = _watched_attribute("row")
        edge_weight = _watched_attribute("edge_weight")
        edge_time = _watched_attribute("edge_time")
        node_time = _watched_attribute("node_time")
    edge_ids: Tensor | None
    num_sources: int
    max_degree: int
    # See `weight_sums`. It is None if the graph has no weights or no hubs.
    log_weight_sums: Tensor | None = None
    # The tensors' version counters when the graph was last checked. It is None once an attribute has been replaced.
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
        # Sorting the edges copies their weights and times, so only the nodes' times need a copy here.
        self._plain._build(edge_index, num_nodes, edge_weight, edge_time, private_copy(node_time))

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
        graph.num_sources, num_targets = checks.checked_node_counts(graph.num_nodes if num_nodes is None else num_nodes)
        if num_targets != graph.num_nodes:
            entries = len(graph.colptr)
            raise ValueError(f"colptr must have {num_targets + 1} entries for {num_targets} nodes, not {entries}")

        graph._take_weights_and_times(graph.row, edge_weight, edge_time, node_time)
        graph._check_node_time()
        if not graph._is_oldest_first():
            graph._sort_columns_by_time()

        given = {
            "colptr": colptr,
            "row": row,
            "edge_weight": edge_weight,
            "edge_time": edge_time,
            "node_time": node_time,
        }
        graph._make_private(name for name in graph._owned_names() if not _is_read_only_file(given[name]))
        graph._mark_checked()
        return built

    @property
    def num_nodes(self) -> int:
        """The number of nodes. For a bipartite graph, the number of targets."""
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
        moved = copy.copy(self)
        device = torch.device(device)
        plain = moved._plain
        for name in (*_TENSORS, "log_weight_sums"):
            tensor = getattr(plain, name)
            if tensor is not None:
                setattr(plain, name, tensor.to(device, non_blocking=non_blocking))
        plain._trust_copied_tensors()
        return moved

    def __repr__(self) -> str:
        nodes = self.num_nodes if self.num_sources == self.num_nodes else (self.num_sources, self.num_nodes)
        extras = "".join(f", {name}" for name in _WEIGHTS_AND_TIMES if getattr(self, name) is not None)
        return f"Graph(num_nodes={nodes}, num_edges={self.num_edges}{extras}, device='{self.device}')"

    @property
    def _plain(self) -> "Graph":
        """A view of this graph whose attributes are plain tensors. It is for tkernels' code, which never writes them.

        The two objects share one `__dict__`, so an attribute that is set on either is set on both.
        """
        plain = _PlainGraph.__new__(_PlainGraph)
        object.__setattr__(plain, "__dict__", vars(self))
        return plain

    # Building the index. These methods are called on `_plain`.

    @torch.inference_mode(False)  # Tensors that are made in inference mode have no version counter.
    def _build(
        self,
        edge_index: Array,
        num_nodes: NumNodes,
        edge_weight: Array | None,
        edge_time: Array | None,
        node_time: Array | None,
    ) -> None:
        edges = checks.checked_tensor("edge_index", edge_index)
        require_index("edge_index", edges)
        if edges.ndim != 2 or edges.shape[0] != 2:
            raise ValueError(f"edge_index must have shape [2, edges], but has {list(edges.shape)}")
        source, target = edges
        self.edge_ids = None
        self._take_weights_and_times(source, edge_weight, edge_time, node_time)

        if num_nodes is None and self.node_time is not None:
            num_nodes = len(self.node_time)
        elif num_nodes is None:
            largest_id = int(edges.max()) if edges.numel() else -1
            num_nodes = max(largest_id + 1, 0)
        self.num_sources, num_targets = checks.checked_node_counts(num_nodes)
        self._check_node_time()
        checks.require_inside("edge_index", source, self.num_sources)
        checks.require_inside("edge_index", target, num_targets)

        self._sort_edges(source, target, num_targets)
        self.max_degree = _longest_column(self.colptr)
        self._mark_checked()

    def _take_columns(self, colptr: Array, row: Array) -> None:
        """Check and store the columns. The values in `row` are not read."""
        self.colptr, self.row = checks.checked_indices("colptr", colptr), checks.checked_indices("row", row)
        check_one_device("Graph", [self.colptr, self.row])
        checks.require_nonempty_colptr(self.colptr)
        checks.require_columns(self.colptr[:-1], self.colptr[1:], len(self.row))
        self.max_degree = _longest_column(self.colptr)

    def _take_weights_and_times(
        self, source: Tensor, edge_weight: Array | None, edge_time: Array | None, node_time: Array | None
    ) -> None:
        """Check and store the weights and times of a graph whose edges have these sources."""
        if edge_time is not None and node_time is not None:
            raise ValueError("a graph takes edge_time or node_time, not both")
        with checks.blaming("edge_weight"):
            self.edge_weight = None if edge_weight is None else checks.checked_weights(edge_weight)
        with checks.blaming("edge_time"):
            self.edge_time = None if edge_time is None else checks.checked_indices("edge_time", edge_time).long()
        with checks.blaming("node_time"):
            self.node_time = None if node_time is None else checks.checked_indices("node_time", node_time).long()

        for name in ("edge_ids", "edge_weight", "edge_time"):
            values = getattr(self, name)
            if values is not None and len(values) != len(source):
                with checks.blaming(name):
                    raise ValueError(f"{name} has {len(values)} entries, but there are {len(source)} edges")
        tensors = (source, self.edge_ids, self.edge_weight, self.edge_time, self.node_time)
        check_one_device("Graph", [tensor for tensor in tensors if tensor is not None])

    def _check_node_time(self) -> None:
        if self.node_time is not None and len(self.node_time) != self.num_sources:
            with checks.blaming("node_time"):
                raise ValueError(f"node_time has {len(self.node_time)} entries, but there are {self.num_sources} nodes")

    def _times_of(self, source: Tensor) -> Tensor | None:
        """The time of every edge, given every edge's source. If the nodes have times, an edge has its source's."""
        return self.edge_time if self.node_time is None else self.node_time[source]

    def _sort_edges(self, source: Tensor, target: Tensor, num_targets: int) -> None:
        columns = csc.sort_into_columns(source, target, self.num_sources, num_targets, self._times_of(source))
        self.colptr, self.row, self.edge_ids = columns
        self.edge_weight = None if self.edge_weight is None else self.edge_weight[self.edge_ids]
        self.edge_time = None if self.edge_time is None else self.edge_time[self.edge_ids]

    def _is_oldest_first(self) -> bool:
        """Whether every column is in order of time. A graph with no times passes."""
        if self.node_time is not None:
            checks.require_inside("row", self.row, self.num_sources)
        time = self._times_of(self.row)
        if time is None:
            return True

        is_older_than_previous = torch.zeros(len(time) + 1, dtype=torch.bool, device=self.device)
        torch.lt(time[1:], time[:-1], out=is_older_than_previous[1:-1])
        is_older_than_previous[self.colptr] = False  # A new column may start at any time.
        return not is_older_than_previous.any()

    def _sort_columns_by_time(self) -> None:
        colptr = self.colptr
        checks.require_inside("row", self.row, self.num_sources)
        # The places before the first column and after the last belong to no node. For the sort, each of these two
        # ranges is a column of its own, so that no edge leaves its range.
        lengths = colptr.diff(prepend=colptr.new_zeros(1), append=colptr.new_full((1,), self.num_edges))
        self._sort_edges(self.row, torch.repeat_interleave(lengths), len(lengths))
        self.colptr = colptr

    # Noticing changes

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _TENSORS or name == "num_sources":
            self._versions = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy cannot tell that its original had been written, so any change is checked now.
        self._plain._check_if_changed()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._versions is not None:
            self._plain._trust_copied_tensors()

    def _owned_names(self) -> list[str]:
        """The tensors that the order of the times or the sums of the weights depend on."""
        names = [name for name in _WEIGHTS_AND_TIMES if getattr(self, name) is not None]
        if self.has_times:
            names.append("colptr")
        if self.node_time is not None:
            names.append("row")
        return names

    def _make_private(self, names: Iterable[str]) -> None:
        """Replace these tensors by copies that nothing else refers to."""
        for name in names:
            setattr(self, name, private_copy(getattr(self, name)))

    def _trust_copied_tensors(self) -> None:
        """Record the versions of tensors that were copied from a checked graph. A copy has its own version counter."""
        # A copy that was made in inference mode has no counter at all, so it is copied once more.
        self._make_private(name for name in self._owned_names() if getattr(self, name).is_inference())
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        # Without times, a write to `colptr` or `row` is harmless, because a sampler checks each entry that it reads.
        names = _TENSORS if self.has_times else ("edge_ids", "edge_weight")
        return [version_of(tensor) for name in names if (tensor := getattr(self, name)) is not None]

    def _check_if_changed(self) -> None:
        """Check the graph again if it has changed. The kernels and loops would trust even its dtypes and lengths."""
        if self._versions is None or self._versions != self._current_versions():
            self._check_again()

    @torch.inference_mode(False)
    def _check_again(self) -> None:
        self._take_columns(self.colptr, self.row)
        self.num_sources, _ = checks.checked_node_counts((self.num_sources, self.num_nodes))
        self.edge_ids = None if self.edge_ids is None else checks.checked_indices("edge_ids", self.edge_ids)
        self._take_weights_and_times(self.row, self.edge_weight, self.edge_time, self.node_time)
        self._check_node_time()
        if not self._is_oldest_first():
            name = "edge_time" if self.node_time is None else "node_time"
            raise ValueError(
                f"the graph was changed, and its columns are no longer in order of {name}; build a new one"
            )
        self._mark_checked()

    def _mark_checked(self) -> None:
        """Compute the sums of the weights, and record the tensors' versions as those of a valid graph."""
        if self.max_degree > weight_sums.HUB_EDGES_PER_DRAW and self.edge_weight is not None:
            self.log_weight_sums = weight_sums.log_sums(self.edge_weight)
        else:
            self.log_weight_sums = None
        self._versions = self._current_versions()


class _PlainGraph(Graph):
    """The class of `Graph._plain`. It overrides the properties, so that attributes come straight from `__dict__`."""

    colptr = row = edge_weight = edge_time = node_time = None  # type: ignore[assignment]


def unchecked_graph(colptr: Tensor, row: Tensor, num_sources: int, max_degree: int, **others: Tensor | None) -> Graph:
    """A graph that takes these tensors as they are, with no check and no copy.

    Args:
        max_degree: Any upper bound on the degrees will do.
        others: Any of `edge_ids`, `edge_weight`, `edge_time` and `node_time`.
    """
    graph = _PlainGraph.__new__(_PlainGraph)
    vars(graph).update(dict.fromkeys(_TENSORS) | others, colptr=colptr, row=row)
    graph.num_sources = num_sources
    graph.max_degree = max_degree
    graph._mark_checked()
    return graph


def unread_graph(row: Tensor, colptr: Tensor) -> Graph:
    """A graph that is made without reading its tensors, for a caller that needs a new one for each batch.

    `Graph.from_csc` would read all of `colptr`. This is safe because a sampler checks each entry that it reads.
    """
    checks.require_nonempty_colptr(colptr)
    max_degree = len(row) if len(colptr) > 1 else 0
    num_sources = torch.iinfo(row.dtype).max
    return unchecked_graph(colptr.contiguous(), row.contiguous(), num_sources, max_degree)


def _longest_column(colptr: Tensor) -> int:
    return int(colptr.diff().max()) if len(colptr) > 1 else 0


def _is_read_only_file(value: Any) -> bool:
    return isinstance(value, np.memmap) and value.mode == "r"
