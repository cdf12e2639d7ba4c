"""Writes an argument as JSON that holds none of its data, and makes a blank argument from such an *outline*.

docs/reference/formats.md lists the forms of an outline.
"""

import dataclasses
import enum
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from tkernels.autotune.recording.places import Place, place_of
from tkernels.core import keys
from tkernels.core.private.optional_triton import HAS_TRITON, tl
from tkernels.testing.blanks import TensorOutline

if HAS_TRITON:
    import triton

Outline: TypeAlias = Any

# Triton compiles other code for an address that is a multiple of this.
_ALIGNMENT = 16
# On ROCm, it also does so for a tensor whose storage has this many bytes or more.
_LARGE_STORAGE = 2**31


# From an argument to its outline


def outline_of(value: Any, name_of: Callable[[Place], str]) -> Outline:
    """`name_of` gives the text for the place of a function or a class."""

    def inner(item: Any) -> Outline:
        return outline_of(item, name_of)

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if isinstance(value, torch.Tensor):
        return _tensor_outline(value)
    if kind is list:
        return [inner(item) for item in value]
    if isinstance(value, tuple):
        items = {"tuple": [inner(item) for item in value]}
        return items | {"type": inner(kind)} if hasattr(value, "_fields") else items
    if isinstance(value, enum.Enum):
        return {"member": value.name, "type": inner(kind)}
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return {"float": repr(float(value))}  # As text, because a JSON tool may rewrite 1.0 as 1.
    if isinstance(value, torch.dtype):
        return {"global": f"torch:{keys.dtype_name(value)}"}
    if HAS_TRITON and (outline := _triton_outline(value, inner)):
        return outline
    if dataclasses.is_dataclass(kind):  # Such as a tensor descriptor.
        fields = {field.name: inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"fields": fields, "type": inner(kind)}

    place = place_of(value)
    return {"unknown": getattr(value, "__name__", kind.__name__)} if place is None else {"global": name_of(place)}


def _tensor_outline(tensor: torch.Tensor) -> Outline:
    outline: dict[str, Any] = {"tensor": keys.dtype_name(tensor.dtype), "shape": list(tensor.shape)}
    if tensor.stride() != _dense_strides(outline["shape"]):
        outline["strides"] = list(tensor.stride())
    if misalignment := tensor.data_ptr() % _ALIGNMENT:
        outline["offset"] = misalignment // tensor.itemsize
    if tensor.untyped_storage().nbytes() >= _LARGE_STORAGE:
        outline["large"] = True
    return outline


def _triton_outline(value: Any, inner: Callable[[Any], Outline]) -> Outline:
    """The outline of one of Triton's own objects, or None."""
    if isinstance(value, tl.constexpr):
        return {"constexpr": inner(value.value)}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    if isinstance(value, triton.TensorWrapper):
        return {"reinterpret": inner(value.base), "as": inner(value.dtype)}
    if isinstance(value, triton.MockTensor):  # `kernel.warmup` makes one of a dtype.
        return {"reinterpret": {"tensor": "uint8", "shape": [1]}, "as": inner(value.dtype)}
    return None


def _dense_strides(shape: list[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * max(shape[dim + 1], 1)
    return tuple(strides)


# From an outline to a blank argument


def blank_from(outline: Outline, find: Callable[[str], Any]) -> Any:
    """Raises ValueError if the argument cannot be made again. `find` is the inverse of `outline_of`'s `name_of`."""

    def inner(item: Outline) -> Any:
        return blank_from(item, find)

    match outline:
        case None | bool() | int() | str():
            return outline
        case list():
            return [inner(item) for item in outline]
        case {"tensor": dtype, "shape": shape}:
            return TensorOutline(
                dtype=keys.dtype_named(dtype),
                shape=tuple(shape),
                strides=tuple(outline.get("strides") or _dense_strides(shape)),
                offset=outline.get("offset", 0),
                storage_bytes=_LARGE_STORAGE if outline.get("large") else 0,
            ).blank()
        case {"float": text}:
            return float(text)
        case {"tuple": items, "type": kind}:
            return tuple.__new__(inner(kind), inner(items))
        case {"tuple": items}:
            return tuple(inner(items))
        case {"member": name, "type": kind}:
            return inner(kind)[name]
        case {"fields": fields, "type": kind}:
            instance = object.__new__(inner(kind))
            for name, field in fields.items():
                object.__setattr__(instance, name, inner(field))
            return instance
        case {"global": name}:
            return find(name)
        case {"constexpr": value}:
            return tl.constexpr(inner(value))
        case {"dtype": name}:
            return tl.dtype(name)
        case {"reinterpret": base, "as": dtype}:
            return triton.TensorWrapper(inner(base), inner(dtype))
        case {"unknown": name}:
            raise ValueError(f"a recording cannot hold its argument of type or name {name}")
    raise ValueError(f"{outline!r} is not the outline of an argument")


# Changing the numbers of an outline

# The way from an argument's name to one number in its outline.
Path: TypeAlias = tuple[str | int, ...]


def with_numbers(outline: Outline, change: Callable[[Path, Any], Any], path: Path = ()) -> Outline:
    """An outline with `change(path, number)` in place of each integer, float and size of a tensor.

    The path of a size holds "shape", and that of a stride "strides". A float is passed as its outline.
    """

    def inner(step: str | int, item: Outline) -> Outline:
        return with_numbers(item, change, (*path, step))

    if type(outline) is int or (type(outline) is dict and "float" in outline):
        return change(path, outline)
    if type(outline) is list:
        return [inner(at, item) for at, item in enumerate(outline)]
    if type(outline) is dict and "constexpr" not in outline:
        return {name: item if name == "offset" else inner(name, item) for name, item in outline.items()}
    return outline
