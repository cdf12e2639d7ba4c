"""Breadth before depth, so that a stage that is cut short has seen a little of everything."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def in_turns(items: Iterable[Item], group_of: Callable[[Item], Hashable]) -> list[Item]:
    """The first of each group, then the second of each, and so on."""
    turns: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[group_of(item)]))
