"""Changing the edges of PyG's `SamplerOutput`, whose edge type is None, or of a `HeteroSamplerOutput`."""

from typing import Any

from torch import Tensor


def _get(out: Any, field: str, kind: Any) -> Any:
    values = getattr(out, field)
    return values.get(kind) if isinstance(values, dict) else values


def _put(out: Any, field: str, kind: Any, value: Any) -> None:
    setattr(out, field, value if kind is None else getattr(out, field) | {kind: value})


def edges_of(out: Any, name: Any) -> tuple[Tensor, Tensor]:
    """The positions of their sources and of their targets."""
    return _get(out, "row", name), _get(out, "col", name)


def select_edges(out: Any, name: Any, index: Tensor) -> None:
    for field in ("row", "col", "edge"):
        if (values := _get(out, field, name)) is not None:
            _put(out, field, name, values[index])
