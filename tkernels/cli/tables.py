"""`tkernels tables`, which lists tuning tables by kernel, compares two versions of them, and prunes them."""

import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from tkernels.autotune.recording.shapes_file import Recording
from tkernels.autotune.storing.reading import summary_of
from tkernels.bridge.registry import tables_in
from tkernels.cli.common import Modules, console, escaped, print_table
from tkernels.cli.recordings import read_recordings
from tkernels.core import keys
from tkernels.core.files.json_files import kind_of_file
from tkernels.core.measuring.noise import Speedup
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.tables import lookup, table_files
from tkernels.core.tables.table_files import Entry, minor_version
from tkernels.perf.tables.changes import WinnerChange, changed_winners
from tkernels.perf.tables.finding import entries_in
from tkernels.perf.tables.kernels import name_of, study_gain
from tkernels.perf.units import counted, duration, factor
from tkernels.triton.ahead.using import Use, uses_in

# The entries of each table, each with how a recording uses it.
Tables = dict[Path, list[tuple[Entry, Use]]]


def tables(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Tables or folders, and recordings. Default: the tuning folder.")
    ] = None,
    shapes: Annotated[
        list[Path] | None, typer.Option(help="A file from `tkernels record`, to tell what is unused; may be repeated.")
    ] = None,
    module: Modules = None,
    diff: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Show the winners that differ from this table or folder's.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Show the entries that are unused, and drop them.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="On a terminal, do not ask before pruning.")] = False,
) -> None:
    """List the tuning tables by kernel: keys, devices, versions, gain, and what is borrowed or unused."""
    paths = paths or []
    recordings = [*(shapes or ()), *(path for path in paths if path.is_file() and kind_of_file(path) == "shapes")]
    entries = entries_in([path for path in paths if path not in recordings] or [table_files.user_folder()])

    if diff is not None:
        if prune or recordings:
            raise ValueError("--diff takes no recording, and does not go with --prune")
        _print_changes(entries_in([diff]), entries, is_one_table=not diff.is_dir())
        return
    if prune and not recordings:
        raise ValueError("--prune needs the recording of each program that uses the tables; give them with --shapes")

    recording = read_recordings(recordings, out=None) if recordings else None
    if recording is not None and not (recording.shapes or recording.launches):
        raise ValueError(f"{', '.join(map(str, recordings))}: no call was recorded")
    judged = _with_uses(entries, recording, module or ())
    if prune:
        _prune(judged, asks=sys.stdin.isatty() and not yes)
    else:
        _print_kernels(judged, has_recording=recording is not None)


def _with_uses(entries: dict[Path, list[Entry]], recording: Recording | None, modules: Sequence[str]) -> Tables:
    if recording is None:
        return {path: [(entry, "unknown") for entry in own] for path, own in entries.items()}

    judged: Tables = {}
    for folder in dict.fromkeys(path.parent for path in entries):
        in_folder = [path for path in entries if path.parent == folder]
        for path in set(in_folder) - set(table_files.table_paths(folder)):
            raise ValueError(f"{path}: no program reads it, since its name does not end in .table.json")
        with tables_in(folder):
            uses = uses_in(recording, modules)
        for doubt in dict.fromkeys(uses.doubts):
            _say(f"The recording cannot show that an entry of a library's kernel is unused: {doubt}")
        judged |= {path: [(entry, uses.of(entry)) for entry in entries[path]] for path in in_folder}
    return judged


# Listing


