"""What is known of a call of a user's op beyond its key, and which calls a few that were compared can vouch for."""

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
    """The facts of the calls that lie between these.

    A size may lie in the range of those that were seen, if it is a multiple of all that they were multiples of. Sizes
    that were always equal must stay so. All else must be as in the first call.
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
    def holds(name: str) -> bool:
        wanted, given = spanned[name], call[name]
        if (bounds := _RANGE.fullmatch(wanted)) and given.isdigit():
            least, greatest, step = map(int, bounds.groups())
            return least <= int(given) <= greatest and int(given) % max(step, 1) == 0
        return given == (call.get(wanted.removeprefix(_SAME_AS)) if wanted.startswith(_SAME_AS) else wanted)

    return spanned.keys() == call.keys() and all(map(holds, call))
