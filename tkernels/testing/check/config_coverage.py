"""Which configs a check runs, of an op's space and of each `triton.autotune` list, and which it has run."""

import math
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
    from tkernels.testing import triton_internals

# A list of up to this many is run whole. Each config costs a compile or more, which takes about a second.
MOST_CONFIGS = 16


class Candidate(NamedTuple):
    """A config, as text that can pass between processes. `kernel` is empty for one of the op's own space."""

    kernel: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(self.values) + (f" in {self.kernel}" if self.kernel else "")


def candidate_of(config: Config, kernel: str = "") -> Candidate:
    return Candidate(kernel, tuple(sorted(f"{name}={value}" for name, value in config.items())))


@dataclass
class Coverage:
    legal: set[Candidate] = field(default_factory=set)
    ran: set[Candidate] = field(default_factory=set)

    def add(self, other: "Coverage") -> None:
        self.legal |= other.legal
        self.ran |= other.ran

    def lists(self) -> dict[str, "Coverage"]:
        """The part of each kernel, and first that of the op's own space."""
        return {
            kernel: Coverage(*({each for each in some if each.kernel == kernel} for some in (self.legal, self.ran)))
            for kernel in sorted({each.kernel for each in self.legal})
        }


def stored_winners(op: Op) -> set[Candidate]:
    """For any key and any GPU: the op's own, and those that `tkernels.triton` stored under `module.kernel[variant]`."""
    entries = [entry for entry, _ in lookup.all_entries()]
    kernels = {entry.op: entry.op.partition("[")[0].rpartition(".")[2] for entry in entries} | {op.name: ""}
    return {candidate_of(entry.config, kernels[entry.op]) for entry in entries}


def _sample(one_list: Coverage, winners: set[Candidate], limit: float | None, seed: int) -> list[Candidate]:
    """What to run next of a list that is too long: the winners, then few configs that have every value between them.

    With a `limit`, as many as bring those that ran up to it.
    """
    chosen = sorted(winners & one_list.legal - one_list.ran)
    rest = sorted(one_list.legal - one_list.ran - winners)
    random.Random(seed).shuffle(rest)
    room = math.inf if limit is None else limit - len(one_list.ran)
    seen = {value for each in (*one_list.ran, *chosen) for value in each.values}
    while rest and len(chosen) < room:
        best = max(rest, key=lambda each: sum(value not in seen for value in each.values))
        if limit is None and seen.issuperset(best.values):
            break
        rest.remove(best)
        chosen.append(best)
        seen.update(best.values)
    return [each for at, each in enumerate(chosen) if at < room]


def plan(
    whole: Coverage, at_sizes: Sequence[Coverage], winners: set[Candidate], limit: float | None, seed: int
) -> list[tuple[int, list[Candidate]]]:
    """The runs still to make, each as a size's place and either one config of the op or one for each of some kernels.

    A list within the limit runs at every size. The sample of a longer one runs at the first size and at one other.
    """
    runs: list[tuple[int, list[Candidate]]] = []
    tuned: list[list[list[Candidate]]] = [[] for _ in at_sizes]
    for kernel, one_list in whole.lists().items():
        is_whole = len(one_list.legal) <= (MOST_CONFIGS if limit is None else limit)
        wanted: list[list[Candidate]] = [[] for _ in at_sizes]
        for turn, each in enumerate(sorted(one_list.legal) if is_whole else _sample(one_list, winners, limit, seed)):
            places = [at for at, size in enumerate(at_sizes) if each in size.legal and each not in size.ran]
            for at in places if is_whole or len(places) < 2 else (places[0], places[1 + turn % (len(places) - 1)]):
                wanted[at].append(each)
        for at, candidates in enumerate(wanted):
            if kernel:
                tuned[at].append(candidates)
            else:
                runs += [(at, [each]) for each in candidates]
    # The kernels of one call change their configs together, so that a call with many takes no more runs.
    return runs + [(at, list(filter(None, row))) for at, lists in enumerate(tuned) for row in zip_longest(*lists)]


@contextmanager
def autotuners_steered(wanted: Collection[Candidate], seen: Coverage) -> Iterator[None]:
    """Give each `triton.autotune` kernel its wanted config, or else its first viable one, and note which in `seen`."""

    def choose(kernel: str, configs: Sequence[Any], run: Callable[[Any], Any]) -> Any:
        offered = {candidate_of(config.all_kwargs(), kernel): config for config in configs}
        seen.legal |= offered.keys()

        def attempt(candidate: Candidate) -> Any:
            seen.ran.add(candidate)
            try:
                return run(offered[candidate])
            except triton_internals.NOT_VIABLE:
                seen.ran.remove(candidate)
                raise

        return triton_internals.first_viable(kernel, sorted(offered, key=lambda each: each not in wanted), attempt)

    with triton_internals.autotuning_skipped(choose):
        yield
