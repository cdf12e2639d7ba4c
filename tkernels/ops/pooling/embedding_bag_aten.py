"""The overrides of aten's two `embedding_bag` ops, by which `tkernels.enable()` sends torch's calls to our kernel.

They run below autograd, so the backward pass is torch's own. It reads three outputs beside the result, which must
therefore be just what torch's kernel would have given.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels.bridge import Declined, current_backend
from tkernels.core.context import call_nested
from tkernels.core.dispatch import NOT_FOR_TORCH
from tkernels.core.inference import listed
from tkernels.core.private import torch_internals
from tkernels.core.routing import LAUNCH_BOUND, TRIVIAL_BYTES
from tkernels.ops.pooling.bag_lookup import Lookup, bytes_moved
from tkernels.ops.pooling.embedding_bag import embedding_bag_op
from tkernels.ops.pooling.in_torch import MODES


def _for_inference(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """`aten::_embedding_bag_forward_only`, which torch calls when no gradient is needed."""
    lookup = _lookup_of(*args, **kwargs)
    if current_backend() == "auto" and bytes_moved(*lookup) < TRIVIAL_BYTES:
        embedding_bag_op.kernels.decline(lookup, LAUNCH_BOUND)
    return _outputs(lookup, for_training=False)


def _for_training(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """`aten::_embedding_bag`, whose outputs torch saves for its backward pass."""
    lookup = _lookup_of(*args, **kwargs)
    if current_backend() != "triton":
        reason = "what torch's backward needs would take more launches than torch's one"
        embedding_bag_op.kernels.decline(lookup, reason)
    if torch_internals.has_saved_tensor_hooks():
        raise Declined("a checkpoint may recompute the call with torch's kernel, whose saved outputs differ")
    outputs = _outputs(lookup, for_training=True)

    # torch's backward would give a gradient to the indices after the last offset, although they lie in no bag.
    uses_all_indices = lookup.closed_offsets()[-1] == len(lookup.index)
    try:
        torch_internals.assert_on_device(uses_all_indices, "the last offset must be the number of indices")
    except RuntimeError as error:
        error.add_note(NOT_FOR_TORCH)
        raise
    return outputs


def _lookup_of(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Lookup:
    """Turn aten's arguments into our op's."""
    if indices.ndim != 1 or indices.dtype != offsets.dtype:
        raise Declined("the indices are not a vector of the offsets' dtype")
    mode_name = list(MODES)[mode]
    padding = None if padding_idx < 0 else padding_idx
    return Lookup(weight, indices, offsets, mode_name, per_sample_weights, include_last_offset, padding)


# aten's outputs. torch's kernels for a CPU and for a GPU differ in which of them they leave empty or zero.


def _outputs(lookup: Lookup, *, for_training: bool) -> tuple[Tensor, ...]:
    """The result, and then aten's `offset2bag`, `bag_size` and `max_indices`."""
    result, *rest = listed(embedding_bag_op.serve(*lookup))
    offset2bag = _offset2bag(lookup)
    bag_size = _bag_size(lookup, for_training=for_training)

    is_cpu = lookup.table.is_cpu
    if lookup.mode == "max":
        winners = rest[0]
        max_indices = winners.clamp(min=0) if is_cpu else winners
    else:
        max_indices = bag_size.clone() if is_cpu else bag_size.new_empty(0)
    return result, offset2bag, bag_size, max_indices


def _offset2bag(lookup: Lookup) -> Tensor:
    """The bag of each index."""
    index = lookup.index
    if lookup.table.is_cpu and _takes_torchs_fast_sum(lookup):
        return index.new_empty(0)

    positions = torch.arange(index.shape[0], dtype=index.dtype, device=index.device)
    is_int32 = index.dtype == torch.int32
    bags: Tensor = call_nested(
        lambda: torch.searchsorted(lookup.offsets[1:].contiguous(), positions, right=True, out_int32=is_int32)
    )
    return bags


def _takes_torchs_fast_sum(lookup: Lookup) -> bool:
    """Whether torch's CPU kernel would add these rows up without working out the bag of each index."""
    table, weights = lookup.table, lookup.weights
    is_dense = table.stride(1) == 1 and (weights is None or weights.stride(0) == 1)
    return lookup.mode == "sum" and lookup.padding is None and table.dtype != torch.float64 and is_dense


def _bag_size(lookup: Lookup, *, for_training: bool) -> Tensor:
    is_cpu = lookup.table.is_cpu
    if is_cpu and lookup.mode == "sum":
        return lookup.offsets.new_zeros(lookup.bags if for_training else lookup.offsets.shape[0])
    if not is_cpu and lookup.has_last_offset:  # A GPU gives one size for each offset.
        return torch.nn.functional.pad(lookup.bag_sizes(), (0, 1))
    return lookup.bag_sizes()


# The declaration


def _call_with_op_arguments(override: Any, *args: Any) -> Any:
    """How `check` calls an override, given the op's arguments."""
    table, index, offsets, mode, weights, has_last_offset, _ = args
    scale_grad_by_freq = sparse = False
    return override(table, index, offsets, scale_grad_by_freq, MODES[mode], sparse, weights, has_last_offset)[0]


embedding_bag_op.serves(_for_inference, aten=["_embedding_bag_forward_only"], checked_as=_call_with_op_arguments)
embedding_bag_op.serves(_for_training, aten=["_embedding_bag"], checked_as=_call_with_op_arguments)
