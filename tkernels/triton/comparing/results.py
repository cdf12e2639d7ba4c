"""What one config leaves in a call's outputs, kept so that other configs can be held against it."""

from collections.abc import Mapping

import torch

from tkernels.core.dtypes import as_signed
from tkernels.core.measuring import agreement
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.triton.trials.launches import Trials
from tkernels.triton.trials.snapshot import Piece


def _work_done(result: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Where a launch wrote something. Zeros do not count, as a hook may have cleared the output."""
    return agreement.changed(result, start) & (as_signed(result) != 0)


class Result:
    """Every config that is to be compared must be prepared before this is made."""

    def __init__(self, trials: Trials, config: Config) -> None:
        self._trials, self.config = trials, config
        self._starts = {piece: trials.start_of(piece) for piece in trials.outputs()}
        with trials.launched(config):
            self._values = {
                piece: start if agreement.same_bits(piece.live, start) else piece.live.clone()
                for piece, start in self._starts.items()
            }

    def _agrees_in(self, piece: Piece, other: Config) -> bool:
        trials, expected = self._trials, self._values[piece]
        both = [trials.prepare(config) for config in (self.config, other)]
        of_arguments = (agreement.rounding_of(tensor.dtype) for tensor in trials.tensors.values())
        rounding = max(*of_arguments, *(each.rounding for each in both))
        # An integer that is read too is a count or an index, whatever else the kernel rounds.
        is_rounded = any(each.rounds_to_integers for each in both) and not trials.is_read(piece.name)
        return agreement.agree(piece.live, expected, self._starts[piece], rounding, is_rounded)

    def _has_the_total_of(self, piece: Piece) -> bool:
        expected = self._values[piece]
        if piece.name not in self._trials.call.tuner.reset_to_zero or not expected.is_floating_point():
            return False
        actual, wanted = piece.live.double(), expected.double()
        share, norm = agreement.rounding_of(expected.dtype), float(wanted.nan_to_num(0, 0, 0).norm())
        return torch.allclose(actual.sum(), wanted.sum(), share, share * norm)

    def differs_only_in_partial_sums(self, other: Config) -> bool:
        """As in Liger's DyT, which leaves one for each block. Sums in the wrong places would look just the same."""
        with self._trials.launched(other):
            return all(self._agrees_in(piece, other) or self._has_the_total_of(piece) for piece in self._values)

    def difference(self, other: Config, inputs: Mapping[str, torch.Tensor] = {}) -> str | None:
        """The name of an output that another config leaves otherwise, if there is one."""
        with self._trials.launched(other, inputs):
            return next((piece.name for piece in self._values if not self._agrees_in(piece, other)), None)

    def is_part_of_the_work_of(self, other: Config) -> bool:
        """Whether another config writes all the elements that this one does, and more."""
        writes_more = False
        with self._trials.launched(other):
            for piece, start in self._starts.items():
                ours, theirs = _work_done(self._values[piece], start), _work_done(piece.live, start)
                if (ours & ~theirs).any():
                    return False
                writes_more = writes_more or bool((theirs & ~ours).any())
        return writes_more

    def evidence(self) -> Evidence:
        """What it would show if another config agreed."""
        trials = self._trials
        varying: dict[str, bool] = {}
        for piece, start in self._starts.items():
            if self._values[piece] is not start:
                varying[piece.name] = varying.get(piece.name, False) or agreement.varies(self._values[piece], start)
        if varying and not trials.read:  # With no input, no other call can have a better one.
            return Evidence.FULL
        inputs = [trials.tensors[name] for name in trials.read - varying.keys()]
        return agreement.evidence_of(varying.values(), inputs)
