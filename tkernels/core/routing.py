"""Which route a call takes, Triton or torch, and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tkernels.core import keys
from tkernels.core.declaration import Declaration
from tkernels.core.devices import Device
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.tables import lookup

# Below this, one of torch's kernels ends before a launch from Python could begin, so no table is consulted.
TRIVIAL_BYTES = 2**20
# Below this, the rule expects the host's extra microseconds to outweigh the kernel's gain.
LAUNCH_BOUND_BYTES = 32 * 2**20
LAUNCH_BOUND = "the call is launch-bound"
TRACED = "torch is tracing or transforming the call"


@dataclass(slots=True)
class Decision:
    """What `tkernels.explain` returns."""

    op: str
    route: Literal["triton", "cpu", "torch"]
    reason: str
    config: Config | None = None
    source: str | None = None
    table: str | None = None
    key: Key | None = None

    def __str__(self) -> str:
        lines = [f"{self.op} takes the {self.route} route: {self.reason}"]
        if self.key is not None:
            lines.append(f"  key: {keys.describe(self.key)}")
        if self.config is not None:
            origin = f"{self.source}, from {self.table}" if self.table else self.source
            lines.append(f"  config: {keys.describe(self.config)} ({origin})")
        return "\n".join(lines)


def decide(op: Declaration, args: Sequence[Any], device: Device, backend: str) -> Decision:
    """The route of a valid call on a device that can run the kernels."""
    if op.unsupported is not None and (reason := op.unsupported(*args)):
        return Decision(op.name, "torch", reason)
    key = op.key(*args)
    choice = lookup.choose(op, key, device.model, device.arch)
    table = None if choice.path is None else str(choice.path)
    if backend == "triton":
        reason = "the backend is triton"
    elif choice.source == "measured" and choice.entry is not None:
        if choice.entry.winner == "torch":
            return Decision(op.name, "torch", "torch was measured faster", None, choice.source, table, key)
        reason = "Triton was measured faster"
    elif op.prefer_torch is not None and (reason := op.prefer_torch(key, op.bytes_moved(*args))):
        return Decision(op.name, "torch", reason, key=key)
    else:
        reason = "the size and layout rule favours Triton"
    return Decision(op.name, "triton", reason, choice.config, choice.source, table, key)
