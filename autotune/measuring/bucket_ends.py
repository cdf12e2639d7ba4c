"""Comparing a config of a user's op with the reference at both ends of its bucket, all of which its entry serves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from tkernels.autotune.measuring.workers import Failure
from tkernels.core import keys
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.tables import Facts

# For some of a key's buckets, the size to take from each. With none, the inputs are those that were tuned on.
Sizes: TypeAlias = Mapping[int, int]
# Runs a config on inputs of these sizes. It returns the call's flags and sizes, or raises `Failure` if it is wrong.
Compare: TypeAlias = Callable[[Config, Sizes], tuple[Facts, Facts]]


def _ends_of(bucket: int) -> tuple[list[int], list[int]]:
    """The sizes to try for the low end and for the high one. The first that the op's `inputs` can make is taken."""
    least, greatest = keys.bucket_ends(bucket)
    if least % 2 == greatest % 2 == 0:  # An odd size divides by no block.
        least += 1
    # `inputs` may make a size a little smaller than the one that it is asked for, and so leave the bucket.
    return [*dict.fromkeys([least, (least + bucket) // 2])], [greatest]


class BucketEnds:
    """An end at which the default config is wrong too, or which the op refuses, says nothing of another config."""

    def __init__(self, key: Key, default: Config, compare: Compare) -> None:
        self._default, self._compare = default, compare
        sizes = {value for value in key.values() if type(value) is int}
        self._buckets = sorted(size for size in sizes if size >= 4 and size == keys.bucket(size))

    def _first_taken(self, candidates: Sequence[Sizes]) -> Sizes | None:
        for sizes in candidates:
            with suppress(Failure):
                self._compare(self._default, sizes)
                return sizes
        return None

    def _both_ends(self, buckets: list[int]) -> list[Sizes]:
        """The sizes with these buckets at their low ends, and at their high ones. None unless the op takes both."""
        found = []
        for side in (0, 1):
            choices = {bucket: _ends_of(bucket)[side] for bucket in buckets}
            outermost = {bucket: sizes[0] for bucket, sizes in choices.items()}
            innermost = {bucket: sizes[-1] for bucket, sizes in choices.items()}
            if (sizes := self._first_taken([outermost, innermost][: 1 + (outermost != innermost)])) is None:
                return []
            found.append(sizes)
        return found

    @cached_property
    def _ends(self) -> list[Sizes]:
        if not self._buckets:
            return []
        if together := self._both_ends(self._buckets):
            return together
        apart = self._buckets if len(self._buckets) > 1 else []
        return [sizes for bucket in apart for sizes in self._both_ends([bucket])]

    def trusted_facts(self, config: Config) -> Facts:
        """What all the calls had in common at which the config was found right. Raises `Failure` if it is wrong."""
        if config == self._default:  # It is what a call gets with no table.
            return {}
        flags, sizes = self._compare(config, {})
        shared = sizes.items() | flags.items()
        for end in self._ends:
            try:
                end_flags, end_sizes = self._compare(config, end)
            except Failure as failure:
                where = ", ".join(map(str, end.values()))
                raise Failure(f"at an end of its bucket, with sizes of {where}: {failure}") from None
            shared &= end_sizes.items() | end_flags.items()
        return dict(sorted(shared))
