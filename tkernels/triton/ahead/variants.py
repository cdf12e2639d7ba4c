"""Derives from a kernel's recorded launches those that a program would make at other lengths.

Triton compiles a kernel apart for an integer that is 1, a multiple of 16, or neither. So an integer that varied in the
recording gets a *variant* of each kind. Integers that were always equal are one *length*, and change together.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tkernels.autotune.recording.outlines import Path, with_numbers
from tkernels.autotune.recording.shapes_file import Launch

# The places among a launch's arguments that hold one length. They are scalars, or sizes of tensors.
Length: TypeAlias = list[Path]

# Each length triples the variants of a launch, so this allows 81.
MOST_LENGTHS = 4


def varied_lengths(launches: Sequence[Launch], *, fixed: Collection[str] = ()) -> list[Length]:
    """The lengths that differ between these launches, apart from those of the `fixed` arguments."""
    integers = [_integers_of(launch) for launch in launches]
    lengths: defaultdict[tuple[int | None, ...], Length] = defaultdict(list)
    for path in dict.fromkeys(path for each in integers for path in each):
        values = tuple(each.get(path) for each in integers)
        if path[0] not in fixed and len(set(values) - {None}) > 1:
            lengths[values].append(path)
    return list(lengths.values())


def has_scalar(length: Length, *, other_than: Collection[str]) -> bool:
    """Whether a length is passed as an integer, and is not only the size of some tensors."""
    return any("shape" not in path[1:] and path[0] not in other_than for path in length)


def form_of(launch: Launch) -> str:
    """Text that is the same for launches that differ only in their numbers."""
    return repr(with_numbers(launch.arguments, lambda path, number: None))


def variants_of(launch: Launch, lengths: Sequence[Length]) -> Iterator[Launch]:
    """Yield the launch with each combination of the three kinds of value for these lengths."""
    integers = _integers_of(launch)
    present = [length for length in lengths if length[0] in integers]
    for values in itertools.product(*(_one_of_each_kind(integers[length[0]]) for length in present)):
        yield with_lengths(launch, list(zip(present, values, strict=True)))


def near_powers_of_two(launch: Launch, lengths: Sequence[Length]) -> Iterator[Launch]:
    """Yield the launch with its lengths at their next powers of two, and then 16 below those.

    Heuristics often ask whether a block divides a length. Among the multiples of 16, these give both answers.
    """
    integers = _integers_of(launch)
    large = [length for length in lengths if integers.get(length[0], 0) > 32]
    for below in (0, 16):
        yield with_lengths(launch, [(length, 2 ** (integers[length[0]] - 1).bit_length() - below) for length in large])


def with_lengths(launch: Launch, values: Sequence[tuple[Length, int]]) -> Launch:
    new = {path: value for length, value in values for path in length}

    def change(path: Path, number: Any) -> Any:
        return new.get(path, number)

    return replace(launch, args=_changed(launch.args, change), kwargs=_changed(launch.kwargs, change))


def _one_of_each_kind(value: int) -> tuple[int, int, int]:
    """They have the value's next power of two where they can, since a block size is often computed from that."""
    if value < 16:  # It may be a flag or a dimension, so it is kept as one of the three.
        return 1, (value if value % 16 == 0 else 16), (value if value % 16 and value != 1 else 2)
    return 1, value + -value % 16, (value if value % 16 else max(value - 1, 17))


def _integers_of(launch: Launch) -> dict[Path, int]:
    integers = {}

    def note(path: Path, number: Any) -> None:
        # A tensor's strides follow from its sizes, and Triton does not specialise on the fields of a descriptor.
        if type(number) is int and "strides" not in path[1:] and "fields" not in path[1:]:
            integers[path] = number

    _changed(launch.arguments, note)
    return integers


def _changed(arguments: dict[str, Any], change: Any) -> dict[str, Any]:
    return {name: with_numbers(outline, change, (name,)) for name, outline in arguments.items()}
