"""The options of a collection and the names of its files. The supervisor and its child processes share them."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

from tkernels.bridge.registry import select_ops
from tkernels.perf.collect.order import in_turns
from tkernels.perf.measuring import bench
from tkernels.perf.workloads.cases import Workload

# The exit status of a stage that stopped at its deadline with work left.
UNFINISHED = 3
# The failure of a row or a check whose process never reported on it.
LOST = "the process crashed or hung on it"


@dataclass(frozen=True)
class Job:
    """The command line of a collection. `parse` describes each field."""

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
        """The file with the outcomes of the kernel checks and the tests."""
        return self.out / "checks.jsonl"

    @property
    def sources(self) -> Path:
        """The file with the digests of the code that the results came from."""
        return self.out / "sources.txt"

    def results(self, stage: str) -> Path:
        """Return the results file of the stage "default", "tuning", "matmul" or "tuned"."""
        return self.out / f"{stage}.json"

    @property
    def is_shrunk(self) -> bool:
        """Whether this is a rehearsal, which uses small sizes and needs no GPU."""
        return self.tiny or self.rehearse

    @property
    def settings(self) -> bench.BenchSettings:
        return bench.BenchSettings(quick=self.is_shrunk)

    def workloads(self, *groups: str) -> list[Workload]:
        """List the workloads of each group. Within a group the ops take turns, so a short run reaches every op."""
        selected = self.settings.workloads(select_ops(self.op, self.module))
        ordered = []
        for group in groups:
            in_group = [workload for workload in selected if workload.group == group]
            ordered += in_turns(in_group, lambda workload: workload.op)
        return ordered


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
    if not (0 < job.minutes < math.inf and job.budget > 0 and job.stall_seconds > 0):
        parser.error("--minutes, --budget and --stall-seconds must be above 0")
    return job
