"""Runs NVIDIA's compute-sanitizer on the kernels, and interprets its reports."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from tkernels.perf.collect.job import UNFINISHED
from tkernels.perf.collect.outcomes import CheckOutcome

TOOLS = ("memcheck", "racecheck", "synccheck")
# Inside one of the caching allocator's large blocks, an access past a tensor's end would look valid.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

# Every line that the sanitizer writes starts with this.
_PREFIX = "========= "
# These lines are in a clean report too: its title, and a summary with a count of 0.
_HARMLESS_LINE = re.compile(r"COMPUTE-SANITIZER|\w+ SUMMARY: 0 ")
# The exit status that the sanitizer is asked to give if it finds errors.
_FOUND_ERRORS = 86


def find() -> str | None:
    """Return the path of compute-sanitizer, from the PATH or the CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(toolkit)]))


def command(sanitizer: str, tool: str, report: Path, program: Sequence[str]) -> list[str]:
    """Return the command that runs `program` under one tool, and writes the tool's findings to `report`."""
    options = [f"--tool={tool}", f"--log-file={report}", f"--error-exitcode={_FOUND_ERRORS}"]
    # Do not watch the compilers that Triton starts.
    options += ["--target-processes=application-only"]
    # Do not watch torch's own kernels, which have mangled C++ names.
    options += ["--kernel-name-exclude", "kns=_ZN"]
    if tool == "memcheck":  # torch probes the driver with calls that are meant to fail.
        options += ["--report-api-errors=no"]
    return [sanitizer, *options, *program]


def judge(tool: str, status: int | None, report: Path) -> CheckOutcome:
    """Turn a tool's report into an outcome. `status` is None if the tool was stopped; its findings still count."""
    name = f"compute-sanitizer {tool}"
    text = report.read_text(errors="replace") if report.exists() else ""
    if "Device not supported" in text:
        return CheckOutcome(name, "skipped", "it does not support this GPU")
    if "before first instrumented API call" in text and not torch.cuda.is_available():
        return CheckOutcome(name, "skipped", "there is no GPU to watch")

    lines = [line.removeprefix(_PREFIX).strip() for line in text.splitlines() if line.startswith(_PREFIX)]
    findings = [line for line in lines if line and not _HARMLESS_LINE.match(line)]
    if findings:
        return CheckOutcome(name, "failed", "\n".join(findings))
    if status == 0:
        return CheckOutcome(name, "passed")
    if status in (None, UNFINISHED):
        return CheckOutcome(name, "started")
    return CheckOutcome(name, "failed", f"it ended with status {status}; see the log")
