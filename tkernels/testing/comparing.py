"""`assert_same`, which compares two results exactly or within a tolerance, and the copying of arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tkernels.core.arguments import map_tensors
from tkernels.core.dtypes import as_signed, has_few_torch_ops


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
    atol = tolerance if atol is None else atol
    rtol = tolerance if rtol is None else rtol

    if isinstance(expected, (tuple, list)):
        if not isinstance(actual, (tuple, list)) or len(actual) != len(expected):
            raise AssertionError(f"{name} should be {len(expected)} tensors")
        for position, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_same(actual_item, expected_item, name=f"output {position}", atol=atol, rtol=rtol)
        return

    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(
            f"{name} is {actual.dtype} {tuple(actual.shape)}, but should be {expected.dtype} {tuple(expected.shape)}"
        )

    actual = actual.detach().resolve_neg()
    expected = expected.detach().resolve_neg().to(actual.device)
    differing = _differing(actual, expected, atol, rtol)
    if differing.any():
        flat_index = int(differing.reshape(-1).byte().argmax())
        first = tuple(map(int, np.unravel_index(flat_index, differing.shape)))
        raise AssertionError(
            f"{name} differs in {int(differing.sum())} of {actual.numel()} elements; "
            f"at {first} it is {actual[first].item()}, but should be {expected[first].item()}"
        )


def _differing(actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> torch.Tensor:
    """A mask of the elements that differ."""
    if actual.is_complex():
        actual_parts = torch.view_as_real(actual.resolve_conj())
        expected_parts = torch.view_as_real(expected.resolve_conj())
        return _differing(actual_parts, expected_parts, atol, rtol).any(-1)

    if actual.is_floating_point() and (atol or rtol):
        if actual.itemsize < 4:  # In a narrow float the tolerance itself would be rounded, perhaps to 0.
            actual, expected = actual.float(), expected.float()
        return ~torch.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)

    # Comparing bits tells 0.0 from -0.0. It also tells one NaN from another, which is undone below.
    bits_differ = as_signed(actual) != as_signed(expected)
    if "float8" in str(actual.dtype):
        return bits_differ & ~(actual.float().isnan() & expected.float().isnan())
    if not actual.is_floating_point() or has_few_torch_ops(actual.dtype):
        return bits_differ
    return bits_differ & ~(actual.isnan() & expected.isnan())


def copy_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """Copy each tensor among the arguments into new memory, keeping its strides and its alignment."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return map_tensors(copy, args)


def are_same(tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    try:
        assert_same(tensors, others)
    except AssertionError:
        return False
    return True
