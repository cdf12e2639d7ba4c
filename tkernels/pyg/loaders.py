"""PyG's two neighbour loaders, with our sampler in place of theirs."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import loader
from torch_geometric.data import HeteroData

from tkernels.ops.sampling.graph import unwrapped
from tkernels.pyg.adjacency import with_edge_lists
from tkernels.pyg.batches import typed_batch
from tkernels.pyg.relations import is_reverse_by_name
from tkernels.pyg.sampler import NeighborSampler

_SAMPLER_ARGUMENTS = inspect.signature(NeighborSampler).parameters.keys()
_INPUTS = ("input_nodes", "input_time", "edge_label_index", "edge_label", "edge_label_time")


def _with_pygs_parameters(init: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show PyG's parameters in the place of `*args` and `**kwargs`."""

    def decorate(ours: Any) -> Any:
        *theirs, others = inspect.signature(init).parameters.values()
        own = [each for each in inspect.signature(ours).parameters.values() if each.kind is each.KEYWORD_ONLY]
        ours.__signature__ = inspect.Signature([*theirs, *own, others])
        return ours

    return decorate


class NeighborLoader(loader.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments and batches. It samples where the edges are."""

    @_with_pygs_parameters(loader.NeighborLoader.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _with_our_sampler(super().__init__, args, kwargs)
        if node_types := _types(arguments, "node_types"):
            _check_node_type(arguments.get("input_nodes"), node_types)
        super().__init__(**arguments)

    def filter_fn(self, out: Any) -> Any:
        data, is_ours = self.data, type(self.node_sampler) is NeighborSampler and not self.transform_sampler_output
        is_usual = is_ours and isinstance(data, HeteroData) and out.orig_row is None
        if not (is_usual and data.metadata() == (list(out.node), list(out.row))):
            return super().filter_fn(out)
        batch = typed_batch(data, out, self.input_data.input_type)
        return batch if self.transform is None else self.transform(batch)


class LinkNeighborLoader(loader.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments and batches. It samples where the edges are.

    Args:
        exclude_labels: Draw each batch as if its links and their reverses were not in the graph. With times, each tree
            loses only its own link, at its own time.
        reverse_edge_type: The edge type that holds the reverses, a list of them, or an empty list for none. By default,
            those that run back under the same name, or with `rev_` added or taken away. If another runs back too, it
            must be given.
    """

    neg_sampling: Any

    @_with_pygs_parameters(loader.LinkNeighborLoader.__init__)
    def __init__(self, *args: Any, exclude_labels: bool = False, reverse_edge_type: Any = None, **kwargs: Any) -> None:
        arguments = _with_our_sampler(super().__init__, args, kwargs)
        if edge_types := _types(arguments, "edge_types"):
            _check_link_type(arguments.get("edge_label_index"), edge_types)
        super().__init__(**arguments)
        if reverse_edge_type is not None and not exclude_labels:
            raise ValueError("reverse_edge_type needs exclude_labels=True")
        self.exclude_labels, self.reverse_edge_type = exclude_labels, reverse_edge_type
        self._sampling_options = {}
        if exclude_labels:
            if not isinstance(self.link_sampler, NeighborSampler):
                raise TypeError("exclude_labels=True needs tkernels.pyg.NeighborSampler as its neighbor_sampler")
            link_type, given = self.input_data.input_type, arguments.get("edge_label_index")
            reverse_types = _reverse_types(link_type, reverse_edge_type, edge_types)
            labels = self.link_sampler.labels_for(link_type, reverse_types, None if _has_links(given) else self.data)
            self._sampling_options = {"excluded": labels}
        if self.neg_sampling is not None:  # Negatives are drawn on the host, so their weights move there once.
            self.neg_sampling = copy.copy(self.neg_sampling)
            for name in ("src_weight", "dst_weight"):
                if (weight := getattr(self.neg_sampling, name)) is not None:
                    setattr(self.neg_sampling, name, weight.cpu())

    def collate_fn(self, index: Any) -> Any:
        out = self.link_sampler.sample_from_edges(self.input_data[index], self.neg_sampling, **self._sampling_options)
        return self.filter_fn(out) if self.filter_per_worker else out


def _types(arguments: dict[str, Any], which: str) -> list[Any]:
    """The node types or the edge types. A plain graph has none."""
    data, sampler = arguments["data"], arguments["neighbor_sampler"]
    if isinstance(data, HeteroData):
        return list(getattr(data, which))
    return [kind for kind in getattr(sampler, which, []) if kind is not None]


def _check_node_type(input_nodes: Any, node_types: list[str]) -> None:
    """PyG would add a misspelt type to the data, and then fail without naming it."""
    kind = input_nodes[0] if isinstance(input_nodes, (tuple, list)) and input_nodes else input_nodes
    if not isinstance(kind, str) or kind not in node_types:
        raise ValueError(f"input_nodes must be one of {node_types}, or a pair of one and its nodes, not {kind!r}")


def _edge_type(option: str, given: Any, edge_types: list[Any]) -> Any:
    """As in PyG, its relation or its two ends will do where no other type has them."""
    wanted = tuple(given) if isinstance(given, list) else given
    matches = [name for name in edge_types if isinstance(wanted, (str, tuple)) and wanted in (name, name[1], name[::2])]
    if len(matches) != 1:
        raise ValueError(f"{option} must name one of the edge types {edge_types}, not {given!r}")
    return matches[0]


def _check_link_type(given: Any, edge_types: list[Any]) -> None:
    """Links that are given with their type need no edges of that type."""
    name, links = given, None
    if isinstance(given, (tuple, list)) and len(given) == 2 and not isinstance(given[1], str):
        name, links = given
    if links is None or isinstance(name, str):
        _edge_type("edge_label_index", "a tensor with no type" if isinstance(name, Tensor) else name, edge_types)


def _has_links(edge_label_index: Any) -> bool:
    """Otherwise it is None or names a type, and stands for the graph's own edges."""
    parts = edge_label_index if isinstance(edge_label_index, (tuple, list)) else [edge_label_index]
    return any(isinstance(part, Tensor) for part in parts)


def _reverse_types(name: Any, given: Any, edge_types: list[Any]) -> list[Any]:
    if name is None:
        if given:
            raise ValueError("reverse_edge_type needs a graph with edge types; a plain one takes only [], for none")
        return [None] if given is None else []
    source, _, target = name
    if given is None:
        running_back = [each for each in edge_types if each[::2] == (target, source)]
        if unknown := [each for each in running_back if not is_reverse_by_name(each, name)]:
            raise ValueError(
                f"{unknown[0]} may hold the reverses of the links of {name}, which would give the labels away; pass "
                f"as reverse_edge_type each of {running_back} that holds them, or [] if none does. "
                "An undirected type holds its own"
            )
        return running_back
    is_several = isinstance(given, list) and tuple(given) not in edge_types
    reverses = [_edge_type("reverse_edge_type", each, edge_types) for each in (given if is_several else [given])]
    for reverse in reverses:
        if reverse[::2] != (target, source):
            raise ValueError(f"reverse_edge_type must run from {target!r} to {source!r}, but is {reverse}")
    return reverses


def _plain(value: Any) -> Any:
    """Inputs may be a row of an `EdgeIndex`, alone or beside their type."""
    return type(value)(map(_plain, value)) if type(value) in (tuple, list) and len(value) == 2 else unwrapped(value)


def _with_our_sampler(init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of PyG's `init` by name, with `neighbor_sampler` filled in."""
    arguments = inspect.signature(init).bind(*args, **kwargs).arguments
    of_data_loader = arguments.pop("kwargs", {})
    arguments |= {name: _plain(arguments[name]) for name in _INPUTS if name in arguments}
    if arguments.get("neighbor_sampler") is None:
        of_sampler = {name: value for name, value in arguments.items() if name in _SAMPLER_ARGUMENTS}
        arguments["neighbor_sampler"] = NeighborSampler(**of_sampler)
    sampler, workers = arguments["neighbor_sampler"], of_data_loader.get("num_workers", 0)
    if arguments.get("time_attr") is not None and isinstance(sampler, NeighborSampler) and not sampler.is_temporal:
        raise ValueError("time_attr is given, but the neighbor_sampler was built without it, and would show the future")
    if workers and isinstance(sampler, NeighborSampler) and sampler.device.type != "cpu":
        raise ValueError(
            f"num_workers={workers} is not served for edges on {sampler.device}, which the main process samples there. "
            "Pass num_workers=0, or keep edge_index on the CPU."
        )
    return {**with_edge_lists(arguments), **of_data_loader}
