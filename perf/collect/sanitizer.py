"""NVIDIA's compute-sanitizer: how to run its tools on the kernels, and what their reports mean."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from tkernels.perf.collect.job import UNFINISHED
from tkernels.perf.collect.outcomes import Outcome

TOOLS = ("memcheck", "racecheck", "synccheck")
# Inside one of the caching allocator's large blocks, an access past a tensor's end would look valid.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

_PREFIX = "========= "
_FOUND_ERRORS = 86


def find() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def command(sanitizer: str, tool: str, report: Path, program: Sequence[str]) -> list[str]:
    options = [f"--tool={tool}", f"--log-file={report}", f"--error-exitcode={_FOUND_ERRORS}"]
    options += ["--target-processes=application-only"]  # Not the compilers that Triton starts.
    # Torch's kernels have mangled C++ names. It probes the driver with calls that are meant to fail.
    options += ["--kernel-name-exclude", "kns=_ZN", *(["--report-api-errors=no"] if tool == "memcheck" else [])]
    return [sanitizer, *options, *program]


def judge(tool: str, status: int | None, report: Path) -> Outcome:
    """`status` is None if the tool was stopped. What it had found by then still counts."""
    name, text = f"compute-sanitizer {tool}", report.read_text(errors="replace") if report.exists() else ""
    if "Device not supported" in text:
        return Outcome(name, "skipped", "it does not support this GPU")
    if "before first instrumented API call" in text and not torch.cuda.is_available():
        return Outcome(name, "skipped", "there is no GPU to watch")
    lines = [line.removeprefix(_PREFIX).strip() for line in text.splitlines() if line.startswith(_PREFIX)]
    findings = [line for line in lines if line and not re.match(r"COMPUTE-SANITIZER|\w+ SUMMARY: 0 ", line)]
    if findings or status not in (0, None, UNFINISHED):
        return Outcome(name, "failed", "\n".join(findings) or f"it ended with status {status}; see the log")
    return Outcome(name, "passed" if status == 0 else "started")
