"""Compares a config of a user's op with the reference at both ends of its bucket.

A config is tuned at one size, but its entry serves every size in the bucket. A block that is just large enough for the
tuned size, for example, is wrong at the bucket's high end.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeAlias

from tkernels.autotune.measuring.workers import Failure
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.tables import call_facts
from tkernels.core.tables.table_files import Facts

# For some of a key's buckets, the size to take from each. An empty mapping gives the inputs that were tuned on.
Sizes: TypeAlias = Mapping[int, int]
# Runs a config on inputs of these sizes. It returns the call's facts, or raises `Failure` if the result is wrong.
Compare: TypeAlias = Callable[[Config, Sizes], Facts]

_TUNED_SIZES: Sizes = {}
# A smaller size is never rounded, so its bucket has no other size.
_SMALLEST_BUCKET = 4


class _Ends(NamedTuple):
    low: dict[int, int]
    high: dict[int, int]


class BucketEnds:
    """Compares configs at the ends of one key's buckets.

    Sizes are *usable* if the default config passes at them. Where the default is wrong too, or the op refuses the
    sizes, a failure would say nothing about another config.
    """

    def __init__(self, key: Key, default: Config, compare: Compare) -> None:
        self._default = default
        self._compare = compare
        self._usable: dict[tuple[tuple[int, int], ...], bool] = {}
        sizes = {value for value in key.values() if type(value) is int}
        self._buckets = sorted(size for size in sizes if size >= _SMALLEST_BUCKET and size == keys.bucket(size))

    def trusted_facts(self, config: Config) -> list[Facts]:
        """Return the calls at which the config is right, for `Entry.trusted`. Raise `Failure` if it is ever wrong."""
        if config == self._default:  # The default needs no trust, because it is what would run without an entry.
            return []

        calls = [self._compare(config, _TUNED_SIZES)]
        for corner in self._corners:
            try:
                calls.append(self._compare(config, corner))
            except Failure as failure:
                where = ", ".join(map(str, corner.values()))
                raise Failure(f"at an end of its bucket, with sizes of {where}: {failure}") from None
        return [call_facts.spanned_by(calls)]

    @cached_property
    def _corners(self) -> list[Sizes]:
        """The sizes to compare at: all low, all high, and each one high or low while the rest are the opposite."""
        low, high = self._movable_ends()
        corners = [low, high]
        for bucket in low:
            corners.append(low | {bucket: high[bucket]})
            corners.append(high | {bucket: low[bucket]})

        distinct: list[Sizes] = []
        for corner in corners:
            if corner and corner not in distinct:
                distinct.append(corner)
        return [corner for corner in distinct if self._is_usable(corner)]

    def _movable_ends(self) -> _Ends:
        """The ends of all the buckets, if those are usable together. Otherwise, those of each that can move alone."""
        together = self._usable_ends(self._buckets) if self._buckets else None
        if together is not None:
            return together

        movable = _Ends(low={}, high={})
        for bucket in self._buckets:
            alone = self._usable_ends([bucket])
            if alone is not None:
                movable.low.update(alone.low)
                movable.high.update(alone.high)
        return movable

    def _usable_ends(self, buckets: list[int]) -> _Ends | None:
        """Return the sizes at the low and at the high ends of these buckets, or None unless both are usable."""
        low = {bucket: _low_end(bucket) for bucket in buckets}
        if not self._is_usable(low):
            # An op's `inputs` may make a size a little smaller than it is asked for, and so leave the bucket.
            low = {bucket: (low[bucket] + bucket) // 2 for bucket in buckets}
            if not self._is_usable(low):
                return None

        high = {bucket: keys.bucket_ends(bucket)[1] for bucket in buckets}
        return _Ends(low, high) if self._is_usable(high) else None

    def _is_usable(self, sizes: Sizes) -> bool:
        items = tuple(sizes.items())
        if items not in self._usable:
            try:
                self._compare(self._default, sizes)
                self._usable[items] = True
            except Failure:
                self._usable[items] = False
        return self._usable[items]


def _low_end(bucket: int) -> int:
    """The least size of a bucket, or the next if both ends are even. An odd size is a multiple of no block."""
    least, greatest = keys.bucket_ends(bucket)
    if least % 2 == 0 and greatest % 2 == 0:
        return least + 1
    return least
