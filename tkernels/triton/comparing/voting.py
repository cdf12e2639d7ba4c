"""The vote, which finds the right configs among those that tuning has timed.

The configs are grouped by their results. The group with the most tilings wins if it outvotes every other group, by the
rules in `_outvotes`. The vote counts tilings and not configs, because configs with one tiling share its faults.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from tkernels.core import keys
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.testing.comparing import copy_of
from tkernels.triton.comparing.results import ConfigResult
from tkernels.triton.trials.launches import Finding, Trials

# Configs that give the same result. The first stands for them all in comparisons.
Group: TypeAlias = list[Config]

# A message names this many configs of a group.
_MOST_NAMED = 4
# A change of an input that is too large to be lost in rounding, and that every float type can hold.
_LARGE_STEP = 64


class Incomparable(Finding):
    """The configs' results say nothing of which is right. The message says why."""


class NoVerdict(Finding):
    """The configs disagree, and no group of them can be taken to be right."""


class WrongConfig(NamedTuple):
    config: Config
    output: str  # The name of an output in which it differs from the majority.


@dataclass(frozen=True)
class Majority:
    """The outcome of a vote."""

    right: Group
    wrong: list[WrongConfig]
    evidence: Evidence


def vote(trials: Trials, voters: Sequence[Config], *, fastest: Config | None) -> Majority:
    """Find the voters that are right, or raise `Incomparable` or `NoVerdict`.

    `fastest` is the config that Triton's own autotuner would choose. It is None unless every config has been timed.
    """
    accesses = [trials.prepare(config) for config in voters]
    if any(each.writes_through_addresses for each in accesses):
        raise Incomparable("it writes through addresses")

    largest, *others = _group_by_result(trials, voters)
    result = ConfigResult(trials, largest[0])
    if others:
        _check_comparable(result, others)

    wrong = []
    for group in others:
        if not _outvotes(trials, result, largest, group, fastest):
            output = result.differing_output(group[0]) or "its output"
            raise NoVerdict(f"{_describe(largest)} and {_describe(group)} differ in {output}, and either may be right")
        for config in group:
            wrong.append(WrongConfig(config, result.differing_output(config) or "its output"))

    trials.restore()
    return Majority(right=largest, wrong=wrong, evidence=result.evidence())


def _group_by_result(trials: Trials, voters: Sequence[Config]) -> list[Group]:
    """The groups with the most tilings come first."""
    groups = []
    ungrouped = list(voters)
    while ungrouped:
        first, *rest = ungrouped
        result = ConfigResult(trials, first)
        group = [first] + [config for config in rest if result.differing_output(config) is None]
        del result  # Free its copies of the outputs before the next result makes its own.

        groups.append(group)
        ungrouped = [config for config in ungrouped if config not in group]
    return sorted(groups, key=lambda group: -_tilings_in(trials, group))


def _tilings_in(trials: Trials, group: Group) -> int:
    return len({trials.call.tiling(config) for config in group})


def _check_comparable(result: ConfigResult, others: Sequence[Group]) -> None:
    """Raise `Incomparable` if the groups differ for a reason that need not be a fault."""
    output = result.differing_output(result.config)
    if output is not None:
        raise Incomparable(f"{output} differs between two launches of one config")
    if all(result.differs_only_in_partial_sums(group[0]) for group in others):
        raise Incomparable("it leaves partial sums that follow the config")


def _outvotes(trials: Trials, result: ConfigResult, largest: Group, other: Group, fastest: Config | None) -> bool:
    """Whether the largest group, whose result is `result`, shows another group to be wrong."""
    if _tilings_in(trials, largest) <= _tilings_in(trials, other):
        return False

    # Tilings can be wrong in the same way, so a majority that skips work is not believed.
    if _does_less(trials, result, other[0]):
        return False

    # A majority with a constant in common may owe its agreement to that constant. It overrules what may be Triton's
    # own choice only if that choice is seen to skip work.
    may_hold_tritons_choice = fastest is None or fastest in other
    if may_hold_tritons_choice and _share_a_constant(trials, largest, other):
        return _does_less(trials, ConfigResult(trials, other[0]), largest[0])
    return True


def _does_less(trials: Trials, result: ConfigResult, other: Config) -> bool:
    """Whether the config of `result` skips work that `other` does: it writes less, or ignores the end of an input."""
    if result.writes_less_than(other):
        return True

    for name in sorted(trials.read & trials.call.arguments.keys()):
        argument = trials.call.arguments[name]
        if not isinstance(argument, torch.Tensor) or not argument.is_floating_point() or argument.numel() <= 1:
            continue
        trials.restore()
        altered = {name: _with_last_element_changed(argument)}
        ignores_the_end = result.differing_output(result.config, altered) is None
        if ignores_the_end and ConfigResult(trials, other).differing_output(other, altered) is not None:
            return True
    return False


def _with_last_element_changed(tensor: torch.Tensor) -> torch.Tensor:
    altered: torch.Tensor = copy_of([tensor.detach()])[0]
    last = altered[(-1,) * altered.ndim]
    last.copy_(last.double().abs() + _LARGE_STEP)
    return altered


def _share_a_constant(trials: Trials, group: Group, others: Group) -> bool:
    """Whether some constant has one value in all of `group`, and that value in none of `others`."""
    tiling = trials.call.tiling
    shared = set(tiling(group[0]))
    for config in group:
        shared &= set(tiling(config))
    for config in others:
        shared -= set(tiling(config))
    return bool(shared)


def _describe(group: Group) -> str:
    names = [keys.describe(config) for config in group[:_MOST_NAMED]]
    if len(group) > _MOST_NAMED:
        names.append(f"and {len(group) - _MOST_NAMED} more")
    return f"[{'; '.join(names)}]"
