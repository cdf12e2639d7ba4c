"""Reads the recordings that `tune` and `bench` are given with `--shapes`."""

from collections.abc import Sequence
from pathlib import Path

from tkernels.autotune.recording.shapes_file import Recording, Usage, merged, read_recording
from tkernels.bridge.op import Op
from tkernels.bridge.registry import registry


def read_recordings(files: Sequence[Path], *, out: Path | None) -> Recording:
    """`out` is the file that the command will write."""
    if out is not None and out.resolve() in [file.resolve() for file in files]:
        raise ValueError(f"--out {out} would overwrite the recorded shapes")
    return merged(map(read_recording, files))


def usages_of(recording: Recording, files: Sequence[Path], ops: Sequence[Op] | None) -> list[Usage]:
    """The recorded calls of `ops`, or of all ops, costliest first. `files` are named in errors."""
    usages = [usage for usage in recording.shapes if ops is None or registry.get(usage.op) in ops]
    origin = ", ".join(map(str, files))
    unknown = sorted({usage.op for usage in usages} - registry.keys())
    if unknown:
        raise ValueError(f"{origin}: no op is named {', '.join(unknown)}; give the file that declares it with --module")
    if not usages:
        of_ops = " of an op of tkernels" if ops is None else f" of {', '.join(op.name for op in ops)}"
        raise ValueError(f"{origin}: no call{of_ops} was recorded")
    return usages
