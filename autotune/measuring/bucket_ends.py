"""Comparing a config of a user's op with the reference at both ends of its bucket, all of which its entry serves."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from tkernels.autotune.measuring.workers import Failure
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.tables import call_facts
from tkernels.core.tables.table_files import Facts

# For some of a key's buckets, the size to take from each. With none, the inputs are those that were tuned on.
Sizes: TypeAlias = Mapping[int, int]
# Runs a config on inputs of these sizes. It returns the call's facts, or raises `Failure` if it is wrong.
Compare: TypeAlias = Callable[[Config, Sizes], Facts]


def _ends_of(bucket: int) -> tuple[int, int, int]:
    """The least size, one further in, and the greatest.

    The second is for an op whose `inputs` make a size a little smaller than they are asked for.
    """
    least, greatest = keys.bucket_ends(bucket)
    if least % 2 == greatest % 2 == 0:  # An odd size divides by no block.
        least += 1
    return least, (least + bucket) // 2, greatest


class BucketEnds:
    """An end at which the default config is wrong too, or which the op refuses, says nothing of another config."""

    def __init__(self, key: Key, default: Config, compare: Compare) -> None:
        self._default, self._compare = default, compare
        self._taken: dict[tuple[tuple[int, int], ...], bool] = {}
        sizes = {value for value in key.values() if type(value) is int}
        self._buckets = sorted(size for size in sizes if size >= 4 and size == keys.bucket(size))

    def _is_taken(self, sizes: Sizes) -> bool:
        items = tuple(sizes.items())
        if items not in self._taken:
            self._taken[items] = False
            with suppress(Failure):
                self._compare(self._default, sizes)
                self._taken[items] = True
        return self._taken[items]

    def _both_ends(self, buckets: list[int]) -> tuple[Sizes, Sizes] | None:
        """The sizes with these buckets at their low ends, and at their high ones, if the op takes both."""
        low, inner_low, high = ({bucket: _ends_of(bucket)[end] for bucket in buckets} for end in range(3))
        taken_low = next((sizes for sizes in (low, inner_low) if self._is_taken(sizes)), None)
        return (taken_low, high) if taken_low is not None and self._is_taken(high) else None

    @cached_property
    def _corners(self) -> list[Sizes]:
        """All sizes low, all high, and each one high or low against the rest. A size that cannot move stays."""
        low: dict[int, int] = {}
        high: dict[int, int] = {}
        together = self._both_ends(self._buckets) if self._buckets else None
        for ends in [together] if together else [self._both_ends([bucket]) for bucket in self._buckets]:
            if ends is not None:
                low, high = low | dict(ends[0]), high | dict(ends[1])
        corners = [low, high]
        for bucket in low:
            corners += [low | {bucket: high[bucket]}, high | {bucket: low[bucket]}]
        distinct = [sizes for at, sizes in enumerate(corners) if sizes and sizes not in corners[:at]]
        return [*filter(self._is_taken, distinct)]

    def trusted_facts(self, config: Config) -> list[Facts]:
        """The calls at which the config is known to be right, for `Entry.trusted`. Raises `Failure` if it is wrong."""
        if config == self._default:  # It needs no trust for as long as it is the default.
            return []
        calls = [self._compare(config, {})]
        for corner in self._corners:
            try:
                calls.append(self._compare(config, corner))
            except Failure as failure:
                where = ", ".join(map(str, corner.values()))
                raise Failure(f"at an end of its bucket, with sizes of {where}: {failure}") from None
        return [call_facts.spanned_by(calls)]
