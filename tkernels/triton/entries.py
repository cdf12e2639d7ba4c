"""The table entries that may serve a call of another library's kernel."""

from collections.abc import Iterator
from dataclasses import replace

from tkernels.core.tables import lookup
from tkernels.core.tables.lookup import Choice, Stored
from tkernels.core.tables.table_files import Entry
from tkernels.triton.calls import Call


class Entries:
    """Those measured on one GPU model for a kernel of this name or of this identity, which may have moved."""

    def __init__(self, call: Call, model: str | None) -> None:
        self._call = call
        kernel = call.kernel
        # For this identity and for earlier edits, each in today's format and in the older ones.
        self._current: list[Stored] = []
        self._released: list[Stored] = []
        self._edited: list[Stored] = []
        self._released_and_edited: list[Stored] = []
        hashes = (kernel.kernel_hash, call.autotuned.released_hash)
        for entry, path in lookup.entries_of(kernel.name, *hashes):
            if entry.device != model or entry.kind != "measured":
                continue
            if entry.is_comparable is not None:
                kind = self._current if entry.kernel_hash == kernel.kernel_hash else self._edited
            else:
                kind = self._released if entry.kernel_hash in hashes else self._released_and_edited
            kind.append((entry, path))
        self._current.sort(key=lambda stored: self._remoteness(stored[0]))
        self._released.sort(key=lambda stored: self._remoteness(stored[0]))

    def _remoteness(self, entry: Entry) -> tuple[bool, bool, bool]:
        call = self._call
        return entry.space_hash != call.space_hash, not lookup.is_for_this_triton(entry), entry.op != call.kernel.name

    def tuned(self) -> Entry | None:
        """The entry that tuning this call would replace: for its key, its list of configs and this Triton."""
        own = (entry for entry, _ in self._current if entry.key == self._call.key)
        return next((entry for entry in own if not any(self._remoteness(entry)[:2])), None)

    def own(self) -> Iterator[Choice]:
        """The configs of this identity's entries for the call's own bucket, best first."""
        call = self._call
        yield from lookup.own_choices(self._current, call.kernel.space, call.key)
        yield from lookup.own_choices(self._released, call.kernel.space, call.released_key)

    def others(self) -> Iterator[Choice]:
        """Those of the kernel's earlier edits for that bucket, and then the neighbours'."""
        call, space = self._call, self._call.kernel.space

        def borrowable(stored: list[Stored]) -> list[Stored]:
            return [each for each in stored if each[0].is_comparable is not False]

        yield from lookup.own_choices(borrowable(self._edited), space, call.key)
        yield from lookup.own_choices(self._released_and_edited, space, call.released_key)
        yield from lookup.nearest_choices(borrowable(self._current), space, call.key)
        yield from lookup.nearest_choices(self._released, space, call.released_key)
        yield from lookup.nearest_choices(borrowable(self._edited), space, call.key)
        yield from lookup.nearest_choices(self._released_and_edited, space, call.released_key)

    def with_pruned_configs(self, entry: Entry) -> Entry:
        """A new entry, with those configs of the one it replaces that this call pruned. Other calls can use them."""
        earlier, call = self.tuned(), self._call
        kept = [timing for timing in earlier.timings if call.live(timing.config) is None] if earlier else []
        if earlier is None or not kept:
            return entry
        return replace(
            earlier if call.live(earlier.config) is None else entry,
            trials=max(earlier.trials or 0, entry.trials or 0),
            timings=sorted([*entry.timings, *kept], key=lambda timing: timing.us),
            trusted=[*earlier.trusted, *(facts for facts in entry.trusted if facts not in earlier.trusted)],
        )
