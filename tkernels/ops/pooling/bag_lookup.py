"""The parts of the op behind `tkernels.embedding_bag`, on the bag kernel. `embedding_bag.py` declares it.

It differs from `gather_reduce` in following torch's rules: the last offset is optional, a padding row is skipped, and
`max` also returns the row of each maximum. The op has no gradient. Its callers provide one: the drop-in in
`embedding_bag.py` has its own, and the overrides in `embedding_bag_aten.py` leave it to torch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import shapes
from tkernels.core.context import call_nested
from tkernels.core.keys import Key, dtype_named
from tkernels.core.space import Config
from tkernels.ops.pooling import bag_kernel, random_bags
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import Bags
from tkernels.ops.pooling.in_torch import MODES
from tkernels.ops.random_inputs import Draw
from tkernels.shapes import TensorMeta


class Lookup(NamedTuple):
    """The op's arguments. `index` and `offsets` are vectors of one dtype."""

    table: Tensor
    index: Tensor  # type: ignore[assignment]
    offsets: Tensor
    mode: str
    weights: Tensor | None = None
    has_last_offset: bool = False  # Whether `offsets` also holds the end of the last bag.
    padding: int | None = None  # A row that is skipped. Unlike torch's `padding_idx`, it is never negative.

    @property
    def bags(self) -> int:
        return self.offsets.shape[0] - int(self.has_last_offset)

    def closed_offsets(self) -> Tensor:
        """The offsets, always with the end of the last bag."""
        if self.has_last_offset:
            return self.offsets
        return torch.nn.functional.pad(self.offsets, (0, 1), value=self.index.shape[0])

    def bag_sizes(self) -> Tensor:
        """The number of rows in each bag, not counting padding."""
        sizes: Tensor = call_nested(bag_offsets.bag_sizes, self.index, self.closed_offsets(), self.padding)
        return sizes


# What the op computes


def meta(*args: Any) -> Any:
    """The result. For `max` there is a second output: the row that each element comes from, or -1."""
    table, index, offsets, mode, weights, has_last_offset, padding = args
    result = shapes.embedding_bag(
        index,
        table,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=has_last_offset,
        padding_idx=padding,
    )
    if mode == "max":
        return result, TensorMeta(result.shape, index.dtype)
    return result


def reference(*args: Any) -> Any:
    lookup = Lookup(*args)
    index, weights, include_last_offset = made_safe_for_torch(
        lookup.index, lookup.offsets, lookup.weights, lookup.has_last_offset
    )
    result, _, _, winners = torch.embedding_bag(
        lookup.table,
        index,
        lookup.offsets,
        scale_grad_by_freq=False,
        mode=MODES[lookup.mode],
        sparse=False,
        per_sample_weights=weights,
        include_last_offset=include_last_offset,
        padding_idx=lookup.padding,
    )
    if include_last_offset != lookup.has_last_offset:
        result = result[:-1].clone()  # Drop the spare bag.
    if lookup.mode != "max":
        return result

    has_rows = lookup.bag_sizes()[:, None] > 0
    return result, torch.where(has_rows, winners[: lookup.bags], -1)


def made_safe_for_torch(
    index: Tensor, offsets: Tensor, weights: Any, has_last_offset: bool
) -> tuple[Tensor, Any, bool]:
    """Check the offsets, and return the `index`, `per_sample_weights` and `include_last_offset` to call torch with.

    torch trusts its offsets, and wants every index to lie in a bag. So the indices after the last offset are cut off.
    If finding them would mean waiting for the device, `include_last_offset` is turned off instead. They then form a
    spare bag, which the caller must drop from the result.
    """
    used = bag_offsets.check(offsets, index.shape[0], error=RuntimeError)
    has_bags = offsets.shape[0] > int(has_last_offset)
    if not has_bags:
        stop = 0
    elif not has_last_offset:  # The last bag ends with the index.
        return index, weights, has_last_offset
    elif used is None:  # The offsets could not be read.
        return index, weights, False
    elif used.stop == index.shape[0]:
        return index, weights, True
    else:
        stop = used.stop

    # Weights of a wrong type or shape are left as they are, for torch to refuse.
    if isinstance(weights, Tensor) and weights.shape == index.shape:
        weights = weights[:stop]
    return index[:stop], weights, has_last_offset


# The launch


def launch(
    config: Config,
    out: Any,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> None:
    if mode == "max":
        result, winners = out
        reduce = "first_max"
    else:
        result, winners = out, None
        reduce = mode
    bags = Bags(table, index, offsets, padding=padding)
    bag_kernel.launch_bags(config, result, [bags], reduce, weights=weights, winners=winners, starts_at_zero=True)


# Routing and tuning


def key_of_call(*args: Any) -> Key:
    lookup = Lookup(*args)
    return random_bags.key_of(
        [lookup.table], picks=lookup.index.shape[0], bags=lookup.bags, reduce=lookup.mode, weights=lookup.weights
    )


def inputs(key: Key, device: torch.device, seed: int) -> Lookup:
    """Random arguments that have this key, for tuning and checking."""
    table, index, offsets, mode, weights = random_bags.bags_for(key, Draw(device, seed), dtype_named(key["dtype"]))
    return Lookup(table, index, offsets[:-1], mode, weights)


def bytes_moved(*args: Any) -> int:
    lookup = Lookup(*args)
    table, index, offsets, mode, weights, *_ = lookup
    bytes_per_element = table.itemsize + index.itemsize if mode == "max" else table.itemsize
    written = lookup.bags * table.shape[1] * bytes_per_element
    return random_bags.bytes_read(table, index, offsets, weights) + written
