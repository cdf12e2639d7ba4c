"""Finds the table entries that a recorded program would use, without running it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from tkernels.autotune.recording.shapes_file import Recording
from tkernels.bridge.registry import load_module
from tkernels.core import keys
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import lookup
from tkernels.core.tables.table_files import Entry

# own:      A recorded call has the entry's key, and the kernel is unchanged.
# borrowed: It serves a recorded call of another key, or of an edited kernel.
# unused:   No recorded call needs it.
# unknown:  The recording cannot tell.
Use = Literal["own", "borrowed", "unused", "unknown"]

# The kernels' Python runs on a stand-in for this GPU. Nothing is compiled.
_TARGET = "sm_90"


@dataclass
class Uses:
    """How a recording uses the entries of the tuning folder."""

    _by_slot: dict[tuple[str, ...], Use] = field(default_factory=dict)
    # Why the recording cannot tell whether the entries of libraries' kernels are used.
    doubts: list[str] = field(default_factory=list)

    def of(self, entry: Entry) -> Use:
        return self._by_slot.get(entry.slot, "unknown" if self.doubts and entry.is_of_a_library else "unused")

    def note(self, entry: Entry, use: Use) -> None:
        if self._by_slot.get(entry.slot) != "own":
            self._by_slot[entry.slot] = use


def uses_in(recording: Recording, modules: Sequence[str] = ()) -> Uses:
    """`modules` are imported first. Only the kernels' own code can give the key of a launch."""
    uses = Uses()
    for usage in recording.shapes:
        by_device = defaultdict(list)
        for entry, _ in lookup.entries_of(usage.op):
            by_device[entry.device].append((keys.distance(usage.key, entry.key), entry))
        for entries in by_device.values():
            nearest = min(distance for distance, _ in entries)
            for distance, entry in entries:
                if entry.key == usage.key:
                    uses.note(entry, "own")
                elif distance == nearest < math.inf and entry.kind == "measured":
                    uses.note(entry, "borrowed")

    if any(entry.is_of_a_library for entry, _ in lookup.all_entries()):
        _note_launches(uses, recording, modules)
    return uses


def _note_launches(uses: Uses, recording: Recording, modules: Sequence[str]) -> None:
    launches = defaultdict(list)
    for launch in recording.launches:
        if launch.kind == "kernel":
            launches[launch.name].append(launch)
    if not launches or not HAS_TRITON:
        lack = "Triton is not installed" if launches else "it holds no launch; record on a GPU, or with --execute"
        uses.doubts.append(lack)
        return

    from tkernels.triton.ahead.building import gpu_pretended
    from tkernels.triton.ahead.finding import Finder
    from tkernels.triton.ahead.planning import Planner

    models = lookup.measured_models()

    def note_call(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            _note_call(uses, models, tuner, args, kwargs)
        except Exception as error:  # Its pruning may need an argument that a library's wrapper adds.
            uses.doubts.append(f"{tuner.base_fn.__name__}: its key is not known ({error})")
        return []

    with gpu_pretended(_TARGET, model=None):
        for module in modules:
            load_module(module)
        planner = Planner(Finder(recording), models, _TARGET, autotuned_configs=note_call)
        for name, own_launches in launches.items():
            failure = planner.plan_recorded(own_launches).failure
            if failure or name in recording.cut_short:
                uses.doubts.append(f"{name}: {failure or 'not all of its launches were recorded'}")


def _note_call(uses: Uses, models: Sequence[str], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    from tkernels.triton.calls import KernelCall
    from tkernels.triton.entries import KernelEntries
    from tkernels.triton.kernels import Autotuned

    call = KernelCall(Autotuned(tuner), args, kwargs)
    for model in models:
        entries = KernelEntries(call, model)
        # Which configs a library lists may depend on the GPU. So an entry counts even if none of its configs is listed.
        own = entries.for_this_key()
        for entry, is_current in own:
            if is_current or not any(is_current for _, is_current in own):
                uses.note(entry, "own" if is_current else "borrowed")
        for choice in () if own else islice(entries.other_choices(), 1):
            assert choice.entry is not None
            uses.note(choice.entry, "borrowed")
