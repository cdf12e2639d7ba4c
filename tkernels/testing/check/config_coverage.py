"""Chooses the configs that a check runs, and keeps count of those that have run.

Configs come in *lists*. The op's own space is one list, and each `@triton.autotune` kernel that the op launches has
another. A list is run whole, unless it is longer than the limit. It is then sampled.
"""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from tkernels.bridge.op import Op
from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.core.space import Config
from tkernels.core.tables import lookup

if HAS_TRITON:
    from tkernels.core.private import compile_internals
    from tkernels.testing.private import launch_internals

# By default, a list of up to this many configs is run whole. Each costs at least one compile, of about a second.
MOST_CONFIGS = 256

# What stands in place of a kernel's name for a config of the op's own space.
_OWN_SPACE = ""


class Candidate(NamedTuple):
    """A config and the list that it belongs to. It is plain text, so that it can pass between processes."""

    kernel: str
    values: tuple[str, ...]  # Each is `name=value`.

    def __str__(self) -> str:
        values = " ".join(self.values)
        return values if self.kernel == _OWN_SPACE else f"{values} in {self.kernel}"


def candidate_of(config: Config, kernel: str = _OWN_SPACE) -> Candidate:
    return Candidate(kernel, tuple(sorted(f"{name}={value}" for name, value in config.items())))


@dataclass
class Coverage:
    """The configs that could run, and those that did."""

    legal: set[Candidate] = field(default_factory=set)
    ran: set[Candidate] = field(default_factory=set)

    def add(self, other: "Coverage") -> None:
        self.legal |= other.legal
        self.ran |= other.ran

    def by_list(self) -> dict[str, "Coverage"]:
        """The coverage of each list, under its kernel's name. The op's own space comes first."""
        return {
            kernel: Coverage(
                legal={candidate for candidate in self.legal if candidate.kernel == kernel},
                ran={candidate for candidate in self.ran if candidate.kernel == kernel},
            )
            for kernel in sorted({candidate.kernel for candidate in self.legal})
        }


def stored_winners(op: Op) -> set[Candidate]:
    """The configs in the tuning tables, for any key and any GPU. Those of other ops and kernels match no list."""
    winners = set()
    for entry, _ in lookup.all_entries():
        if entry.op == op.name:
            kernel = _OWN_SPACE
        else:  # `tkernels.triton` stores a kernel's entries under `module.kernel[variant]`.
            qualified_name = entry.op.partition("[")[0]
            kernel = qualified_name.rpartition(".")[2]
        winners.add(candidate_of(entry.config, kernel))
    return winners


class PlannedRun(NamedTuple):
    """One call of the op that is still to be made."""

    size: int  # A position in the `at_sizes` of `plan`.
    # Either one config of the op's own space, or one config for each of some `triton.autotune` kernels.
    candidates: list[Candidate]


def plan(
    overall: Coverage, at_sizes: Sequence[Coverage], winners: set[Candidate], limit: float, seed: int
) -> list[PlannedRun]:
    """The runs that are still needed.

    Args:
        overall: The coverage so far, at all sizes together.
        at_sizes: The coverage so far at each size.
        winners: The configs that a sample takes first.
        limit: The most configs to run of each list.
    """
    wanted = {
        kernel: _wanted_at_each_size(one_list, at_sizes, winners, limit, seed)
        for kernel, one_list in overall.by_list().items()
    }

    runs = []
    for size, candidates in enumerate(wanted.pop(_OWN_SPACE, [])):
        runs += [PlannedRun(size, [candidate]) for candidate in candidates]

    # The kernels of one call change their configs together, so that an op with many kernels needs no more runs.
    for size in range(len(at_sizes)):
        for row in zip_longest(*(of_kernel[size] for of_kernel in wanted.values())):
            runs.append(PlannedRun(size, [candidate for candidate in row if candidate is not None]))
    return runs


def _wanted_at_each_size(
    one_list: Coverage, at_sizes: Sequence[Coverage], winners: set[Candidate], limit: float, seed: int
) -> list[list[Candidate]]:
    """A list within the limit runs at every size. A sampled config runs at the first size and at one other."""
    runs_whole = len(one_list.legal) <= limit
    candidates = sorted(one_list.legal) if runs_whole else _sample(one_list, winners, limit, seed)

    wanted: list[list[Candidate]] = [[] for _ in at_sizes]
    for turn, candidate in enumerate(candidates):
        sizes = [size for size, there in enumerate(at_sizes) if candidate in there.legal and candidate not in there.ran]
        if not runs_whole and len(sizes) > 1:
            first, *others = sizes
            sizes = [first, others[turn % len(others)]]
        for size in sizes:
            wanted[size].append(candidate)
    return wanted


def _sample(one_list: Coverage, winners: set[Candidate], limit: float, seed: int) -> list[Candidate]:
    """Choose the configs to run of a list that is too long.

    The winners come first. Each further config is the one that has the most values that have not been seen yet. This
    goes on until `limit` configs will have run.
    """
    not_run = one_list.legal - one_list.ran
    chosen = sorted(not_run & winners)
    rest = sorted(not_run - winners)
    random.Random(seed).shuffle(rest)
    room = limit - len(one_list.ran)

    seen_values = {value for candidate in (*one_list.ran, *chosen) for value in candidate.values}
    while rest and len(chosen) < room:
        best = max(rest, key=lambda candidate: sum(value not in seen_values for value in candidate.values))
        rest.remove(best)
        chosen.append(best)
        seen_values.update(best.values)

    # The winners alone may be too many.
    return [candidate for position, candidate in enumerate(chosen) if position < room]


@contextmanager
def autotuners_steered(wanted: Collection[Candidate], seen: Coverage, *, with_trials: bool = False) -> Iterator[None]:
    """Run each `triton.autotune` kernel with its wanted config, or else with the first one that compiles and fits.

    The configs that the kernels offer, and those that they run, are added to `seen`.
    `with_trials` launches each kernel once more beforehand, as Triton's autotuner does at the first call of a key.
    """

    def choose(kernel: str, configs: Sequence[Any], run: Callable[[Any], Any]) -> Any:
        offered = {candidate_of(config.all_kwargs(), kernel): config for config in configs}
        seen.legal |= offered.keys()

        def attempt(candidate: Candidate) -> Any:
            seen.ran.add(candidate)  # It is added first, so that the message of a fault can name it.
            try:
                return run(offered[candidate])
            except compile_internals.NOT_VIABLE:
                seen.ran.remove(candidate)
                raise

        wanted_first = sorted(offered, key=lambda candidate: candidate not in wanted)
        return launch_internals.first_viable(kernel, wanted_first, attempt)

    with launch_internals.autotuning_skipped(choose, needs_trial=lambda *call: with_trials):
        yield
