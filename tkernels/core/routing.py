"""The decision on a call's route, as `tkernels.explain` reports it, and the thresholds that several ops share."""

from dataclasses import dataclass
from typing import Literal

from tkernels.core import keys
from tkernels.core.context import current_context
from tkernels.core.keys import Key
from tkernels.core.space import Config

# Below this, one of torch's kernels ends before a launch from Python could begin, so no table is consulted.
TRIVIAL_BYTES = 2**20
# Below this, the host's extra microseconds are expected to outweigh the kernel's gain, unless a table says otherwise.
LAUNCH_BOUND_BYTES = 32 * 2**20
LAUNCH_BOUND = "the call is launch-bound"
TRACED = "torch is tracing or transforming the call"


@dataclass(slots=True)
class Decision:
    """What `tkernels.explain` returns. `source` says how the config was found, and `table` in which file."""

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


class Decided(BaseException):
    """`explain` makes the real call, and this ends it as soon as the route is known."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


def stop_if_explaining(op: str, reason: str) -> None:
    """Call it just before torch gets a call. Under `explain`, it ends the call with that decision."""
    if current_context().explains:
        raise Decided(Decision(op, "torch", reason))
