"""Keeps what one config writes to a call's outputs, so that other configs can be compared with it."""

from collections.abc import Mapping

import torch

from tkernels.core.dtypes import as_signed
from tkernels.core.measuring import agreement
from tkernels.core.measuring.agreement import Evidence
from tkernels.core.space import Config
from tkernels.triton.trials.launches import Trials
from tkernels.triton.trials.snapshot import SavedChunk


class ConfigResult:
    """Launches a config and copies its outputs. Each method that takes `other` launches that config, and compares.

    Call `Trials.prepare` on all the configs first, because only then is it known which arguments are outputs.
    """

    def __init__(self, trials: Trials, config: Config) -> None:
        self._trials = trials
        self.config = config
        # What each chunk of the outputs held before and after the launch. An unchanged chunk is one tensor in both.
        self._before = {chunk: trials.start_of(chunk) for chunk in trials.outputs()}
        self._after: dict[SavedChunk, torch.Tensor] = {}
        with trials.launched(config):
            for chunk, before in self._before.items():
                is_unchanged = agreement.same_bits(chunk.live, before)
                self._after[chunk] = before if is_unchanged else chunk.live.clone()

    def differing_output(self, other: Config, replacements: Mapping[str, torch.Tensor] = {}) -> str | None:
        """Return the name of an output in which `other` differs by more than rounding, or None if they agree.

        `replacements` take the place of some arguments, in the launch of `other` only.
        """
        with self._trials.launched(other, replacements):
            for chunk in self._after:
                if not self._agrees_in(chunk, other):
                    return chunk.name
        return None

    def differs_only_in_partial_sums(self, other: Config) -> bool:
        """Whether each output that differs is in the kernel's `reset_to_zero`, and has the same total.

        Some kernels, such as Liger's DyT, leave one partial sum for each block, so their output depends on the tiling.
        A kernel that put its sums in the wrong places would look just the same.
        """
        with self._trials.launched(other):
            return all(self._agrees_in(chunk, other) or self._has_same_total(chunk) for chunk in self._after)

    def writes_less_than(self, other: Config) -> bool:
        """Whether `other` writes all the elements that this config does, and more."""
        other_writes_more = False
        with self._trials.launched(other):
            for chunk, before in self._before.items():
                ours = _written_elements(self._after[chunk], before)
                theirs = _written_elements(chunk.live, before)
                if (ours & ~theirs).any():
                    return False
                if not other_writes_more:
                    other_writes_more = bool((theirs & ~ours).any())
        return other_writes_more

    def evidence(self) -> Evidence:
        """How much it shows if another config agrees with this result. The arguments must have been put back."""
        trials = self._trials
        # For each output that the launch changed, whether it holds more than a constant.
        varies: dict[str, bool] = {}
        for chunk, before in self._before.items():
            after = self._after[chunk]
            if after is not before and not varies.get(chunk.name):
                varies[chunk.name] = agreement.varies(after, before)

        if varies and not trials.read:  # The kernel reads no tensor, so no other call could have better inputs.
            return Evidence.FULL
        inputs = [trials.tensors[name] for name in trials.read - varies.keys()]
        return agreement.evidence_of(varies.values(), inputs)

    def _agrees_in(self, chunk: SavedChunk, other: Config) -> bool:
        """Whether a chunk, which `other` has just written, matches this result."""
        trials = self._trials
        accesses = [trials.prepare(self.config), trials.prepare(other)]

        # The tolerance is that of the coarsest float type in the arguments or in either config's code.
        roundings = [agreement.rounding_of(tensor.dtype) for tensor in trials.tensors.values()]
        roundings += [each.rounding for each in accesses]
        # An integer output that is also read is a count or an index. It must be exact, whatever else the kernel rounds.
        is_rounded = any(each.rounds_to_integers for each in accesses) and not trials.is_read(chunk.name)

        expected = self._after[chunk]
        return agreement.agree(chunk.live, expected, self._before[chunk], max(roundings), is_rounded)

    def _has_same_total(self, chunk: SavedChunk) -> bool:
        after = self._after[chunk]
        if chunk.name not in self._trials.call.tuner.reset_to_zero or not after.is_floating_point():
            return False

        actual = chunk.live.double()
        expected = after.double()
        rounding = agreement.rounding_of(after.dtype)
        norm = float(expected.nan_to_num(0, 0, 0).norm())
        return torch.allclose(actual.sum(), expected.sum(), rtol=rounding, atol=rounding * norm)


def _written_elements(after: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """A mask of where a launch wrote. Zeros do not count, because a hook may have cleared the output."""
    return agreement.changed(after, before) & (as_signed(after) != 0)
