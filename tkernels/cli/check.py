"""The `tkernels check` command: its options, its progress and its report. `testing/check/` makes the checks."""

import math
import shutil
import sys
import time
from contextlib import nullcontext
from typing import Annotated, Literal

import torch
import typer

from tkernels.bridge.registry import select_ops
from tkernels.cli.common import Modules, OpNames, console, print_table
from tkernels.core import keys
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.processes.forking import usable_processes
from tkernels.testing.check import checking
from tkernels.testing.check.config_coverage import MOST_CONFIGS
from tkernels.testing.check.outcome import ExampleOutcome
from tkernels.testing.check.running import DEFAULT_TARGET, executed_target
from tkernels.testing.cuda.answers import gpu_described
from tkernels.testing.standin.device import check_target

_SECONDS_BETWEEN_LOG_LINES = 10
_CONFIGS_HELP = (
    "The most configs to run of each list, or 'all'. "
    "A longer list is sampled, with the stored winners first, and the check is then partial."
)
_EXIT_FAILED = 1
_EXIT_PARTIAL = 3


def check(
    op: OpNames = None,
    target: Annotated[str | None, typer.Option(help="The architecture to compile for; sm_90 with no GPU.")] = None,
    module: Modules = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the inputs, the configs tried and the schedules.")] = 0,
    configs: Annotated[str, typer.Option(metavar="N|all", help=_CONFIGS_HELP)] = str(MOST_CONFIGS),
    allow_partial: Annotated[bool, typer.Option("--allow-partial", help="Exit 0 in place of 3.")] = False,
) -> None:
    """Check every op against its reference: on the GPU, or else its compiled code on the CPU.

    Exits 0 if everything ran and passed, 1 on a failure, and 3 if nothing failed but something was left out.
    """
    if target is not None:
        check_target(target)
    limit = _parse_limit(configs)
    # A module may ask about the GPU as it is imported, to size its grids for example.
    stands_in = HAS_TRITON and not torch.cuda.is_available()
    with gpu_described(executed_target(target)) if stands_in else nullcontext():
        ops = select_ops(op, module)

    # An op that has no examples still gets one outcome, which says so.
    progress = _Progress(example_count=sum(len(each.examples) or 1 for each in ops))
    outcomes = []
    results = checking.check(ops, target, seed, configs=limit, processes=usable_processes(), progress=progress.show)
    for outcome in results:
        outcomes.append(outcome)
        progress.show_finished(len(outcomes), outcome)

    headings = ("op", "key", "configs", "calls", "registers", "spilled", "widest load", "result")
    print_table(headings, map(_row, outcomes), _title(target))
    _print_details(outcomes)
    if any(outcome.failure is not None for outcome in outcomes):
        raise typer.Exit(_EXIT_FAILED)
    is_whole = bool(outcomes) and all(outcome.verdict == "ok" for outcome in outcomes)
    if not is_whole and not allow_partial:
        console.print("Nothing failed, but not everything was checked. --allow-partial accepts that.", soft_wrap=True)
        raise typer.Exit(_EXIT_PARTIAL)


def _parse_limit(configs: str) -> int | Literal["all"]:
    if configs == "all":
        return "all"
    if not configs.isdecimal() or int(configs) < 1:
        raise ValueError(f"--configs must be 'all' or a count of at least 1, not {configs!r}")
    return int(configs)


class _Progress:
    """Shows progress as one changing line on a terminal, or as an occasional line in a log.

    It writes straight to standard error, because forked processes call it too.
    """

    def __init__(self, example_count: int) -> None:
        self._example_count = example_count
        self._logged_at = -math.inf

    def show(self, step: str) -> None:
        line = f"checking {step}"
        if sys.stderr.isatty():
            self._replace_line(line[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    def show_finished(self, done: int, outcome: ExampleOutcome) -> None:
        if sys.stderr.isatty():
            self._replace_line("")
        print(f"[{done}/{self._example_count}] {outcome.op}: {outcome.verdict}", file=sys.stderr, flush=True)

    def _replace_line(self, line: str) -> None:
        clear_line = "\r\x1b[K"
        print(clear_line + line, end="", file=sys.stderr, flush=True)


def _title(target: str | None) -> str:
    if torch.cuda.is_available():
        return f"Run on {torch.cuda.get_device_name()}"
    compiled = target or DEFAULT_TARGET
    executed = executed_target(target)
    return f"No GPU: compiled for {compiled} at the declared sizes; the code for {executed} run on the CPU"


def _row(outcome: ExampleOutcome) -> tuple[object, ...]:
    facts = outcome.facts
    configs = f"{outcome.configs} of {outcome.legal_configs}" if outcome.configs else "-"
    registers = max((kernel.registers for kernel in facts), default="-")
    spilled = sum(kernel.spilled_bytes for kernel in facts) if facts else "-"
    widest_load = max((width for kernel in facts for width in kernel.loads), default="-")
    key = keys.describe(outcome.key)
    return outcome.op, key, configs, outcome.calls, registers, spilled, widest_load, outcome.verdict


def _print_details(outcomes: list[ExampleOutcome]) -> None:
    """Print the refusals, then the parts that were not checked, and last the failures."""

    def print_line(outcome: ExampleOutcome, line: str) -> None:
        console.print(f"{outcome.op} {keys.describe(outcome.key)}: {line}", soft_wrap=True)

    for outcome in outcomes:
        for size, reason in outcome.refused.items():
            print_line(outcome, f"refuses {size}: {reason}")
        for part, reason in outcome.untried.items():
            print_line(outcome, f"not tried: {part}: {reason}; to try that, add it as an example")
    _print_untried_offsets(outcomes)
    for outcome in outcomes:
        for part, reason in outcome.unchecked.items():
            print_line(outcome, f"not checked: {part}: {reason}")
    for outcome in outcomes:
        if outcome.failure is not None:
            print_line(outcome, outcome.failure)


def _print_untried_offsets(outcomes: list[ExampleOutcome]) -> None:
    """Name the ops that have only small examples. Nobody asked for a large one, so the check is still whole."""
    settled = {outcome.op for outcome in outcomes if outcome.has_large_offsets or outcome.failure is not None}
    if names := sorted({outcome.op for outcome in outcomes} - settled):
        console.print(
            f"Offsets past 2^31 were not tried for {', '.join(names)}. To try them, add an example that has a tensor "
            "of more than 2^31 elements. With no GPU, that takes no memory.",
            soft_wrap=True,
        )
