"""`tkernels check`."""

import math
import shutil
import sys
import time
from typing import Annotated, Literal

import torch
import typer

from tkernels.bridge.registry import select_ops
from tkernels.cli.common import Modules, OpNames, console, print_table
from tkernels.core import keys
from tkernels.testing.check import checking
from tkernels.testing.check.config_coverage import MOST_CONFIGS
from tkernels.testing.check.forking import usable_processes
from tkernels.testing.check.outcome import Outcome
from tkernels.testing.check.running import executed_target
from tkernels.testing.standin.device import check_target

_SECONDS_BETWEEN_LOG_LINES = 10
_CONFIGS_HELP = (
    f"The most configs to run of each list, or 'all'. By default a list of up to {MOST_CONFIGS} runs whole; "
    "of a longer one, each value of each parameter and every stored winner."
)


class _Progress:
    """One line on a terminal, or a line now and then in a log. Plain writes, as forked processes make them too."""

    def __init__(self, examples: int) -> None:
        self.examples, self._logged_at = examples, -math.inf

    def show(self, step: str) -> None:
        if sys.stderr.isatty():
            self._rewrite(f"checking {step}"[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = time.monotonic()
            print(f"checking {step}", file=sys.stderr, flush=True)

    def finish(self, done: int, outcome: Outcome) -> None:
        if sys.stderr.isatty():
            self._rewrite("")
        print(f"[{done}/{self.examples}] {outcome.op}: {outcome.verdict}", file=sys.stderr, flush=True)

    def _rewrite(self, line: str) -> None:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def _limit(configs: str | None) -> int | Literal["all"] | None:
    if configs is None or configs == "all":
        return "all" if configs else None
    if not configs.isdecimal() or int(configs) < 1:
        raise ValueError(f"--configs must be 'all' or a count of at least 1, not {configs!r}")
    return int(configs)


def _row(outcome: Outcome) -> tuple[object, ...]:
    facts = outcome.facts
    return (
        outcome.op,
        keys.describe(outcome.key),
        f"{outcome.configs} of {outcome.legal_configs}" if outcome.configs else "-",
        outcome.calls,
        max((kernel.registers for kernel in facts), default="-"),
        sum(kernel.spilled_bytes for kernel in facts) if facts else "-",
        max((width for kernel in facts for width in kernel.loads), default="-"),
        outcome.verdict,
    )


def check(
    op: OpNames = None,
    target: Annotated[str | None, typer.Option(help="The architecture to compile for; sm_90 with no GPU.")] = None,
    module: Modules = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the inputs, the configs tried and the schedules.")] = 0,
    configs: Annotated[str | None, typer.Option(metavar="N|all", help=_CONFIGS_HELP)] = None,
) -> None:
    """Check every op against its reference: on the GPU, or else its compiled code on the CPU. Exits 1 on a failure."""
    if target is not None:
        check_target(target)
    limit, ops = _limit(configs), select_ops(op, module)
    outcomes, progress = [], _Progress(sum(len(each.examples) or 1 for each in ops))
    for found in checking.check(ops, target, seed, configs=limit, processes=usable_processes(), progress=progress.show):
        outcomes.append(found)
        progress.finish(len(outcomes), found)
    ran = executed_target(target)
    where = f"compiled for {target or 'sm_90'} at the declared sizes; the code for {ran} run on the CPU"
    title = f"Run on {torch.cuda.get_device_name()}" if torch.cuda.is_available() else f"No GPU: {where}"
    headings = ("op", "key", "configs", "calls", "registers", "spilled", "widest load", "result")
    print_table(headings, map(_row, outcomes), title)
    lines = [(each, f"refuses {size}: {reason}") for each in outcomes for size, reason in each.refused.items()]
    lines += [(each, f"not checked: {part}: {reason}") for each in outcomes for part, reason in each.unchecked.items()]
    failures = [(each, each.failure) for each in outcomes if each.failure is not None]
    for outcome, line in (*lines, *failures):
        console.print(f"{outcome.op} {keys.describe(outcome.key)}: {line}", soft_wrap=True)
    raise typer.Exit(1 if failures else 0)
