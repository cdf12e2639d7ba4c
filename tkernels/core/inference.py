"""Defaults for the fields that a declaration leaves out: the shape rule, the key, the inputs and the bytes moved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tkernels.core import keys
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.context import call_nested
from tkernels.core.keys import Key
from tkernels.core.parameters import Parameters
from tkernels.core.private.torch_internals import FakeTensor
from tkernels.shapes import TensorMeta

_NO_VALUE = object()


def listed(outputs: Any) -> Sequence[Any]:
    """An op's results, or their metas, as a sequence."""
    if outputs is None:
        return ()
    return outputs if isinstance(outputs, (tuple, list)) else (outputs,)


def metas_of_reference(name: str, reference: Callable[..., Any], args: Sequence[Any]) -> Any:
    """What `reference` gives on tensors with no data, as the metas of contiguous tensors."""

    def without_data(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device=None if isinstance(tensor, FakeTensor) else "meta")

    try:
        with torch.no_grad():
            result = call_nested(reference, *map_tensors(without_data, args))
    except Exception as error:
        error.add_note(f"The reference of {name} ran on meta tensors. If it needs data, give meta=.")
        raise
    if result is None:
        return None
    metas = tuple([TensorMeta(tensor.shape, tensor.dtype) for tensor in listed(result)])
    return metas[0] if isinstance(result, torch.Tensor) else metas


def bytes_of_each_tensor(args: Sequence[Any], outputs: Any) -> int:
    written = sum(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in listed(outputs))
    return written + sum(tensor.nbytes for tensor in tensors_in(args))


def named_tensors(parameters: Parameters, args: Sequence[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, arg in zip(parameters.names_for(args), args, strict=True):
        if isinstance(arg, torch.Tensor):
            yield name, arg
        else:
            yield from ((f"{name}[{at}]", tensor) for at, tensor in enumerate(tensors_in([arg])))


def key_of_tensors(parameters: Parameters, args: Sequence[Any]) -> Key:
    """The default key: each tensor's dtype, layout and bucketed sizes.

    A matrix `x` gets the fields `x` for its dtype, `x.layout`, `x.0` and `x.1`.
    """
    key: Key = {}
    for name, tensor in named_tensors(parameters, args):
        key[name] = keys.dtype_name(tensor.dtype)
        key[f"{name}.layout"] = "dense" if tensor.is_contiguous() else "strided"
        for dim, size in enumerate(tensor.shape):
            key[f"{name}.{dim}"] = keys.bucket(size)
    return key


def random_arguments(
    parameters: Parameters,
    key: Key,
    example: Sequence[Any] | None,
    device: torch.device,
    seed: int,
    sizes: Mapping[int, int],
) -> tuple[Any, ...]:
    """Random arguments for a key that `key_of_tensors` made. Scalars come from `example`, or else take their defaults.

    `sizes` maps some of the key's buckets to the exact size to draw.
    """
    generator = torch.Generator(device).manual_seed(seed)
    models = dict(named_tensors(parameters, example)) if example is not None else {}
    # Prefer the example's own sizes. An op may accept only one size of a bucket, such as a head size of 64.
    exact = {keys.bucket(size): size for model in models.values() for size in model.shape} | dict(sizes)

    def draw(name: str) -> torch.Tensor:
        dtype = keys.dtype_named(key[name])
        buckets = [int(key[f"{name}.{dim}"]) for dim in range(len(key)) if f"{name}.{dim}" in key]
        # Any other size is drawn a little short of its power of two, so that the kernel's masks matter.
        shape = [exact.get(size, size - size // 16) for size in buckets]
        if not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"valid values for {name}, which is {key[name]}, cannot be guessed; give inputs=")
        drawn = torch.randn(shape, generator=generator, device=device, dtype=dtype if dtype.itemsize > 1 else None)
        if key.get(f"{name}.layout") == "strided" and shape:
            return drawn.new_empty((*shape[:-1], 2 * shape[-1]), dtype=dtype)[..., ::2].copy_(drawn)
        return drawn.to(dtype)

    def value_of(name: str, fallback: Any) -> Any:
        if name in key:
            return draw(name)
        if items := [draw(f"{name}[{at}]") for at in range(len(key)) if f"{name}[{at}]" in key]:
            return items
        if fallback is _NO_VALUE:
            raise ValueError(f"the key has no tensor {name}, and no default or example gives its value; give inputs=")
        return None if tensors_in([fallback]) else fallback

    if example is None:
        return tuple([value_of(name, parameters.defaults.get(name, _NO_VALUE)) for name in parameters.names])
    return tuple(map(value_of, parameters.names_for(example), example))
