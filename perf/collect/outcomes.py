"""The outcome of each check, appended to a file as it ends, so that a process that is killed loses none."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

State = Literal["selected", "started", "passed", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome:
    """Of a test, or of a call of the kernels. `detail` is the whole report of a failure, or the kernels that ran."""

    name: str
    state: State
    detail: str = ""
    time: float = field(default_factory=time.time)


def append(path: Path, *outcomes: Outcome) -> None:
    # Each write begins a line of its own, in case the last writer was killed in the middle of one.
    with path.open("ab", buffering=0) as file:
        file.write("".join("\n" + json.dumps(asdict(outcome)) for outcome in outcomes).encode())


def read(path: Path) -> list[Outcome]:
    """Oldest first."""
    outcomes = []
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):
            outcomes.append(Outcome(**json.loads(line)))
    return outcomes


def latest(path: Path, names: Iterable[str]) -> list[Outcome]:
    """The last that is known of each check."""
    known = {each.name: each for each in read(path) if each.state != "selected"}
    return [known.get(name, Outcome(name, "selected")) for name in names]


def left_to_do(path: Path, names: Iterable[str], moment: float = math.inf) -> list[str]:
    """Those that had not passed by `moment`. One that failed, or was cut off twice, must not hold up the others."""
    earlier = [each for each in read(path) if each.time < moment and each.state != "selected"]
    states, events = {each.name: each.state for each in earlier}, Counter(each.name for each in earlier)
    return sorted((name for name in names if states.get(name) != "passed"), key=lambda name: events[name] > 1)


def selected_since(path: Path, moment: float) -> list[str]:
    return list(dict.fromkeys(each.name for each in read(path) if each.state == "selected" and each.time >= moment))
