"""PyG's two neighbour loaders, with our sampler in place of theirs. PyG still builds each batch from the sample."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch_geometric import loader
from torch_geometric.data import HeteroData

from tkernels.cpu.loading import loops
from tkernels.pyg.sampler import NeighborSampler

_SAMPLER_ARGUMENTS = inspect.signature(NeighborSampler).parameters.keys()


class NeighborLoader(loader.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments and batches. It samples where the edges are."""

    @functools.wraps(loader.NeighborLoader.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _with_our_sampler(super().__init__, args, kwargs)
        if isinstance(arguments["data"], HeteroData):
            _check_node_type(arguments.get("input_nodes"), arguments["data"].node_types)
        super().__init__(**arguments)


class LinkNeighborLoader(loader.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments and batches. It samples where the edges are."""

    neg_sampling: Any

    @functools.wraps(loader.LinkNeighborLoader.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_with_our_sampler(super().__init__, args, kwargs))
        if self.neg_sampling is not None:  # Negatives are drawn on the host, so their weights move there once.
            self.neg_sampling = copy.copy(self.neg_sampling)
            for name in ("src_weight", "dst_weight"):
                if (weight := getattr(self.neg_sampling, name)) is not None:
                    setattr(self.neg_sampling, name, weight.cpu())


def _check_node_type(input_nodes: Any, node_types: list[str]) -> None:
    """PyG would add a misspelt type to the data, and then fail without naming it."""
    kind = input_nodes[0] if isinstance(input_nodes, (tuple, list)) and input_nodes else input_nodes
    if not isinstance(kind, str) or kind not in node_types:
        raise ValueError(f"input_nodes must be one of {node_types}, or a pair of one and its nodes, not {kind!r}")


def _with_our_sampler(init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of PyG's `init` by name, with `neighbor_sampler` filled in."""
    arguments = inspect.signature(init).bind(*args, **kwargs).arguments
    of_data_loader = arguments.pop("kwargs", {})
    if arguments.get("neighbor_sampler") is None:
        of_sampler = {name: value for name, value in arguments.items() if name in _SAMPLER_ARGUMENTS}
        arguments["neighbor_sampler"] = NeighborSampler(**of_sampler)
    sampler, workers = arguments["neighbor_sampler"], of_data_loader.get("num_workers", 0)
    if workers and isinstance(sampler, NeighborSampler) and sampler.device.type != "cpu":
        raise ValueError(
            f"num_workers={workers} is not served for edges on {sampler.device}, which the main process samples there. "
            "Pass num_workers=0, or keep edge_index on the CPU."
        )
    if workers:
        loops("sampling", "sampling")  # Once, before the fork, and not in each worker of each epoch.
    return {**arguments, **of_data_loader}
