"""Reads and checks the loaders' options that name node types and edge types.

An edge type is a triple: `(source type, relation, target type)`.
"""

from typing import Any

from torch import Tensor

from tkernels.pyg.relations import is_reverse_by_name, runs_back


def check_node_type(input_nodes: Any, node_types: list[str]) -> None:
    """Raise unless `input_nodes` names a known type. PyG would add a misspelt one to the data, and fail later."""
    kind = input_nodes
    if isinstance(input_nodes, (tuple, list)) and input_nodes:
        kind = input_nodes[0]
    if not isinstance(kind, str) or kind not in node_types:
        raise ValueError(f"input_nodes must be one of {node_types}, or a pair of one and its nodes, not {kind!r}")


def check_link_type(edge_label_index: Any, edge_types: list[Any]) -> None:
    """Raise unless `edge_label_index` names an edge type, alone or in a pair with its links."""
    is_pair = isinstance(edge_label_index, (tuple, list)) and len(edge_label_index) == 2
    if is_pair and not isinstance(edge_label_index[1], str):
        name, links = edge_label_index
    else:
        name, links = edge_label_index, None

    # If the links are given, and their type is spelt out, the graph need have no edges of that type.
    if links is None or isinstance(name, str):
        described = "a tensor with no type" if isinstance(name, Tensor) else name
        _find_edge_type("edge_label_index", described, edge_types)


def has_links(edge_label_index: Any) -> bool:
    """Whether the option holds a tensor of links. If not, it stands for the graph's own edges."""
    parts = edge_label_index if isinstance(edge_label_index, (tuple, list)) else [edge_label_index]
    return any(isinstance(part, Tensor) for part in parts)


def find_reverse_types(link_type: Any, reverse_edge_type: Any, edge_types: list[Any]) -> list[Any]:
    """The edge types that hold the reverses of the links. The one edge type of a `Data` is None."""
    if link_type is None:
        if reverse_edge_type:
            raise ValueError("reverse_edge_type needs a graph with edge types; a plain one takes only [], for none")
        return [None] if reverse_edge_type is None else []
    if reverse_edge_type is None:
        return _reverse_types_by_name(link_type, edge_types)

    # A list is several types, unless it spells out one.
    is_several = isinstance(reverse_edge_type, list) and tuple(reverse_edge_type) not in edge_types
    given = reverse_edge_type if is_several else [reverse_edge_type]
    reverses = [_find_edge_type("reverse_edge_type", name, edge_types) for name in given]
    source, _, target = link_type
    for reverse in reverses:
        if not runs_back(reverse, link_type):
            raise ValueError(f"reverse_edge_type must run from {target!r} to {source!r}, but is {reverse}")
    return reverses


def _reverse_types_by_name(link_type: Any, edge_types: list[Any]) -> list[Any]:
    """The types that run against the links. If the name of one does not show that it holds their reverses, raise."""
    running_back = [name for name in edge_types if runs_back(name, link_type)]
    for name in running_back:
        if not is_reverse_by_name(name, link_type):
            raise ValueError(
                f"{name} may hold the reverses of the links of {link_type}, which would give the labels away; pass "
                f"as reverse_edge_type each of {running_back} that holds them, or [] if none does. "
                "An undirected type holds its own"
            )
    return running_back


def _find_edge_type(option: str, given: Any, edge_types: list[Any]) -> Any:
    """The edge type that an option names. As in PyG, its relation or its two node types will do if they are unique."""
    wanted = tuple(given) if isinstance(given, list) else given
    matches = []
    if isinstance(wanted, (str, tuple)):
        for name in edge_types:
            source, relation, target = name
            if wanted in (name, relation, (source, target)):
                matches.append(name)
    if len(matches) != 1:
        raise ValueError(f"{option} must name one of the edge types {edge_types}, not {given!r}")
    return matches[0]
