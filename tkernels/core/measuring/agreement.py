"""Whether two configs of one kernel gave the same result, and how much that shows. See `agree` and `evidence_of`.

Throughout, `start` is what an output held before the launch: its own values, or the marker that `poison` writes.
A `size` is the absolute value of an element.
"""

import enum
from collections.abc import Iterable

import torch

from tkernels.core.dtypes import as_signed

# Repeated, these bytes are a NaN in every float of 16 bits or more. The executor knows them: see its poison.c.
_POISON_PAIR = b"\xfd\x7f"
_POISON_BYTE = b"\xa5"
# The share of a value that counts as rounding, by the name in Triton's IR of the coarsest type that a kernel uses.
ROUNDING = {"f64": 1e-10, "f32": 1e-4, "tf32": 4e-3, "f16": 4e-3, "bf16": 3e-2, "f8": 3e-2}
# Calls that settle nothing are checked this many times for one key. Each check costs a few launches and a wait.
MOST_CHECKS = 100

_TYPE_NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# A value above this many times the median is left out of the typical size.
_OUTLIER = 32
_SAMPLED_VALUES = 2**16
# A value that fails by the output's typical size is judged again by that of its neighbours on each side.
_NEIGHBOURS = 32
# If more values than this fail, the results simply differ.
_MOST_JUDGED_LOCALLY = 4096
# One integer in this many may have been rounded the other way.
_ROUNDED_INTEGERS = 200


class Evidence(enum.IntEnum):
    """What agreement on one call says about other calls."""

    # No output varies, as on an empty grid or on inputs of zeros.
    NONE = 0
    # Some output varies, but another does not, or an input is constant. A fault may be hidden there.
    WEAK = 1
    FULL = 2


def poison(tensor: torch.Tensor) -> torch.Tensor:
    """Fill an output with a marker that no kernel is likely to write, so that an unwritten element shows."""
    bits = as_signed(as_real(tensor))
    pattern = _POISON_PAIR * (bits.itemsize // 2) or _POISON_BYTE
    bits.fill_(int.from_bytes(pattern, "little", signed=True))
    return tensor


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_signed(first), as_signed(second))


def changed(result: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Which elements differ in any bit."""
    return as_signed(result) != as_signed(start)


def rounding_of(dtype: torch.dtype) -> float:
    return ROUNDING[_TYPE_NAMES.get(dtype, "f8")] if dtype.is_floating_point else 0.0


def _typical(sizes: torch.Tensor) -> float:
    """The root mean square of the distinct sizes, without NaNs and outliers.

    Counting each size once keeps a mask's fill value from dominating.
    """
    usable = sizes[sizes.isfinite() & (sizes > 0)]
    distinct = usable[:: len(usable) // _SAMPLED_VALUES + 1].unique()
    if not len(distinct):
        return 0.0
    return float(distinct[distinct <= _OUTLIER * distinct.median()].square().mean().sqrt())


def _typical_near(sizes: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """For each place, the median of the distinct sizes around it. Rows may differ widely in scale."""
    around = places[:, None] + torch.arange(-_NEIGHBOURS, _NEIGHBOURS + 1, device=places.device)
    near = sizes[around.clamp(0, len(sizes) - 1)].sort(dim=1).values
    is_repeat = torch.nn.functional.pad(near[:, 1:] == near[:, :-1], (1, 0))
    return near.masked_fill(is_repeat | ~near.isfinite(), torch.nan).nanquantile(0.5, dim=1, interpolation="lower")


def _is_within(gap: torch.Tensor, sizes: torch.Tensor, share: float, slack: torch.Tensor | float = 0.0) -> bool:
    """Whether each gap between two results is small enough to be rounding.

    The error of a sum follows the size of its terms, not of its result. So a value may be off by a share of the
    output's typical size, as well as of its own.
    """
    own = slack + share * sizes.nan_to_num(0, 0, 0)
    places = (gap > own + share * _typical(sizes)).nonzero()[:, 0]
    if len(places) == 0:
        return True
    if len(places) > _MOST_JUDGED_LOCALLY:
        return False
    return bool((gap[places] <= own[places] + share * _typical_near(sizes, places)).all())


def _floats_agree(actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor, rounding: float) -> bool:
    last_places = 2 * torch.finfo(expected.dtype).eps
    share = max(rounding, last_places)
    is_written = changed(expected, start).reshape(-1)
    actual, expected, start = (each.double().reshape(-1) for each in (actual, expected, start))
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    gap = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
    if not _is_within(gap, expected.abs().where(is_written, torch.nan), share):
        return False
    # An update in place can be far smaller than the value, and must agree by itself too.
    is_update = start.isfinite() & (start != 0)
    if not is_update.any():
        return True
    updates = (expected - start).abs().where(is_written & is_update, torch.nan)
    return _is_within(gap * is_update, updates, share, slack=2 * last_places * start.abs().nan_to_num(0, 0, 0))


def _rounded_integers_agree(actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> bool:
    differs = changed(actual, expected)
    if differs.sum() * _ROUNDED_INTEGERS > changed(expected, start).sum():
        return False
    gap = as_signed(actual)[differs] - as_signed(expected)[differs]  # It wraps, as unsigned values need.
    return bool(((gap == 1) | (gap == -1)).all())


def agree(
    actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor, rounding: float, rounds_to_integers: bool = False
) -> bool:
    """Whether two results differ by no more than rounding.

    Args:
        rounding: The share of a float that rounding may cost.
        rounds_to_integers: Whether the kernel makes integers of floats. A few of them may then differ by 1.
    """
    if same_bits(actual, expected):
        return True
    if expected.is_floating_point():
        return _floats_agree(actual, expected, start, rounding)
    return rounds_to_integers and _rounded_integers_agree(actual, expected, start)


def varies(result: torch.Tensor, start: torch.Tensor) -> bool:
    """Whether a launch wrote two different finite values, or just one value that is not zero."""
    is_written = changed(result, start)
    values = result.double()[is_written] if result.is_floating_point() else as_signed(result)[is_written]
    is_single = len(values) == 1
    values = values[values.isfinite()]
    if len(values) == 0:
        return False
    return bool((values != (0 if is_single else values[0])).any())


def is_constant(tensor: torch.Tensor) -> bool:
    """Whether it has several elements, all the same."""
    bits = as_signed(tensor)
    return bits.numel() > 1 and bool(bits.amin() == bits.amax())


def evidence_of(outputs_vary: Iterable[bool], inputs: Iterable[torch.Tensor]) -> Evidence:
    """How much agreement on one call shows. `inputs` are the tensors that the kernel only reads."""
    outputs_vary = list(outputs_vary)
    if not any(outputs_vary):
        return Evidence.NONE
    has_flat_input = any(is_constant(each) for each in inputs if each.is_floating_point())
    return Evidence.FULL if all(outputs_vary) and not has_flat_input else Evidence.WEAK
