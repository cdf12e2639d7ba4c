"""PyG's two neighbour loaders, with tkernels' sampler in place of PyG's.

Each subclass builds a `NeighborSampler` from its arguments, and passes it to PyG's constructor as `neighbor_sampler`.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch_geometric import loader
from torch_geometric.data import HeteroData

from tkernels.ops.sampling.indexing.checks import unwrapped
from tkernels.pyg import type_options
from tkernels.pyg.adjacency import with_edge_lists
from tkernels.pyg.batches import typed_batch
from tkernels.pyg.sampler import NeighborSampler

_SAMPLER_ARGUMENTS = inspect.signature(NeighborSampler).parameters.keys()
_INPUT_ARGUMENTS = ("input_nodes", "input_time", "edge_label_index", "edge_label", "edge_label_time")


def _with_pygs_parameters(init: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a constructor's signature show the parameters of PyG's `init`, in the place of `*args` and `**kwargs`."""

    def decorate(ours: Any) -> Any:
        *pygs_parameters, pygs_kwargs = inspect.signature(init).parameters.values()
        added = [each for each in inspect.signature(ours).parameters.values() if each.kind is each.KEYWORD_ONLY]
        ours.__signature__ = inspect.Signature([*pygs_parameters, *added, pygs_kwargs])
        return ours

    return decorate


class NeighborLoader(loader.NeighborLoader):  # type: ignore[misc]
    """A drop-in for `torch_geometric.loader.NeighborLoader`. It samples on the device that holds the edges."""

    @_with_pygs_parameters(loader.NeighborLoader.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _with_our_sampler(super().__init__, args, kwargs)
        node_types = _types_of_graph(arguments, "node_types")
        if node_types:
            type_options.check_node_type(arguments.get("input_nodes"), node_types)
        super().__init__(**arguments)

    def filter_fn(self, out: Any) -> Any:
        """Build a batch from the sampler's output."""
        if not self._suits_typed_batch(out):
            return super().filter_fn(out)
        batch = typed_batch(self.data, out, self.input_data.input_type)
        return batch if self.transform is None else self.transform(batch)

    def _suits_typed_batch(self, out: Any) -> bool:
        """Whether this is the usual output of our own sampler, for which `typed_batch` can stand in for PyG."""
        return (
            type(self.node_sampler) is NeighborSampler
            and not self.transform_sampler_output
            and isinstance(self.data, HeteroData)
            and out.orig_row is None
            and self.data.metadata() == (list(out.node), list(out.row))
        )


class LinkNeighborLoader(loader.LinkNeighborLoader):  # type: ignore[misc]
    """A drop-in for `torch_geometric.loader.LinkNeighborLoader`. It samples on the device that holds the edges.

    Args:
        exclude_labels: Draw each batch as if its links and their reverses were not in the graph. With times, each tree
            loses only its own link, at its own time.
        reverse_edge_type: The edge type that holds the reverses, a list of such types, or an empty list for none. The
            default is the types that run in the opposite direction under the same name, with or without `rev_`. If any
            other type runs in that direction too, this option is required.
    """

    neg_sampling: Any

    @_with_pygs_parameters(loader.LinkNeighborLoader.__init__)
    def __init__(self, *args: Any, exclude_labels: bool = False, reverse_edge_type: Any = None, **kwargs: Any) -> None:
        arguments = _with_our_sampler(super().__init__, args, kwargs)
        edge_label_index = arguments.get("edge_label_index")
        edge_types = _types_of_graph(arguments, "edge_types")
        if edge_types:
            type_options.check_link_type(edge_label_index, edge_types)
        super().__init__(**arguments)

        if reverse_edge_type is not None and not exclude_labels:
            raise ValueError("reverse_edge_type needs exclude_labels=True")
        self.exclude_labels = exclude_labels
        self.reverse_edge_type = reverse_edge_type
        # Keywords for `sample_from_edges`. Without any, a sampler that is not ours works too.
        self._sampling_options = {}
        if exclude_labels:
            self._sampling_options["excluded"] = self._labels_to_exclude(edge_label_index, edge_types)

        # The negatives are drawn on the host, so their weights are moved there once.
        if self.neg_sampling is not None:
            self.neg_sampling = copy.copy(self.neg_sampling)
            for name in ("src_weight", "dst_weight"):
                weight = getattr(self.neg_sampling, name)
                if weight is not None:
                    setattr(self.neg_sampling, name, weight.cpu())

    def _labels_to_exclude(self, edge_label_index: Any, edge_types: list[Any]) -> Any:
        if not isinstance(self.link_sampler, NeighborSampler):
            raise TypeError("exclude_labels=True needs tkernels.pyg.NeighborSampler as its neighbor_sampler")
        link_type = self.input_data.input_type
        reverse_types = type_options.find_reverse_types(link_type, self.reverse_edge_type, edge_types)
        source = None if type_options.has_links(edge_label_index) else self.data
        return self.link_sampler.labels_for(link_type, reverse_types, source)

    def collate_fn(self, index: Any) -> Any:
        """Sample around the links at these indexes, as PyG does, but without their labels if those are excluded."""
        out = self.link_sampler.sample_from_edges(self.input_data[index], self.neg_sampling, **self._sampling_options)
        return self.filter_fn(out) if self.filter_per_worker else out


def _with_our_sampler(init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments for PyG's `init`, by name, with `neighbor_sampler` filled in."""
    arguments = inspect.signature(init).bind(*args, **kwargs).arguments
    data_loader_options = arguments.pop("kwargs", {})
    for name in _INPUT_ARGUMENTS:
        if name in arguments:
            arguments[name] = _with_plain_tensors(arguments[name])

    if arguments.get("neighbor_sampler") is None:
        sampler_options = {name: value for name, value in arguments.items() if name in _SAMPLER_ARGUMENTS}
        arguments["neighbor_sampler"] = NeighborSampler(**sampler_options)
    sampler = arguments["neighbor_sampler"]
    if isinstance(sampler, NeighborSampler):
        _check_sampler(sampler, arguments.get("time_attr"), data_loader_options.get("num_workers", 0))
    return {**with_edge_lists(arguments), **data_loader_options}


def _check_sampler(sampler: NeighborSampler, time_attr: str | None, num_workers: int) -> None:
    if time_attr is not None and not sampler.is_temporal:
        raise ValueError("time_attr is given, but the neighbor_sampler was built without it, and would show the future")
    if num_workers and sampler.device.type != "cpu":
        raise ValueError(
            f"num_workers={num_workers} is not served for edges on {sampler.device}, because only the main process "
            "samples there. Pass num_workers=0, or keep edge_index on the CPU."
        )


def _with_plain_tensors(value: Any) -> Any:
    """Unwrap an input that is a row of PyG's `EdgeIndex`. It may stand alone, or in a pair with its type."""
    if type(value) in (tuple, list) and len(value) == 2:
        return type(value)(map(_with_plain_tensors, value))
    return unwrapped(value)


def _types_of_graph(arguments: dict[str, Any], attribute: str) -> list[Any]:
    """The graph's `node_types` or `edge_types`. The list is empty for a graph without types."""
    data = arguments["data"]
    if isinstance(data, HeteroData):
        return list(getattr(data, attribute))
    # For a pair of stores, only the sampler knows the types.
    return [kind for kind in getattr(arguments["neighbor_sampler"], attribute, []) if kind is not None]
