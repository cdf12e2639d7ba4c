"""Finds the table entries that may serve a call of a library's kernel, and puts their configs in order."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from tkernels.core import keys
from tkernels.core.tables import lookup
from tkernels.core.tables.lookup import Choice, Stored
from tkernels.core.tables.table_files import Entry
from tkernels.triton.calls import KernelCall


class KernelEntries:
    """The entries that were measured on one GPU model for a call's kernel.

    An entry belongs to the kernel if it has the kernel's identity or its name. With the identity alone, the kernel has
    moved to another module. With the name alone, it has been edited since.
    """

    def __init__(self, call: KernelCall, model: str | None) -> None:
        self._call = call
        # The entries of this identity, and those of the kernel before an edit.
        self._current: list[Stored] = []
        self._edited: list[Stored] = []
        # The same for entries of table formats 1 and 2, whose keys and hashes were made differently.
        self._released: list[Stored] = []
        self._released_and_edited: list[Stored] = []

        kernel = call.kernel
        hashes = [kernel.kernel_hash]
        # The older hash is slow to compute, and would add to every program's first step.
        if any(entry.is_comparable is None and entry.device == model for entry, _ in lookup.all_entries()):
            hashes.append(call.autotuned.released_hash)
        for entry, path in lookup.entries_of(kernel.name, *hashes):
            if entry.device != model or entry.kind != "measured":
                continue
            has_older_format = entry.is_comparable is None
            if has_older_format:
                group = self._released if entry.kernel_hash in hashes else self._released_and_edited
            else:
                group = self._current if entry.kernel_hash == kernel.kernel_hash else self._edited
            group.append((entry, path))

        self._current.sort(key=self._differences)
        self._released.sort(key=self._differences)

    def _differences(self, stored: Stored) -> tuple[bool, bool, bool]:
        """A sort key that prefers the same list of configs, then the same Triton, and then the same name."""
        entry, _ = stored
        has_other_configs = entry.space_hash != self._call.space_hash
        has_other_triton = not lookup.is_for_this_triton(entry)
        has_other_name = entry.op != self._call.kernel.name
        return has_other_configs, has_other_triton, has_other_name

    def current_entry(self) -> Entry | None:
        """The entry that tuning this call would replace. It has the same identity, key, list of configs and Triton."""
        call = self._call
        for entry, _ in self._current:
            if entry.key == call.key and entry.space_hash == call.space_hash and lookup.is_for_this_triton(entry):
                return entry
        return None

    def for_this_key(self) -> list[tuple[Entry, bool]]:
        """The entries of this key, each with whether it is for this identity."""
        call = self._call
        groups = [
            (self._current, call.key, True),
            (self._released, call.released_key, True),
            (self._edited, call.key, False),
            (self._released_and_edited, call.released_key, False),
        ]
        return [(entry, is_current) for group, key, is_current in groups for entry, _ in group if entry.key == key]

    def own_choices(self) -> Iterator[Choice]:
        """Yield the configs of the entries for this identity and this key, best first."""
        call = self._call
        yield from lookup.own_choices(self._current, call.kernel.space, call.key)
        yield from lookup.own_choices(self._released, call.kernel.space, call.released_key)

    def other_choices(self) -> Iterator[Choice]:
        """Yield the configs of all other entries that may be borrowed, best first."""
        call = self._call
        space = call.kernel.space

        # This key, before an edit of the kernel.
        yield from lookup.own_choices(_borrowable(self._edited), space, call.key)
        yield from lookup.own_choices(self._released_and_edited, space, call.released_key)

        # The nearest keys of this identity.
        yield from lookup.nearest_choices(_borrowable(self._current), space, call.key)
        yield from lookup.nearest_choices(self._released, space, call.released_key)

        # The nearest keys, before an edit.
        yield from lookup.nearest_choices(_borrowable(self._edited), space, call.key)
        yield from lookup.nearest_choices(self._released_and_edited, space, call.released_key)

    def winners_at_any_size(self) -> Iterator[Choice]:
        """Yield the best config of each entry whose key differs from the call's only in its sizes."""
        call = self._call
        for stored in _borrowable([*self._current, *self._edited]):
            entry, _ = stored
            if keys.distance(call.key, entry.key) < math.inf:
                yield from islice(lookup.own_choices([stored], call.kernel.space, entry.key), 1)

    def with_pruned_configs(self, new: Entry) -> Entry:
        """Add to a new entry those timings of the entry that it replaces whose configs this call has pruned.

        Pruning can differ between calls with one key, so other calls may still be able to use those configs.
        """
        call = self._call
        old = self.current_entry()
        if old is None:
            return new
        pruned = [timing for timing in old.timings if not call.is_legal(timing.config)]
        if not pruned:
            return new

        # If the old winner was pruned, it has not lost to the new one, so it stays the winner.
        base = new if call.is_legal(old.config) else old
        newly_trusted = [facts for facts in new.trusted if facts not in old.trusted]
        return replace(
            base,
            trials=max(old.trials or 0, new.trials or 0),
            timings=sorted([*new.timings, *pruned], key=lambda timing: timing.us),
            trusted=[*old.trusted, *newly_trusted],
        )


def _borrowable(stored: list[Stored]) -> list[Stored]:
    """Drop the entries whose configs cannot be compared, since no check could show them right at another call."""
    return [(entry, path) for entry, path in stored if entry.is_comparable is not False]
