"""Which configs are wrong. Another library's kernel has no reference, so its configs are held against each other."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tkernels.core.dtypes import as_signed
from tkernels.core.space import Config, Space, point_of
from tkernels.triton.snapshot import Piece, Snapshot, same_bits

# The share of a value that counts as rounding, by the name in Triton's IR of the coarsest type that a kernel uses.
_ROUNDING = {"f64": 1e-10, "f32": 1e-4, "tf32": 4e-3, "f16": 4e-3, "bf16": 3e-2, "f8": 3e-2}
_TYPE_IN_IR = re.compile(r"(?<=[ x<])(?:tf32|bf16|f16|f32|f8)(?=E\d|x\d|\b)")
_TYPE_NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# Larger values are masks, and say nothing of the size of the rest.
_LARGEST_TYPICAL = 1e30


def weights(voters: Sequence[Config], space: Space) -> list[float]:
    """How many configs of the space each voter stands for: those nearest to it.

    The search crowds around what is fast, and a config that skips work is fast. By heads, such configs could win.
    """
    sizes = [len(values) for values in space.choices.values()]
    points = np.array([point_of(space, config) for config in voters]) / sizes
    total = np.zeros(len(voters))
    for config in space:
        distances = np.abs(points - np.divide(point_of(space, config), sizes)).sum(axis=1)
        nearest = np.isclose(distances, distances.min())
        total += nearest / nearest.sum()
    return list(map(float, total))


def _rounding_of(dtype: torch.dtype) -> float:
    return _ROUNDING[_TYPE_NAMES.get(dtype, "f8")] if dtype.is_floating_point else 0.0


def _is_within_rounding(piece: Piece, expected: torch.Tensor, rounding: float, is_accumulator: bool) -> bool:
    """A sum's error follows the size of its terms, so a value may be off by a share of the typical value too."""
    if not expected.is_floating_point():
        return False
    share = max(rounding, 2 * torch.finfo(expected.dtype).eps)
    actual, wanted = piece.live.double(), expected.double()
    written = wanted[(as_signed(expected) != as_signed(piece.saved)) & (wanted.abs() < _LARGEST_TYPICAL)]
    norm = float(written.norm())
    if torch.allclose(actual, wanted, share, share * norm / max(len(written), 1) ** 0.5, equal_nan=True):
        return True
    # Partial sums, one for each block, as in Liger's DyT: their number follows the config, and their total does not.
    if is_accumulator and actual.count_nonzero() != wanted.count_nonzero():
        share = _rounding_of(expected.dtype)
        return torch.allclose(actual.sum(), wanted.sum(), share, share * norm)
    return False


@dataclass
class Outcome:
    """`dissenters` maps a voter's position to an argument in which it differs from the largest group."""

    dissenters: dict[int, str]
    has_majority: bool
    # The arguments that differ between two launches of one config, and so were left out.
    unsteady: set[str]


@dataclass
class Vote:
    """`launch` runs a config on the snapshot's tensors, and returns the Triton IR of its kernel if there is one."""

    snapshot: Snapshot
    launch: Callable[[Config], str]
    accumulators: Collection[str]
    _unsteady: set[str] = field(default_factory=set)
    _scrambles: bool = False

    def hold(self, voters: Sequence[Config], votes: Sequence[float]) -> Outcome:
        """Group the voters by their results. The heaviest group is right, and of equal ones the earliest."""
        left, best, best_weight = list(range(len(voters))), [], 0.0
        dissenters: dict[int, str] = {}
        while sum(votes[at] for at in left) > best_weight + 1e-9:
            differences = self._differences(voters[left[0]], [voters[at] for at in left[1:]])
            group = [left[0], *(at for at, names in zip(left[1:], differences, strict=True) if not names)]
            if (weight := sum(votes[at] for at in group)) > best_weight + 1e-9:
                best, best_weight = group, weight
            left = [at for at in left if at not in group]
        if others := [at for at in range(len(voters)) if at not in best]:
            again, *differences = self._differences(voters[best[0]], [voters[at] for at in (best[0], *others)])
            if again:
                self._unsteady |= {*again}
                return self.hold(voters, votes)
            dissenters = {at: names[0] for at, names in zip(others, differences, strict=True) if names}
        return Outcome(dissenters, best_weight > sum(votes[at] for at in dissenters) + 1e-9, self._unsteady)

    def _run(self, config: Config) -> float:
        """Returns the share of a value that this config's rounding may cost."""
        self.snapshot.restore()
        pieces = self.snapshot.arguments
        if self._scrambles:
            for at, piece in enumerate(pieces):
                if piece.live.dtype in _TYPE_NAMES:
                    piece.live.div_(at + 2)
        in_ir = (_ROUNDING[name] for name in _TYPE_IN_IR.findall(self.launch(config)))
        return max(*in_ir, *(_rounding_of(piece.live.dtype) for piece in pieces), 0.0, 0.0)

    def _differences(self, leader: Config, others: Sequence[Config]) -> list[list[str]]:
        """For each of `others`, the arguments that it leaves otherwise than `leader` does."""
        rounding = self._run(leader)
        if not self._scrambles and not self.snapshot.written():
            self._scrambles = True  # The outputs held the answer already, which would hide a config that skips work.
            rounding = self._run(leader)
        expected = {
            piece: piece.saved if same_bits(piece.live, piece.saved) else piece.live.clone()
            for piece in self.snapshot.arguments
            if piece.name not in self._unsteady
        }
        differences = []
        for config in others:
            share = max(rounding, self._run(config))
            differing = [
                piece.name
                for piece, result in expected.items()
                if not same_bits(piece.live, result)
                and not _is_within_rounding(piece, result, share, piece.name in self.accumulators)
            ]
            differences.append(differing)
        return differences
