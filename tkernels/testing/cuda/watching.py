"""What one call of torch reads and writes. `calls_watched` reports that for each call that a library makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tkernels.core.private import torch_internals
from tkernels.testing.cuda import tensors
from tkernels.testing.private import cuda_internals


def _torch_functions(*names: str) -> frozenset[object]:
    """The functions and the methods of tensors that have these names."""
    return frozenset(getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name))


_ALLOCATE_ONLY = _torch_functions("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_USE_ONLY_A_SHAPE = _torch_functions(
    *(f"{name}_like" for name in ("zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("zeros", "ones", "full", "tensor")),
)
# These hand the host a value or a length that depends on the data.
_WAIT = _torch_functions(
    *("item", "tolist", "numpy", "equal", "allclose", "nonzero", "unique", "masked_select", "tensor"),
    *("__bool__", "__int__", "__float__", "__index__"),
)
_IN_PLACE_OPERATORS = _torch_functions("__setitem__", *(f"__i{name}__" for name in ("and", "or", "xor", "pow", "mod")))


@dataclass(frozen=True, kw_only=True)
class TorchCall:
    """The plain, dense tensors that a finished call touched. A call that makes a view or asks for a size has none."""

    name: str
    read: list[Tensor]
    written: list[Tensor]
    # New tensors that the call left unwritten.
    allocated: list[Tensor]
    # Whether the host waits for the result, and whether the call was asked not to wait for a copy.
    waits: bool
    is_non_blocking: bool


def calls_watched(report: Callable[[TorchCall], None]) -> AbstractContextManager[None]:
    """Give `report` each call that a library makes of torch, outside compiled code and torch's backward formulas."""

    def watch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[object], None]:
        inputs = _with_memory([*args, *kwargs.values()])
        versions = [torch_internals.version_of(tensor) for tensor in inputs]

        def finish(result: object) -> None:
            storages = [tensor.untyped_storage() for tensor in inputs]
            new = [tensor for tensor in _with_memory([result]) if tensor.untyped_storage() not in storages]
            changed = list(_changed(func, args, kwargs, dict(zip(inputs, versions, strict=True))))
            if not (new or changed or func in _WAIT):
                return
            reads_nothing = func in _ALLOCATE_ONLY or func in _USE_ONLY_A_SHAPE
            read = [] if reads_nothing else inputs
            if func is Tensor.__setitem__:
                read = _with_memory(args[1:])
            call = TorchCall(
                name=getattr(func, "__name__", str(func)),
                read=read,
                written=[] if func in _ALLOCATE_ONLY else changed + new,
                allocated=new if func in _ALLOCATE_ONLY else [],
                waits=func in _WAIT,
                is_non_blocking=bool(kwargs.get("non_blocking")) or any(arg is True for arg in args),
            )
            report(call)

        return finish

    return tensors.around_each_call(watch)


def _changed(func: Any, args: Sequence[Any], kwargs: dict[str, Any], versions: dict[Tensor, int]) -> Iterator[Tensor]:
    """The inputs that a call has written. `versions` has those of all inputs before it."""
    # A tensor that was made under `inference_mode` has no version. torch's rule for naming its ops then has to do.
    name = getattr(func, "__name__", "")
    is_in_place = func in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    targets = _with_memory([args[0] if is_in_place and args else None, kwargs.get("out")])
    for tensor, version in versions.items():
        is_target = tensor.is_inference() and any(tensor is target for target in targets)
        if is_target or torch_internals.version_of(tensor) != version:
            is_slice = func is Tensor.__setitem__ and _makes_a_view(args[1])
            yield from _with_memory([tensor.detach()[args[1]]]) if is_slice else [tensor]


def _makes_a_view(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(type(part) in (int, slice) or part is Ellipsis for part in parts)


def _with_memory(values: Sequence[object]) -> list[Tensor]:
    """The plain, dense tensors among these that hold something."""
    plain = [each for each in tensors.tensors_among(values) if type(each) in (Tensor, torch.nn.Parameter)]
    dense = [each for each in plain if cuda_internals.storage_of(each) is not None and not each.is_nested]
    return [each for each in dense if each.is_cpu and each.numel()]
