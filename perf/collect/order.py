"""Orders work breadth first, so that a stage that is cut short has seen a little of everything."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def in_turns(items: Iterable[Item], group_of: Callable[[Item], Hashable]) -> list[Item]:
    """Return the first item of each group, then the second of each, and so on."""
    seen: Counter[Hashable] = Counter()

    def place_in_group(item: Item) -> int:
        group = group_of(item)
        seen[group] += 1
        return seen[group]

    # `sorted` calls the key once for each item, in order, and keeps the order of items with equal keys.
    return sorted(items, key=place_in_group)
