"""Adds up what the processes of `run --execute` reported, into a summary and an exit code."""

import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tkernels.core.processes.environment import variable_set
from tkernels.core.processes.ledger import read_ledgers
from tkernels.testing.executor.whole_process import Event

_FAILED = 1
_PARTIAL = 3
# The summary lists this many faults, omissions or tests.
_MOST_LISTED = 10


@contextmanager
def tests_listed_in(folder: Path) -> Iterator[None]:
    """Have each pytest that starts meanwhile list its tests in `folder`, which must be on the PYTHONPATH."""
    plugin = "tkernels_execute_plugin"
    shutil.copyfile(Path(__file__).with_name("pytest_plugin.py"), folder / f"{plugin}.py")
    others = os.environ.get("PYTEST_PLUGINS")
    with variable_set("PYTEST_PLUGINS", f"{others},{plugin}" if others else plugin):
        yield


class Verdict:
    """What happened in all the processes that wrote into a folder."""

    def __init__(self, folder: Path) -> None:
        self._events: defaultdict[Event, Counter[Any]] = defaultdict(Counter)
        for (event, value), (count,) in read_ledgers(folder):
            self._events[event][value] += count

        # Whether each test was skipped, by its ID.
        self._tests: dict[str, bool] = {}
        for path in sorted(folder.glob("*.tests")):
            self._tests.update(map(json.loads, path.read_text(encoding="utf-8").splitlines()))

        self._faults = list(self._events[Event.FAULT])
        self._left_out = list(self._events[Event.LEFT_OUT])
        if not self._events[Event.LAUNCH]:
            self._left_out.append("every kernel: the command launched none")

    def exit_code(self, command_code: int, *, allow_partial: bool) -> int:
        # Python exits with 1 for any uncaught error. If that error was ours, the command itself has not failed.
        was_stopped = command_code == 1 and os.getpid() in self._events[Event.STOPPED]
        if command_code and not was_stopped:
            return command_code
        if self._faults:
            return _FAILED
        return _PARTIAL if self._left_out and not allow_partial else 0

    def lines(self, target: str) -> Iterator[str]:
        launches = self._events[Event.LAUNCH]
        yield f"executed for {target}: launches: {launches.total()}; kernels: {len(launches)}"

        configs_run = Counter((kernel, total) for kernel, total, _ in self._events[Event.CONFIG])
        for (kernel, total), count in sorted(configs_run.items()):
            yield f"{kernel}: ran {count} of {max(total, count)} configs"

        for kernel, argument in sorted(self._events[Event.TRIAL]):
            yield (
                f"{kernel}: ran twice at each new key, as Triton's autotuner repeats it; "
                f"it reads and writes {argument}, which neither reset_to_zero nor restore_value names"
            )

        if self._tests:
            ran = [test for test, is_skipped in self._tests.items() if not is_skipped]
            idle = [test for test in ran if test not in self._events[Event.TEST_LAUNCHED]]
            yield f"tests that launched no kernel: {len(idle)} of {len(ran)}; skipped: {len(self._tests) - len(ran)}"
            yield from _listed("no kernel", idle)
        yield from _listed("left out", self._left_out)
        yield from _listed("FAILED", self._faults)


def _listed(heading: str, items: Sequence[str]) -> Iterator[str]:
    for item in items[:_MOST_LISTED]:
        yield f"{heading}: {item}"
    if len(items) > _MOST_LISTED:
        yield f"{heading}: and {len(items) - _MOST_LISTED} more"
