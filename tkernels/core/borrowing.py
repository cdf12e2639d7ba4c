"""The check of a tuned config of a user's op, at a call that its entry does not vouch for.

The tuner compares a winner with the reference at both ends of its bucket, and the entry notes the facts that all those
calls shared. A call with other facts, such as another flag, borrows the config. It is then compared with the default
config, which is what the call would have got with no table.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tkernels.core import agreement, inference, keys, lookup
from tkernels.core.agreement import Evidence
from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.declaration import Declaration
from tkernels.core.devices import is_capturing
from tkernels.core.keys import Key
from tkernels.core.lookup import Choice
from tkernels.core.space import Config
from tkernels.core.tables import Facts

# From a config and arguments to the op's result, on poisoned outputs.
Launch = Callable[[Config, Sequence[Any]], Any]


class Ruling(NamedTuple):
    """Whether a call may take a tuned config, and whether that holds for every later call like it."""

    may_serve: bool
    is_final: bool


_AGREES = Ruling(may_serve=True, is_final=True)
_DIFFERS = Ruling(may_serve=False, is_final=True)
_UNKNOWN = Ruling(may_serve=False, is_final=False)


def flags_of(op: Declaration, args: Sequence[Any]) -> Facts:
    """A call's arguments other than tensors and floats, rounded as a key rounds them."""

    def text(value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"({', '.join(map(text, value))})"
        if value is None or isinstance(value, (int, str, torch.dtype)):
            return f"about {keys.bucket(value)}" if keys.is_size(value) else str(value)
        return "tensor" if isinstance(value, torch.Tensor) else type(value).__name__

    named = zip(op.parameters.names_for(args), args, strict=True)
    return {name: text(value) for name, value in named if not tensors_in([value])}


def sizes_of(op: Declaration, args: Sequence[Any]) -> Facts:
    tensors = inference.named_tensors(op.parameters, args)
    return {f"{name}.{dim}": str(size) for name, tensor in tensors for dim, size in enumerate(tensor.shape)}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Borrowing:
    """What one op's checks have found in this process."""

    def __init__(self, op: Declaration) -> None:
        self._op = op
        self._rulings: dict[str, Ruling] = {}
        self._checks: Counter[str] = Counter()

    def ruling(self, choice: Choice, key: Key, args: Sequence[Any], launch: Launch | None) -> Ruling:
        """Without `launch`, it goes by what is known already."""
        op, entry = self._op, choice.entry
        if entry is None or choice.config == (default := op.default_for(key)):
            return _AGREES
        facts = flags_of(op, args) | sizes_of(op, args)
        is_vouched_for = op.fits is not None or (choice.config == entry.config and entry.is_trusted_for(facts))
        if is_vouched_for and lookup.is_for_this_triton(entry):
            return _AGREES
        bucket = f"{entry.device} {key} {choice.config}"
        if (call := f"{bucket} {facts}") in self._rulings:
            return self._rulings[call]
        if self._checks[bucket] >= agreement.MOST_CHECKS:  # More checks would cost more than the config saves.
            return _DIFFERS
        if launch is None or is_capturing():
            return _UNKNOWN
        self._checks[bucket] += 1
        ruling = self._compare(choice.config, default, args, launch)
        if ruling.is_final:
            self._rulings[call] = ruling
        if ruling == _DIFFERS:
            message = f"its tuned config {keys.describe(choice.config)} does not give the default config's result"
            outcome = f"so the default serves calls with {keys.describe({**facts})}"
            warnings.warn(f"tkernels: {op.name}: {message}, {outcome}", RuntimeWarning, stacklevel=2)
        return ruling

    def _compare(self, config: Config, default: Config, args: Sequence[Any], launch: Launch) -> Ruling:
        op = self._op
        in_place = tensors_in([args[at] for at in op.mutated])
        inputs = tensors_in([arg for at, arg in enumerate(args) if at not in op.mutated])

        def results_of(config: Config) -> list[torch.Tensor]:
            own = [map_tensors(_copy, [arg])[0] if at in op.mutated else arg for at, arg in enumerate(args)]
            with torch.random.fork_rng({each.device for each in tensors_in(args) if each.is_cuda}):
                outputs = inference.listed(launch(config, own))
            return [agreement.as_real(each) for each in (*outputs, *tensors_in([own[at] for at in op.mutated]))]

        try:
            expected = results_of(default)
        except Exception:  # A wrong call, which is about to raise as it would with no table. Or there is no memory.
            return _UNKNOWN
        try:
            actual = results_of(config)
            outputs = expected[: len(expected) - len(in_place)]
            starts = [agreement.poison(torch.empty_like(each)) for each in outputs]
            starts += map(agreement.as_real, in_place)
            rounding = max(agreement.rounding_of(each.dtype) for each in (*inputs, *expected))
            if not all(agreement.agree(*each, rounding) for each in zip(actual, expected, starts, strict=True)):
                return _DIFFERS
            evidence = agreement.evidence_of(map(agreement.varies, expected, starts), inputs)
        except torch.OutOfMemoryError:
            return _UNKNOWN
        except Exception:  # The config does not compile here, or faults.
            return _DIFFERS
        return Ruling(may_serve=True, is_final=evidence is Evidence.FULL)
