"""Compares two versions of the tuning tables, for a review."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tkernels.core.tables.table_files import Entry


class WinnerChange(NamedTuple):
    """One of the two is None if a key was added or removed."""

    old: Entry | None
    new: Entry | None


def changed_winners(old: Iterable[Entry], new: Iterable[Entry]) -> tuple[list[WinnerChange], int]:
    """Return the changes, and the number of entries whose winner stayed. A new time alone is no change."""
    by_key: dict[tuple[str, str, str], tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((old, new)):
        for entry in entries:
            by_key[entry.op, entry.device, json.dumps(entry.key, sort_keys=True)][side].append(entry)

    pairs = [pair for key in sorted(by_key) for pair in _paired(*by_key[key])]
    changes = [pair for pair in pairs if not _has_same_winner(pair)]
    return changes, len(pairs) - len(changes)


def _paired(old: list[Entry], new: list[Entry]) -> list[WinnerChange]:
    """Pair the entries of one key. One for an edited kernel or a new Triton is compared with the one before it."""
    old_by_slot = {entry.slot: entry for entry in old}
    new_slots = {entry.slot for entry in new}
    gone = [entry for entry in old if entry.slot not in new_slots]
    pairs = []
    for entry in new:
        earlier = old_by_slot.get(entry.slot) or (gone.pop() if gone else old[-1] if old else None)
        pairs.append(WinnerChange(earlier, entry))
    return pairs + [WinnerChange(entry, None) for entry in gone]


def _has_same_winner(pair: WinnerChange) -> bool:
    old, new = pair
    return old is not None and new is not None and (old.config, old.winner) == (new.config, new.winner)
