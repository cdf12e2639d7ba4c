"""Comparing a kernel's result with its reference's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tkernels.core.arguments import map_tensors
from tkernels.core.dtypes import as_signed, has_few_torch_ops


def copy_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """Arguments with the same strides and alignment that share no memory with these."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(copy, args)


def _differing(actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> torch.Tensor:
    if actual.is_complex():
        parts = (torch.view_as_real(tensor.resolve_conj()) for tensor in (actual, expected))
        return _differing(next(parts), next(parts), atol, rtol).any(-1)
    if actual.is_floating_point() and (atol or rtol):
        if actual.itemsize < 4:  # In a narrow float the allowance itself would be rounded, perhaps to 0.
            actual, expected = actual.float(), expected.float()
        return ~torch.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if "float8" in str(actual.dtype):
        return (as_signed(actual) != as_signed(expected)) & ~(actual.float().isnan() & expected.float().isnan())
    if not actual.is_floating_point() or has_few_torch_ops(actual.dtype):
        return as_signed(actual) != as_signed(expected)
    return (as_signed(actual) != as_signed(expected)) & ~(actual.isnan() & expected.isnan())


def assert_same(
    actual: Any,
    expected: Any,
    tolerance: float = 0.0,
    name: str = "the result",
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Raise AssertionError unless two tensors, or tuples of them, agree in shape, dtype and every bit.

    Any NaN equals any other. Floats may differ by `atol + rtol * abs(expected)`, and `tolerance` sets both.
    """
    atol, rtol = (tolerance if each is None else each for each in (atol, rtol))
    if isinstance(expected, (tuple, list)):
        if not isinstance(actual, (tuple, list)) or len(actual) != len(expected):
            raise AssertionError(f"{name} should be {len(expected)} tensors")
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(pair[0], pair[1], name=f"output {position}", atol=atol, rtol=rtol)
        return
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(
            f"{name} is {actual.dtype} {tuple(actual.shape)}, but should be {expected.dtype} {tuple(expected.shape)}"
        )
    actual, expected = actual.detach().resolve_neg(), expected.detach().resolve_neg().to(actual.device)
    differing = _differing(actual, expected, atol, rtol)
    if differing.any():
        first = tuple(map(int, np.unravel_index(int(differing.reshape(-1).byte().argmax()), differing.shape)))
        raise AssertionError(
            f"{name} differs in {int(differing.sum())} of {actual.numel()} elements; "
            f"at {first} it is {actual[first].item()}, but should be {expected[first].item()}"
        )
