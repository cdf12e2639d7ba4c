"""What a collection is asked to do, and where its files go."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from tkernels.bridge.registry import select_ops
from tkernels.perf.collect.order import in_turns
from tkernels.perf.measuring import bench
from tkernels.perf.workloads.cases import Workload

# The exit status of a stage that stopped at its deadline with work left.
UNFINISHED = 3


@dataclass(frozen=True)
class Job:
    out: Path
    minutes: float
    budget: int
    stall_seconds: float
    tiny: bool
    rehearse: bool
    op: list[str]
    module: list[str]

    @property
    def log(self) -> Path:
        return self.out / "log.txt"

    @property
    def checks(self) -> Path:
        return self.out / "checks.jsonl"

    @property
    def sources(self) -> Path:
        return self.out / "sources.txt"

    @property
    def matmul(self) -> Path:
        return self.out / "matmul.txt"

    @property
    def is_shrunk(self) -> bool:
        return self.tiny or self.rehearse

    @property
    def settings(self) -> bench.Settings:
        return bench.Settings(quick=self.is_shrunk)

    def workloads(self, *groups: str) -> list[Workload]:
        """Group after group, and within each the ops in turns."""
        every = in_turns(self.settings.workloads(select_ops(self.op, self.module)), lambda each: (each.group, each.op))
        return [each for group in groups for each in every if each.group == group]

    def results(self, stage: str) -> Path:
        """Of `default`, `tuning` or `tuned`."""
        return self.out / f"{stage}.json"


def parse(argv: list[str]) -> Job:
    parser = argparse.ArgumentParser(prog="python -m tkernels.perf.collect")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results; an earlier one is resumed")
    parser.add_argument("--minutes", type=float, default=8.0, help="the time budget")
    parser.add_argument("--budget", type=int, default=16, help="configs to try for each key")
    parser.add_argument("--stall-seconds", type=float, default=60.0, help="after this long a check or a row has hung")
    parser.add_argument("--tiny", action="store_true", help="rehearse a few tests and keys on tiny sizes, with no GPU")
    parser.add_argument("--rehearse", action="store_true", help="rehearse everything on tiny sizes, with no GPU")
    parser.add_argument("--op", action="append", default=[], help="only this op; may be repeated")
    parser.add_argument("--module", action="append", default=[], help="a file or module that declares ops")
    job = Job(**vars(parser.parse_args(argv)))
    if not (0 < job.minutes < float("inf") and job.budget > 0 and job.stall_seconds > 0):
        parser.error("--minutes, --budget and --stall-seconds must be above 0")
    return job
