"""Reads and writes a recording, which is a file of shapes.

For tuning, it says how often a program called each op with each key. For compiling, it lists the distinct launches.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tkernels.core.files.json_files import FileError, parse, read_document, write_document
from tkernels.core.keys import Key

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Usage:
    """The calls of one op with one key."""

    op: str
    key: Key
    calls: int
    bytes_moved: int  # The sum over all the calls. It stands for their cost.

    def __post_init__(self) -> None:
        for name in ("calls", "bytes_moved"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A launch of a Triton kernel or a call of an op. Its values are outlines, which `outlines.py` makes."""

    kind: Literal["kernel", "op"]
    name: str  # As `module:name`.
    # The arguments that were passed by position and by keyword. A kernel's pruning can tell them apart.
    args: dict[str, Any] = field(default_factory=dict)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The keywords that are no parameters of the kernel, such as `num_warps`.
    options: dict[str, Any] = field(default_factory=dict)
    # Whether an op's backward made it. It is then compiled with the workaround of `triton_mend.py`.
    is_mended: bool = False
    # The constexprs that its heuristics gave. A heuristic may read what an outline lacks, such as a setting of torch's.
    derived: dict[str, Any] = field(default_factory=dict)
    # Whether an autotuner that no global holds made it. Its arguments then include one config's values.
    lacks_autotuner: bool = False

    def __post_init__(self) -> None:
        if ":" not in self.name:
            raise ValueError(f"the name must be module:name, not {self.name!r}")

    @property
    def arguments(self) -> dict[str, Any]:
        return self.args | self.kwargs


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The contents of a file."""

    shapes: list[Usage] = field(default_factory=list)
    # The rest is there since version 2.
    launches: list[Launch] = field(default_factory=list)
    # Those of the launches' modules that ran as a program, and were not imported.
    scripts: list[str] = field(default_factory=list)
    # The names of the kernels that had more distinct launches than a process keeps.
    cut_short: list[str] = field(default_factory=list)


def merged(recordings: Iterable[Recording]) -> Recording:
    """One recording of it all. Its order does not depend on theirs, so the same calls always give the same file."""
    recordings = list(recordings)
    launches = {json.dumps(vars(launch)): launch for each in recordings for launch in each.launches}
    return Recording(
        shapes=costliest_first(usage for each in recordings for usage in each.shapes),
        launches=[launches[text] for text in sorted(launches)],
        scripts=sorted({script for each in recordings for script in each.scripts}),
        cut_short=sorted({name for each in recordings for name in each.cut_short}),
    )


def costliest_first(usages: Iterable[Usage]) -> list[Usage]:
    """Add up the usages that have the same op and key, and sort the sums by the bytes that they move."""
    totals: dict[tuple[str, str], Usage] = {}
    for usage in usages:
        op_and_key = (usage.op, json.dumps(usage.key, sort_keys=True))
        total = totals.get(op_and_key)
        if total is None:
            totals[op_and_key] = usage
        else:
            calls = total.calls + usage.calls
            bytes_moved = total.bytes_moved + usage.bytes_moved
            totals[op_and_key] = replace(total, calls=calls, bytes_moved=bytes_moved)

    # Ties are in the order of ops and keys.
    by_name = [totals[op_and_key] for op_and_key in sorted(totals)]
    return sorted(by_name, key=lambda usage: -usage.bytes_moved)


def read_recording(path: Path) -> Recording:
    document = read_document(path, "shapes", FORMAT_VERSION)
    if "shapes" not in document:
        raise FileError(f"{path}: the list of shapes is missing")
    return parse(path, Recording, {name: document[name] for name in vars(Recording()) if name in document})


def write_recording(path: Path, recording: Recording) -> None:
    launches = [{name: value for name, value in vars(launch).items() if value} for launch in recording.launches]
    contents = vars(recording) | {"shapes": list(map(asdict, recording.shapes)), "launches": launches}
    write_document(path, "shapes", FORMAT_VERSION, contents)
