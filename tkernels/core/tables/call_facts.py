"""For which calls of a user's op a tuned config is trusted.

A call's *facts* are what its key rounds away: exact sizes, scalars, dtypes and layouts, all as text. The tuner compares
a config with the reference on a few calls, and `spanned_by` sums their facts up for the table. At run time, `covers`
says whether a new call lies between those.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from tkernels.core import inference, keys
from tkernels.core.parameters import Parameters
from tkernels.core.tables.table_files import Facts

_RANGE = re.compile(r"(\d+) to (\d+) by (\d+)")
_SAME_AS = "same as "


def _text(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, torch.Tensor):
        return "tensor"
    is_plain = value is None or isinstance(value, (int, float, str, torch.dtype))
    return str(value) if is_plain else type(value).__name__


def facts_of(parameters: Parameters, args: Sequence[Any]) -> Facts:
    """Every scalar, and each tensor's dtype, layout and sizes."""
    named = zip(parameters.names_for(args), args, strict=True)
    facts = {name: _text(value) for name, value in named if not isinstance(value, torch.Tensor)}
    for name, tensor in inference.named_tensors(parameters, args):
        layout = "dense" if tensor.is_contiguous() else f"strides {tensor.stride()}"
        alignment = "" if tensor.storage_offset() * tensor.itemsize % 16 == 0 else ", unaligned"
        facts[name] = f"{keys.dtype_name(tensor.dtype)}, {layout}{alignment}"
        facts |= {f"{name}.{dim}": str(size) for dim, size in enumerate(tensor.shape)}
    return facts


def spanned_by(calls: Sequence[Facts]) -> Facts:
    """One set of facts that describes these calls and all that lie between them.

    - A size that varied becomes a range, such as "91 to 181 by 1". The step is the gcd of its values.
    - A size that always equalled an earlier one becomes "same as x.0".
    - Every other fact is that of the first call.
    """
    first = calls[0]
    alike = [call for call in calls if call.keys() == first.keys() and _differ_only_in_sizes(call, first)]
    spanned = dict(first)
    ranged: dict[tuple[str, ...], str] = {}
    for name in first:
        values = tuple(call[name] for call in alike)
        if values in ranged:
            spanned[name] = _SAME_AS + ranged[values]
        elif len(set(values)) > 1:
            sizes = [*map(int, values)]
            spanned[name] = f"{min(sizes)} to {max(sizes)} by {math.gcd(*sizes)}"
            ranged[values] = name
    return spanned


def _differ_only_in_sizes(call: Facts, other: Facts) -> bool:
    return all(call[name] == other[name] or (call[name].isdigit() and other[name].isdigit()) for name in call)


def covers(spanned: Facts, call: Facts) -> bool:
    """Whether a call is one of those that a result of `spanned_by` describes."""

    def holds(name: str) -> bool:
        wanted, given = spanned[name], call[name]
        if (bounds := _RANGE.fullmatch(wanted)) and given.isdigit():
            least, greatest, step = map(int, bounds.groups())
            return least <= int(given) <= greatest and int(given) % max(step, 1) == 0
        if wanted.startswith(_SAME_AS):
            return given == call.get(wanted.removeprefix(_SAME_AS))
        return given == wanted

    return spanned.keys() == call.keys() and all(map(holds, call))
