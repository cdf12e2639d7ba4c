"""The file of check outcomes. A *check* is a test, a comparison of kernels with their reference, or a sanitizer run.

Each change of a check's state is appended at once as a line of JSON, so a process that is killed loses none.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

# A check that stays "selected" was never run, and one that stays "started" was cut off.
State = Literal["selected", "started", "passed", "skipped", "failed"]


@dataclass(frozen=True)
class CheckOutcome:
    """One line of the file: the state that a check reached at `time`."""

    name: str
    state: State
    # The report of a failure, the reason for a skip, or the names of the kernels that a passing kernel check ran.
    detail: str = ""
    time: float = field(default_factory=time.time)


def append(path: Path, *outcomes: CheckOutcome) -> None:
    # The newline comes first, in case the last writer was killed in the middle of a line.
    text = "".join("\n" + json.dumps(asdict(outcome)) for outcome in outcomes)
    with path.open("ab", buffering=0) as file:
        file.write(text.encode())


def read(path: Path) -> list[CheckOutcome]:
    """Return every outcome in the file, the oldest first. Lines that were only half written are ignored."""
    if not path.exists():
        return []
    outcomes = []
    for line in path.read_text(encoding="utf-8").splitlines():
        with suppress(json.JSONDecodeError):
            outcomes.append(CheckOutcome(**json.loads(line)))
    return outcomes


def latest(path: Path, names: Iterable[str]) -> list[CheckOutcome]:
    """Return the newest outcome of each named check. Being selected again does not undo an earlier outcome."""
    known = {outcome.name: outcome for outcome in read(path) if outcome.state != "selected"}
    return [known.get(name, CheckOutcome(name, "selected")) for name in names]


def left_to_do(path: Path, names: Iterable[str], moment: float = math.inf) -> list[str]:
    """Return the names of the checks that had not passed by `moment`, in the order in which to run them."""
    earlier = [outcome for outcome in read(path) if outcome.time < moment and outcome.state != "selected"]
    last_state = {outcome.name: outcome.state for outcome in earlier}
    left = [name for name in names if last_state.get(name) != "passed"]

    # A check with several lines has failed, been skipped, or been cut off twice. It must not hold up the others.
    lines = Counter(outcome.name for outcome in earlier)
    return sorted(left, key=lambda name: lines[name] > 1)


def selected_since(path: Path, moment: float) -> list[str]:
    """Return the names of the tests that pytest has selected since `moment`, each once."""
    names = [outcome.name for outcome in read(path) if outcome.state == "selected" and outcome.time >= moment]
    return list(dict.fromkeys(names))
