"""The run-time check of a tuned config of a user's op.

The tuner compares a winner with the reference at the ends of its bucket, and the entry trusts it for the calls between
those. Any other call, such as one with another flag, only *borrows* the config. Its result is then compared with that
of the default config, which is what the call would have got with no table.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tkernels.core import inference, keys
from tkernels.core.arguments import tensors_in
from tkernels.core.devices import is_capturing
from tkernels.core.keys import Key
from tkernels.core.measuring import agreement
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.core.spec import Spec
from tkernels.core.tables import call_facts, lookup
from tkernels.core.tables.lookup import Choice

# From a config and arguments to the op's result, on poisoned outputs.
Launch = Callable[[Config, Sequence[Any]], Any]


class Ruling(NamedTuple):
    """Whether a call may take a tuned config, and whether that holds for every later call like it."""

    may_serve: bool
    is_final: bool


_AGREES = Ruling(may_serve=True, is_final=True)
_AGREES_THIS_TIME = Ruling(may_serve=True, is_final=False)
_DIFFERS = Ruling(may_serve=False, is_final=True)
_UNKNOWN = Ruling(may_serve=False, is_final=False)


class _NoComparison(Exception):
    """The comparison could not be made, for a reason that says nothing about the config."""


@dataclass
class _Checks:
    """The checks so far of one config in one bucket. Calls are keyed by the text of their facts."""

    count: int = 0
    evidence: dict[str, Evidence] = field(default_factory=dict)
    differed: set[str] = field(default_factory=set)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Borrowing:
    """What one op's checks have found in this process."""

    def __init__(self, op: Spec) -> None:
        self._op = op
        self._checks: dict[str, _Checks] = {}

    def ruling(self, choice: Choice, key: Key, args: Sequence[Any], launch: Launch | None) -> Ruling:
        """Whether this call may take `choice`. With no `launch`, as for `explain`, no new check is made."""
        op, entry = self._op, choice.entry
        if entry is None or choice.config == (default := op.default_for(key)):
            return _AGREES
        facts = call_facts.facts_of(op.parameters, args)
        is_its_winner = choice.config == entry.config and key == entry.key and lookup.is_for_this_triton(entry)
        if is_its_winner and any(call_facts.covers(spanned, facts) for spanned in entry.trusted):
            return _AGREES

        checks = self._checks.setdefault(f"{entry.device} {key} {choice.config}", _Checks())
        call = keys.describe({**facts})
        if call in checks.differed:
            return _DIFFERS
        if checks.evidence.get(call) is Evidence.FULL:
            return _AGREES
        if checks.count >= agreement.MOST_CHECKS:
            return self._after_the_last_check(checks, call, key)
        if launch is None or is_capturing():
            return _UNKNOWN

        checks.count += 1
        try:
            evidence = self._compare(choice.config, default, args, launch)
        except _NoComparison:
            return _UNKNOWN
        if evidence is None:
            checks.differed.add(call)
            config = keys.describe(choice.config)
            self._warn(f"its tuned {config} does not give the default config's result, so the default serves {call}")
            return _DIFFERS
        checks.evidence[call] = max(evidence, checks.evidence.get(call, evidence))
        return _AGREES if evidence is Evidence.FULL else _AGREES_THIS_TIME

    def _after_the_last_check(self, checks: _Checks, call: str, key: Key) -> Ruling:
        """The ruling once a bucket has used up its checks. More of them would cost more than the config saves."""
        is_promised = self._op.fits is not None and not checks.differed and any(checks.evidence.values())
        if is_promised or checks.evidence.get(call) is Evidence.WEAK:
            return _AGREES
        if self._op.fits is None:
            self._warn(
                f"after {checks.count} checks of its tuned config, the default serves other calls with "
                f"{keys.describe(key)}; declare fits= to say where each config is right"
            )
        return _DIFFERS

    def _warn(self, message: str) -> None:
        warnings.warn(f"tkernels: {self._op.name}: {message}", RuntimeWarning, stacklevel=2)

    def _run(self, config: Config, args: Sequence[Any], launch: Launch) -> list[torch.Tensor]:
        """Launch on copies of the written arguments. Return the outputs, followed by those copies."""
        op = self._op
        own = op.with_written_copied(args, _copy)
        with torch.random.fork_rng({each.device for each in tensors_in(args) if each.is_cuda}):
            result = launch(config, own)
        if op.verify is not None:
            op.verify(result, *own)
        written = (*inference.listed(result), *tensors_in([own[at] for at in op.mutated]))
        return [agreement.as_real(each) for each in written]

    def _compare(self, config: Config, default: Config, args: Sequence[Any], launch: Launch) -> Evidence | None:
        """None if the two configs give different results. Otherwise, how much their agreement shows."""
        op = self._op
        in_place = tensors_in([args[at] for at in op.mutated])
        inputs = tensors_in([arg for at, arg in enumerate(args) if at not in op.mutated])

        def agrees(actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> bool:
            if agreement.agree(actual, expected, start, rounding):
                return True
            has_tolerance = op.tolerance > 0 and expected.is_floating_point()
            return has_tolerance and torch.allclose(actual.double(), expected.double(), op.rtol, op.atol, True)

        try:
            expected = self._run(default, args, launch)
        except Exception:  # Memory is short, or the call is wrong and will raise as it would with no table.
            raise _NoComparison from None
        try:
            actual = self._run(config, args, launch)
            starts = [agreement.poison(torch.empty_like(each)) for each in expected[: len(expected) - len(in_place)]]
            starts += map(agreement.as_real, in_place)
            rounding = max(agreement.rounding_of(each.dtype) for each in (*inputs, *expected))
            if op.verify is None and not all(map(agrees, actual, expected, starts)):
                return None
            return agreement.evidence_of(map(agreement.varies, expected, starts), inputs)
        except torch.OutOfMemoryError:
            raise _NoComparison from None
        except Exception:  # The config does not compile here, faults, or fails `verify`.
            return None
