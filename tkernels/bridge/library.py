"""Defining an overload in `torch.ops.tkernels`, with its kernel, its fake kernel and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tkernels.bridge.gradients import standalone
from tkernels.core.arguments import check_one_device, tensors_in
from tkernels.core.declaration import Function
from tkernels.core.inference import listed
from tkernels.core.private import torch_internals
from tkernels.core.private.torch_internals import hidden_from_dynamo
from tkernels.shapes import TensorMeta
from tkernels.shapes.sizes import is_unknown

_WAITS_FOR_DEVICE = (torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe)

# `(args, compute)` to the call's result, joined to autograd's graph. `args` are in the order of the schema, and
# `compute()` gives the result with no gradient.
Differentiate = Callable[[Sequence[Any], Callable[[], Any]], Any]


def _in_shape_of(structure: Any, items: Sequence[Any]) -> Any:
    """`items` as a tuple if `structure` is one. Otherwise the only item, or None."""
    if isinstance(structure, (tuple, list)):
        return tuple(items)
    return items[0] if items else None


def _empty_like(meta: TensorMeta | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(meta, torch.Tensor):
        return meta
    shape = [torch.library.get_ctx().new_dynamic_size() if is_unknown(size) else size for size in meta.shape]
    return torch.empty(shape, dtype=meta.dtype, device=device, memory_format=meta.memory_format)


def _as_promised(result: Any, inputs: Sequence[torch.Tensor], rule: Callable[[], Any]) -> Any:
    """The result, with the strides that the fake kernel gave and with memory of its own. Compiled code trusts both."""
    outputs = [standalone(output, inputs) for output in listed(result)]
    outputs = [output.clone() if output.storage_offset() else output for output in outputs]
    if any(output.ndim in (4, 5) or not output.is_contiguous() for output in outputs):
        pairs = zip(outputs, listed(rule()), strict=True)
        outputs = [
            each if isinstance(meta, torch.Tensor) else each.contiguous(memory_format=meta.memory_format)
            for each, meta in pairs
        ]
    return _in_shape_of(result, outputs)


def define(
    library: torch.library.Library,
    schema: str,
    implementation: Function,
    rule: Function,
    differentiate: Differentiate,
    in_torch: Function | None,
    *,
    waits: bool = False,
) -> Any:
    """Define one overload, and return it.

    Args:
        rule: Gives the metas of the results, or tensors like them where no meta can hold the strides.
        in_torch: The same function in torch's own ops, which `torch.func` and forward AD get in its place.
        waits: Whether it waits for the device, to learn the length of a result.
    """
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *(_WAITS_FOR_DEVICE if waits else ())))
    name = schema.partition("(")[0]
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.tkernels, packet), variant or "default")

    @hidden_from_dynamo
    def on_device(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch_internals.without_autocast():
            result = implementation(*args, **kwargs)
            return _as_promised(result, tensors_in([*args, *kwargs.values()]), lambda: rule(*args, **kwargs))

    def fake(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.without_autocast():
            metas = rule(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        check_one_device(packet, tensors)
        return _in_shape_of(metas, [_empty_like(meta, tensors[0].device) for meta in listed(metas)])

    # `torch.library.register_autograd` would give forward AD zero tangents, and refuse `torch.func.grad` and mutation.
    @hidden_from_dynamo
    def with_autograd(*args: Any, **kwargs: Any) -> Any:
        if in_torch is not None and torch_internals.is_under_func_or_forward_ad():
            return in_torch(*args, **kwargs)

        def compute() -> Any:
            with torch_internals.below_autograd():
                return overload(*args, **kwargs)

        return differentiate(torch_internals.all_arguments(overload, args, kwargs), compute)

    library.impl(name, on_device, "CompositeExplicitAutograd")
    library.impl(name, with_autograd, "Autograd")
    if in_torch is not None:
        library.impl(name, in_torch, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(overload, fake, lib=library)
    return overload
