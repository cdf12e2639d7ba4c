"""Which configs are right. Another library's kernel has no reference, so its configs are held against each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tkernels.core import keys
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.testing.comparing import copy_of
from tkernels.triton.comparing.results import Result
from tkernels.triton.trials.launches import Finding, Trials

# A message names this many configs of a group.
_MOST_NAMED = 4
# Added to an input, it shows in a result beside any rounding. Every float type can hold it.
_LARGE_STEP = 64


class Incomparable(Finding):
    """The configs' results say nothing of which is right. The message says why."""


class NoVerdict(Finding):
    """The configs disagree, and no group of them can be taken to be right."""


@dataclass(frozen=True)
class Majority:
    right: list[Config]
    # Each config outside it, with an output in which it differs.
    wrong: list[tuple[Config, str]]
    evidence: Evidence


def _named(group: Sequence[Config]) -> str:
    rest = f"; and {len(group) - _MOST_NAMED} more" if len(group) > _MOST_NAMED else ""
    return "[" + "; ".join(map(keys.describe, group[:_MOST_NAMED])) + rest + "]"


def _groups_by_result(trials: Trials, voters: Sequence[Config]) -> list[list[Config]]:
    """Those with the most tilings come first. Warp counts of one tiling share its faults, so they count once."""
    groups, left = [], list(voters)
    while left:
        result = Result(trials, left[0])
        groups.append([left[0], *(config for config in left[1:] if result.difference(config) is None)])
        left = [config for config in left if config not in groups[-1]]
        del result  # Before the next one takes its memory.
    return sorted(groups, key=lambda group: -_tilings_in(trials, group))


def _tilings_in(trials: Trials, group: Sequence[Config]) -> int:
    return len({trials.call.tiling(config) for config in group})


def _does_less(trials: Trials, result: Result, other: Config) -> bool:
    """Whether a config leaves out work that another does: it writes less, or it ignores the end of an input."""
    if result.is_part_of_the_work_of(other):
        return True
    for name in sorted(trials.read & trials.call.arguments.keys()):
        given = trials.call.arguments[name]
        if isinstance(given, torch.Tensor) and given.is_floating_point() and given.numel() > 1:
            trials.restore()
            (altered,) = copy_of([given.detach()])
            last = altered[(-1,) * altered.ndim]
            last.copy_(last.double().abs() + _LARGE_STEP)
            is_ignored = result.difference(result.config, {name: altered}) is None
            if is_ignored and Result(trials, other).difference(other, {name: altered}) is not None:
                return True
    return False


def _share_a_constant(trials: Trials, group: Sequence[Config], others: Sequence[Config]) -> bool:
    """Whether all of a group have one value of some constant that none of the others has. It may be their fault."""
    shared = set.intersection(*(set(trials.call.tiling(config)) for config in group))
    return bool(shared.difference(*map(trials.call.tiling, others)))


def vote(trials: Trials, voters: Sequence[Config], fastest: Config | None) -> Majority:
    """A group is right if it has at least two tilings, and more than any other. Raises if there is no such group.

    Tilings can be wrong alike, so a majority is not believed if it does less work than another group. Nor does it
    overrule Triton's own choice if it may owe its agreement to one constant. That choice is the `fastest`, if known.
    """
    if any(accesses.writes_through_addresses for accesses in [*map(trials.prepare, voters)]):
        raise Incomparable("it writes through addresses")
    best, *others = _groups_by_result(trials, voters)
    result = Result(trials, best[0])
    if others and (name := result.difference(best[0])) is not None:
        raise Incomparable(f"{name} differs between two launches of one config")

    if others and all(result.differs_only_in_partial_sums(group[0]) for group in others):
        raise Incomparable("it leaves partial sums that follow the config")

    def outvotes(group: list[Config]) -> bool:
        if _tilings_in(trials, best) <= _tilings_in(trials, group) or _does_less(trials, result, group[0]):
            return False
        if (fastest is None or fastest in group) and _share_a_constant(trials, best, group):
            return _does_less(trials, Result(trials, group[0]), best[0])
        return True

    wrong = []
    for group in others:
        if not outvotes(group):
            name = result.difference(group[0]) or "its output"
            raise NoVerdict(f"{_named(best)} and {_named(group)} differ in {name}, and either may be right")
        wrong += [(config, result.difference(config) or "its output") for config in group]
    trials.restore()
    return Majority(best, wrong, result.evidence())