def _print_kernels(judged: Tables, *, has_recording: bool) -> None:
    by_kernel = defaultdict(list)
    for own in judged.values():
        for entry, use in own:
            by_kernel[entry.op].append((entry, use))

    lines = []
    for kernel, own in sorted(by_kernel.items()):
        entries = [entry for entry, _ in own]
        gains = [gain for entry in entries if (gain := study_gain(summary_of(entry)))]
        devices = {entry.device + (" (estimated)" if entry.kind == "estimated" else "") for entry in entries}
        uses = Counter(use for _, use in own)
        lines.append(
            (
                kernel,
                len({tuple(sorted(entry.key.items())) for entry in entries}),
                ", ".join(sorted(devices)),
                ", ".join(sorted({minor_version(entry.triton) for entry in entries})),
                len({name_of(entry.config) for entry in entries}),
                factor(Speedup.mean(gains).value) if gains else "-",
                sum(entry.winner == "torch" for entry in entries),
                sum(use == "borrowed" or (use != "unused" and _is_borrowed_everywhere(entry)) for entry, use in own),
                uses["unused"] if has_recording and not uses["unknown"] else "?",
            )
        )
    headings = ("kernel", "keys", "devices", "Triton", "winners", "gain", "to torch", "borrowed", "unused")
    print_table(headings, lines)
    entry_count = counted(sum(map(len, judged.values())), "entry", "entries")
    _say(f"{entry_count} of {counted(len(lines), 'kernel')} in {', '.join(map(str, judged))}.")
    _say("The gain is the default config's time over the winner's, as a geometric mean of the measured keys.")
    if not has_recording:
        _say("Give a recording with --shapes to see what is unused, and what serves another key or an edited kernel.")


def _is_borrowed_everywhere(entry: Entry) -> bool:
    """Whether it was tuned under another Triton, or for a library's kernel by an older release."""
    has_older_format = entry.is_of_a_library and entry.is_comparable is None
    return has_older_format or (HAS_TRITON and not lookup.is_for_this_triton(entry))


# --diff


def _print_changes(old: dict[Path, list[Entry]], new: dict[Path, list[Entry]], *, is_one_table: bool) -> None:
    old_entries = [entry for own in old.values() for entry in own]
    new_entries = [entry for own in new.values() for entry in own]
    if is_one_table and len(new) > 1:  # The folder's other tables have not been added, only left out of OLD.
        devices = {entry.device for entry in old_entries}
        new_entries = [entry for entry in new_entries if entry.device in devices]

    changes, unchanged = changed_winners(old_entries, new_entries)
    if changes:
        print_table(("kernel", "device", "key", "old winner", "new winner", "time"), map(_change_line, changes))
    added, removed = sum(change.old is None for change in changes), sum(change.new is None for change in changes)
    changed = counted(len(changes) - added - removed, "winner")
    _say(f"{changed} changed, {added} added, {removed} removed, {unchanged} the same.")


def _change_line(change: WinnerChange) -> tuple[str, ...]:
    old, new = change
    either = new or old
    assert either is not None
    times = " -> ".join("-" if entry is None or not entry.tuned_us else duration(entry.tuned_us) for entry in change)
    winners = ["-" if entry is None else _describe_winner(entry, other) for entry, other in ((old, new), (new, old))]
    return either.op, either.device, keys.describe(either.key), *winners, times


def _describe_winner(entry: Entry, other: Entry | None) -> str:
    text = "torch" if entry.winner == "torch" else name_of(entry.config)
    if other is not None and minor_version(entry.triton) != minor_version(other.triton):
        text += f" (Triton {minor_version(entry.triton)})"
    return text


# --prune


def _prune(judged: Tables, *, asks: bool) -> None:
    unused = {path: [entry for entry, use in own if use == "unused"] for path, own in judged.items()}
    dropped = [entry for own in unused.values() for entry in own]
    if not dropped:
        _say("No entry is known to be unused.")
        return

    print_table(("kernel", "device", "key"), [(each.op, each.device, keys.describe(each.key)) for each in dropped])
    total = counted(sum(map(len, judged.values())), "entry", "entries")
    if len(dropped) == sum(map(len, judged.values())):
        raise ValueError(f"the recording meets none of the {total}, so it may be another program's; nothing is dropped")
    if asks:
        typer.confirm(f"Drop these {len(dropped)} of {total}?", abort=True)
    for path, own in unused.items():
        if own:
            names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
            backup = shutil.copyfile(path, next(name for name in names if not name.exists()))
            table_files.remove_from(path, own)
            _say(f"Dropped {counted(len(own), 'entry', 'entries')} from {path}. The earlier table is {backup}.")


def _say(text: str) -> None:
    console.print(escaped(text), soft_wrap=True)
