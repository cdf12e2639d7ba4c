"""Runs the benchmark's cases, each in a new process with an empty Triton cache, and reports them as rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tkernels.perf.compiling import steps
from tkernels.perf.compiling.steps import TARGET, Chooser, Step
from tkernels.perf.reporting import report_rows, standalone_parser
from tkernels.perf.results import AUTO, Results, Row, Standalone, Timing
from tkernels.perf.units import counted, duration

# Each goal is the most that ours may take, as a share of its rival's time.
TUNING_GOAL = 0.6
FIRST_STEP_GOAL = 0.1
TWO_CORES_GOAL = 0.6

# The first is the length of every first step.
RECORDED_LENGTHS = (256, 100)
# Triton compiles apart for 1, for a multiple of 16, and for any other integer.
OTHER_LENGTHS = (1, 16, 512, 2048, 7, 77, 1001)

_NOTES = (
    "The seconds are those of a CPU that compiles. No kernel runs, and the times that the tuners see are made up.",
    "Each case is run once, in a new process. A step does not include importing the libraries.",
)
# Settings that would make a case skip work, or do it otherwise than a user's program does.
_CLEARED = ("TKERNELS_COMPILE_TIMEOUT", "TRITON_CACHE_AUTOTUNING", "TRITON_INTERPRET", "LOCAL_WORLD_SIZE")


class Cases:
    """The cases, in the order in which they must run. They share a recording and a table, in `folder`."""

    def __init__(self, folder: Path, *, is_quick: bool) -> None:
        self._folder = folder
        self._is_quick = is_quick
        self._cores = sorted(os.sched_getaffinity(0))
        self.goals_met: list[bool] = []

    def rows(self) -> Iterator[Row]:
        yield self._tuning()
        self._record()
        yield self._first_step()
        yield self._two_cores()

    def _tuning(self) -> Row:
        (tritons,) = self._steps("triton", RECORDED_LENGTHS[:1], cache="triton", tables="none")
        (ours,) = self._steps("tune", RECORDED_LENGTHS[:1], cache="tune", tables="tuned")
        _check_served(ours)
        remarks = [
            f"Ours is the whole step, of which {_seconds(ours.compiling_seconds)} went on waiting for "
            f"{counted(ours.compiles, 'compile')}.",
            f"Triton's is only its {counted(tritons.compiles, 'compile')}, in a step of {_seconds(tritons.seconds)}.",
        ]
        rival = ("compiling in Triton's autotuner", tritons.compiling_seconds)
        return self._row("Live tuning on two cores", ours.seconds, rival, TUNING_GOAL, remarks)

    def _record(self) -> None:
        """The table only spares this run the tuning. A recording is the same without it."""
        program = self._program("table", RECORDED_LENGTHS)
        self._run(["-m", "tkernels", "record", "--out", "shapes.json", "--", sys.executable, *program], "tune", "tuned")

    def _first_step(self) -> Row:
        (table_alone,) = self._steps("table", RECORDED_LENGTHS[:1], cache="table", tables="tuned")
        building_seconds = self._compile(cache="built", tables="tuned", cores=2)
        built = self._steps("table", RECORDED_LENGTHS + OTHER_LENGTHS, cache="built", tables="tuned", explains=True)
        for step in (table_alone, *built[: len(RECORDED_LENGTHS)]):
            _check_served(step)

        recorded, others = built[: len(RECORDED_LENGTHS)], built[len(RECORDED_LENGTHS) :]
        at_recorded = self._judge(not any(step.compiles for step in recorded))
        at_others = self._judge(all(step.compiles == step.for_constexprs for step in others))
        remarks = [
            f"The table alone left {counted(table_alone.compiles, 'compile')}. "
            f"`tkernels compile` took {_seconds(building_seconds)}.",
            f"Compiles at the recorded lengths: {_counts(recorded)}. The goal of none is {at_recorded}.",
            f"Compiles at other lengths: {_counts(others)}. The goal of none but for constexprs is {at_others}.",
            *(f"At {step.length}, {note}." for step in built for note in step.notes),
        ]
        rival = ("the table alone", table_alone.seconds)
        return self._row("The first step from a built cache", built[0].seconds, rival, FIRST_STEP_GOAL, remarks)

    def _two_cores(self) -> Row:
        one = self._compile(cache="one core", tables="none", cores=1)
        two = self._compile(cache="two cores", tables="none", cores=2)
        remarks = ["Both are the whole command, with no table."]
        return self._row("tkernels compile on two cores", two, ("one core", one), TWO_CORES_GOAL, remarks)

    def _row(self, name: str, seconds: float, rival: tuple[str, float], goal: float, remarks: list[str]) -> Row:
        rival_name, rival_seconds = rival
        if not self._is_quick:  # A small kernel's seconds are mostly those of starting up.
            verdict = self._judge(seconds <= goal * rival_seconds)
            remarks = [f"The goal of at most {goal} times as long is {verdict}.", *remarks]
        subject = "one small kernel" if self._is_quick else "a layer of flash-linear-attention and Liger"
        return Row(
            name=name,
            op="compile",
            group="standalone",
            shapes=f"{subject}, for {TARGET}",
            timings={AUTO: Timing.on_host([seconds * 1e6]), rival_name: Timing.on_host([rival_seconds * 1e6])},
            standalone=Standalone(benchmark="compiling", clock="wall", remarks=remarks),
        )

    def _judge(self, is_met: bool) -> str:
        self.goals_met.append(is_met)
        return "met" if is_met else "missed"

    # The processes. `cache` and `tables` name folders, which are empty when they are first used.

    def _program(self, chooser: Chooser, lengths: Sequence[int]) -> list[str]:
        return ["-m", steps.__name__, chooser, "steps.json", *map(str, lengths), *["--quick"] * self._is_quick]

    def _steps(
        self, chooser: Chooser, lengths: Sequence[int], *, cache: str, tables: str, explains: bool = False
    ) -> list[Step]:
        self._run([*self._program(chooser, lengths), *["--explain"] * explains], cache, tables)
        return [Step(**step) for step in json.loads((self._folder / "steps.json").read_text())]

    def _compile(self, *, cache: str, tables: str, cores: int) -> float:
        start = time.perf_counter()
        self._run(["-m", "tkernels", "compile", "--shapes", "shapes.json", "--target", TARGET], cache, tables, cores)
        return time.perf_counter() - start

    def _run(self, arguments: list[str], cache: str, tables: str, cores: int = 2) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _CLEARED}
        environment["TRITON_CACHE_DIR"] = str(self._folder / "caches" / cache)
        environment["TKERNELS_TUNING_DIR"] = str(self._folder / "tables" / tables)
        ended = subprocess.run(
            [sys.executable, *arguments],
            cwd=self._folder,
            env=environment,
            preexec_fn=partial(os.sched_setaffinity, 0, self._cores[:cores]),
            capture_output=True,
            text=True,
            check=False,
        )
        if ended.returncode:
            raise RuntimeError(f"python {' '.join(arguments)} failed:\n{ended.stdout}{ended.stderr}")


def _check_served(step: Step) -> None:
    if step.left_to_triton:
        raise RuntimeError(f"{counted(step.left_to_triton, 'call')} went to Triton's autotuner: {step.notes}")


def _counts(taken: Sequence[Step]) -> str:
    return ", ".join(f"{step.compiles} at {step.length}" for step in taken)


def _seconds(seconds: float) -> str:
    return duration(seconds * 1e6)


def main(arguments: Sequence[str]) -> int:
    parser = standalone_parser(sys.modules[__package__].__doc__)
    parser.add_argument("--quick", action="store_true", help="try it on one small kernel, with no goals of time")
    options = parser.parse_args(arguments)
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")

    results = Results.for_this_machine(on_cpu=True)
    results.notes += _NOTES
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases(Path(folder), is_quick=options.quick)
        report_rows(results, cases.rows(), options.out)
    return 0 if all(cases.goals_met) else 1
