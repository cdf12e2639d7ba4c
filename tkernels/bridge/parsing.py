"""Arguments as torch's own parser takes them."""

from numbers import Integral, Real
from typing import Any

import torch

# torch takes numpy's names too, and calls a scalar input `self`.
_KEYWORDS = {"axis": "dim", "x": "input", "a": "input", "x1": "input", "input": "input", "self": "input"}
has_no_aliases = _KEYWORDS.keys().isdisjoint


def without_aliases(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` under the names that our functions use."""
    renamed = {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    if len(renamed) < len(kwargs):
        raise TypeError("an argument is given under two names")
    if "input" in renamed and isinstance(renamed["input"], torch.Tensor) == ("self" in kwargs):
        raise TypeError("a tensor is passed as input=, and a number as self=")
    return renamed


def integer(value: Any) -> int:
    """`value` as an int. NumPy's integers and 0-D integer tensors are accepted, but a bool is not."""
    if type(value) is int:
        return value
    number = value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"expected an int, not {type(number).__name__}")
    return int(number)


def tensor_or_number(value: Any) -> Any:
    """Turn one of NumPy's numbers into Python's. Anything else is returned as it is."""
    if isinstance(value, torch.Tensor) or type(value) is bool or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def check_flags(first: object, second: object = False) -> None:
    if type(first) is not bool or type(second) is not bool:
        raise TypeError("a flag must be True or False")
