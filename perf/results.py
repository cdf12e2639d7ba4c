"""The results of a benchmark run, as dataclasses and as a versioned JSON file.

Every benchmark produces a `Results` with one `Row` for each thing that it timed. `reading.py` reads the files back,
and `tkernels report` and `tkernels compare` work from them.
"""

import platform
import statistics
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

import torch

from tkernels.autotune.storing.summary import StudySummary
from tkernels.core.files.json_files import write_document
from tkernels.core.measuring.noise import interquartile_range
from tkernels.core.measuring.timers import Samples
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.space import Config
from tkernels.core.tables.lookup import triton_version
from tkernels.core.version import __version__
from tkernels.perf.git import measured_commit
from tkernels.testing.standin.kernel_facts import KernelFacts

# Version 1 lacks `Row.bound`. Versions 1 and 2 lack the route "cpu", and give device times for calls that wait.
# Versions 1 to 3 give a run's kind and threads only in its notes, and know of no programs.
FORMAT_VERSION = 4

# The names in `Row.timings`. Any other name is that of another rival, such as "torch.compile" or "pandas".
AUTO = "auto"  # tkernels as a user calls it, on the `auto` backend.
DEFAULT = "default"  # The kernels, with their default config.
TUNED = "tuned"  # The kernels, with the config from a tuning table.
TORCH = "torch"  # Eager torch.

# A standalone benchmark is one with a command and rivals of its own, apart from `tkernels bench`.
StandaloneName = Literal[
    "sharded tables",
    "autotune contest",
    "excluded labels",
    "compiled pooling",
    "executor speed",
    "compiling",
    "sparse training",
]
STANDALONE_NAMES: tuple[StandaloneName, ...] = get_args(StandaloneName)

# A run of `tkernels bench`, of `bench --quick`, of `bench --shapes`, or of `tkernels demo`.
RunKind = Literal["benchmark", "quick run", "program", "demo"]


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
    # Set only where a rival waits: the time without the host's work before the first wait. No speed-up uses it.
    head_started_us: float | None = None

    @classmethod
    def of(cls, samples: Samples) -> "Timing":
        head_started_us = None
        if samples.head_started_us:
            head_started_us = round(statistics.median(samples.head_started_us), 3)
        return cls(
            device_us=round(samples.device_median, 3),
            device_spread_us=round(interquartile_range(samples.device_us), 3),
            wall_us=round(samples.wall_median, 3),
            wall_spread_us=round(interquartile_range(samples.wall_us), 3),
            rounds=len(samples.device_us),
            head_started_us=head_started_us,
        )

    @classmethod
    def on_host(cls, times_us: list[float]) -> "Timing":
        """Summarize times that were taken on the host's clock, with no separate device time."""
        return cls.of(Samples(device_us=times_us, wall_us=times_us))


@dataclass(frozen=True, kw_only=True)
class Bound:
    """A bound on paper: the least time that the compiled kernels could take, found by counting their work.

    The ratios are multiples of the time to move the op's bytes at the memory bandwidth of `target`, so 1 is the best.
    """

    target: str
    # With the strict model of the L1 cache, which serves one line a cycle.
    ratio: float
    # With the lenient model, which serves four.
    lenient_ratio: float
    # The resource that sets `ratio`.
    limit: Literal["memory", "issue", "L1", "atomics"]


@dataclass(frozen=True, kw_only=True)
class Standalone:
    """The extra fields of a row from a standalone benchmark."""

    benchmark: StandaloneName
    # What the row's times are: time on the GPU, elapsed time, or the CPU time of the process.
    clock: Literal["device", "wall", "CPU"]
    # Other figures of the same measurement, such as the bytes sent, as sentences for the reader.
    remarks: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Row:
    """The times of one call, by tkernels and by its rivals. `name` is unique within a run."""

    name: str
    op: str
    # workload:   a call from a real model. Only these count towards the headline figures.
    # sweep:      one size in a series of growing sizes of one op.
    # host:       the host's share of a call, against a bare allocation and launch in `timings["bare"]`.
    # standalone: a row of a standalone benchmark. Exactly these rows have the field `standalone`.
    # total:      the sum over a recorded program's workloads, each multiplied by its `calls`.
    group: Literal["workload", "sweep", "host", "standalone", "total"] = "workload"
    # How often a recorded program made this call.
    calls: int | None = None
    # If so, the time of "torch" is that of the op's own reference, which its author may change.
    is_users_op: bool = False
    shapes: str = ""
    bytes_moved: int = 0
    # Set only for an op that declares its flops.
    flops: int | None = None
    # Below 1 where the workload was shrunk to fit the machine.
    scale: float = 1.0
    # The speed-up over torch that is the goal on an H100.
    target: float | None = None
    # Whether the call streams rows of 256 bytes or more, and so should come near the copy bandwidth.
    streams: bool = False
    # The route that `auto` took. "cpu" is the op's own implementation for CPU tensors.
    route: Literal["triton", "torch", "cpu"] | None = None
    default_config: Config | None = None
    tuned_config: Config | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    facts: list[KernelFacts] = field(default_factory=list)
    bound: Bound | None = None
    failure: str | None = None
    standalone: Standalone | None = None

    @property
    def waits(self) -> bool:
        """Whether the times include waiting for the GPU, so that the row has no device time to compare."""
        if self.standalone is not None and self.standalone.clock != "device":
            return True
        return any(timing.head_started_us is not None for timing in self.timings.values())

    def cost_us(self, variant: str = AUTO) -> float:
        """The wall time of all of a recorded program's calls of this row. A row that failed has none."""
        timing = self.timings.get(variant)
        return 0.0 if timing is None else timing.wall_us * (self.calls or 0)

    @property
    def speedup(self) -> float | None:
        """The speed-up of `auto` over eager torch, if both were timed."""
        if AUTO not in self.timings or TORCH not in self.timings:
            return None
        return self.timings[TORCH].device_us / self.timings[AUTO].device_us


@dataclass(kw_only=True)
class Results:
    """One run on one device, which is the contents of one results file."""

    device: str
    is_gpu: bool
    versions: dict[str, str]
    commit: str | None
    date: str
    kind: RunKind = "benchmark"
    # The number of torch's threads, if the times are a CPU's.
    threads: int | None = None
    # For a run of a recorded program, the name of the recording.
    program: str | None = None
    # The bandwidth of a large copy in the same run, counting the bytes read and the bytes written.
    copy_gb_per_s: float | None = None
    rows: list[Row] = field(default_factory=list)
    studies: list[StudySummary] = field(default_factory=list)
    # Sentences for the reader, such as why tuning was skipped.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def for_this_machine(
        cls, *, kind: RunKind = "benchmark", on_cpu: bool = False, of_users_code: bool = False
    ) -> "Results":
        """Start an empty run.

        Args:
            on_cpu: Its device is the CPU, even if the machine has a GPU.
            of_users_code: Its commit is that of the current folder, and not that of tkernels.
        """
        is_gpu = not on_cpu and torch.cuda.is_available()
        versions = {"tkernels": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
        if HAS_TRITON:
            versions["triton"] = triton_version()
        return cls(
            device=torch.cuda.get_device_name() if is_gpu else _cpu_name(),
            is_gpu=is_gpu,
            versions=versions,
            commit=measured_commit(of_users_code=of_users_code),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            kind=kind,
            threads=None if is_gpu else torch.get_num_threads(),
        )

    def save(self, path: Path) -> None:
        write_document(path, "results", FORMAT_VERSION, asdict(self))


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return f"CPU ({line.partition(':')[2].strip()})"
    return f"CPU ({platform.processor() or platform.machine()})"
