"""A benchmark run as data, and as a versioned JSON file."""

import os
import platform
import statistics
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import torch

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.files.json_files import write_document
from tkernels.core.measuring.noise import interquartile_range
from tkernels.core.measuring.timers import Samples
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.space import Config
from tkernels.core.tables.lookup import triton_version
from tkernels.core.version import __version__
from tkernels.testing.standin.kernel_facts import KernelFacts

# Version 2 added `Row.bound`. Version 3 added the route "cpu", and compares calls that wait in wall time.
FORMAT_VERSION = 3

# The names in `Row.timings`. Any other name is a peer: "torch.compile", "paddle", "pandas".
AUTO, DEFAULT, TUNED, TORCH = "auto", "default", "tuned", "torch"


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Measured medians in microseconds, each with its interquartile range.

    On a CPU, and in a row where any rival waits for the GPU, both times are the wall time.
    """

    device_us: float
    device_spread_us: float
    wall_us: float
    wall_spread_us: float
    rounds: int
    # Only where a rival waits: the time without the host's work up to the first wait. It is no ground for a speed-up.
    head_started_us: float | None = None

    @classmethod
    def of(cls, samples: Samples) -> "Timing":
        return cls(
            device_us=round(samples.device_median, 3),
            device_spread_us=round(interquartile_range(samples.device_us), 3),
            wall_us=round(samples.wall_median, 3),
            wall_spread_us=round(interquartile_range(samples.wall_us), 3),
            rounds=len(samples.device_us),
            head_started_us=round(statistics.median(samples.head_started_us), 3) if samples.head_started_us else None,
        )


@dataclass(frozen=True, kw_only=True)
class Bound:
    """What the compiled kernels need at the least, on paper: from counting their work, not from timing them.

    The ratios are multiples of the time to move the op's bytes at the memory bandwidth of `target`, so 1 is the best.
    """

    target: str
    # With the stricter model of the L1 cache, which serves one line a cycle, and with the one that serves four.
    ratio: float
    lenient_ratio: float
    # What sets `ratio`.
    limit: Literal["memory", "issue", "L1", "atomics"]


@dataclass(kw_only=True)
class Row:
    """One workload, or one size of a sweep. `name` is unique within a run."""

    name: str
    op: str
    # Only workloads count towards the headline figures. A sweep is one op at growing sizes. A host row times the
    # host's share of a call under the stand-in driver, against a bare allocation and launch in `timings["bare"]`.
    group: Literal["workload", "sweep", "host"] = "workload"
    shapes: str = ""
    bytes_moved: int = 0
    # For an op that declares them.
    flops: int | None = None
    # Below 1 where the workload was shrunk to fit the machine.
    scale: float = 1.0
    # The speed-up over torch that is the goal on an H100.
    target: float | None = None
    # Whether it streams rows of 256 bytes or more, and so should come near the copy bandwidth.
    streams: bool = False
    # The route that `auto` took. "cpu" is the op's own implementation for CPU tensors.
    route: Literal["triton", "torch", "cpu"] | None = None
    default_config: Config | None = None
    tuned_config: Config | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    facts: list[KernelFacts] = field(default_factory=list)
    bound: Bound | None = None
    failure: str | None = None

    @property
    def waits(self) -> bool:
        """Whether a rival waits for the GPU, so that all are compared in wall time."""
        return any(timing.head_started_us is not None for timing in self.timings.values())

    @property
    def speedup(self) -> float | None:
        """Of `auto` over torch eager."""
        if AUTO not in self.timings or TORCH not in self.timings:
            return None
        return self.timings[TORCH].device_us / self.timings[AUTO].device_us


@dataclass(kw_only=True)
class Results:
    device: str
    is_gpu: bool
    versions: dict[str, str]
    commit: str | None
    date: str
    # Bytes read plus bytes written by a large copy in the same run.
    copy_gb_per_s: float | None = None
    rows: list[Row] = field(default_factory=list)
    studies: list[StudySummary] = field(default_factory=list)
    # Sentences for the reader, such as why tuning was skipped.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def for_this_machine(cls, *, on_cpu: bool = False) -> "Results":
        is_gpu = not on_cpu and torch.cuda.is_available()
        versions = {"tkernels": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        versions |= {"triton": triton_version()} if HAS_TRITON else {}
        return cls(
            device=torch.cuda.get_device_name() if is_gpu else _cpu_name(),
            is_gpu=is_gpu,
            versions=versions,
            commit=_commit(),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def save(self, path: Path) -> None:
        write_document(path, "results", FORMAT_VERSION, asdict(self))


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"CPU ({next(models, platform.processor() or platform.machine())})"


def _commit() -> str | None:
    """That of the checkout that tkernels runs from; a copy without its history can be told in TKERNELS_COMMIT."""
    root = Path(__file__).resolve().parents[1]
    if not (root / ".git").exists():
        return os.environ.get("TKERNELS_COMMIT")
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    except FileNotFoundError:
        return None
