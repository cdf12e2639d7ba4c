"""The shape rules of the pooled gathers, which pick rows of a table and reduce each group of them to one row.

Such a group is called a *bag*. The vector `offsets` says where in the index each bag begins.
"""

import torch

from tkernels.shapes.gathers import require_padding_within
from tkernels.shapes.sizes import is_unknown, merge, require, require_index, require_rank, require_tensor
from tkernels.shapes.symbolic import is_certain
from tkernels.shapes.tensor_meta import Shaped, TensorMeta

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REDUCTIONS = ("sum", "mean", "max")


# Our own ops


def gather_reduce(
    input: Shaped, index: Shaped, offsets: Shaped, reduce: str = "sum", *, weights: Shaped | None = None
) -> TensorMeta:
    """The shape rule of `tkernels.gather_reduce`."""
    require_tensor("offsets", offsets)
    bags = count_bags(input, index, offsets, names=("input", "index", "offsets"))
    require_reduce(reduce)
    if weights is not None:
        if reduce != "sum":
            raise ValueError(f"weights go with reduce='sum' only, not with {reduce!r}")
        _require_floats("weights", weights, rank=1)
        _require_entry_for_each_index("weights", weights, index)
    return TensorMeta((bags, input.shape[1]), input.dtype)


def gather_backward(
    grad: Shaped, index: Shaped, rows: int, sources: Shaped | None = None, weights: Shaped | None = None
) -> TensorMeta:
    """The shape rule of the op `gather_backward`, which adds up the gradient of a table that has `rows` rows."""
    _require_floats("grad", grad, rank=2)
    _require_index_vector("index", index)
    if sources is None:
        _require_entry_for_each_index("grad", grad, index)
    else:
        _require_index_vector("sources", sources)
        _require_entry_for_each_index("sources", sources, index)
    if weights is not None:
        _require_floats("weights", weights, rank=1)
        _require_entry_for_each_index("weights", weights, index)
    return TensorMeta((rows, grad.shape[1]), grad.dtype)


def count_bags(table: Shaped, index: Shaped, offsets: Shaped | None, names: tuple[str, str, str]) -> int:
    """Check the three arguments that pool one table, and return the number of bags.

    Args:
        offsets: It ends with the end of the last bag, so it has one entry more than there are bags. With None, each
            index is a bag.
        names: What error messages call `table`, `index` and `offsets`.
    """
    table_name, index_name, offsets_name = names
    _require_floats(table_name, table, rank=2)
    _require_index_vector(index_name, index)

    has_no_rows = (table.shape[0] == 0) is True  # False for a symbolic size, which must not be guarded on.
    if has_no_rows and is_certain(index.shape[0] > 0):
        raise IndexError(f"index out of range: {table_name} has no rows")

    if offsets is None:
        return index.shape[0]
    _require_index_vector(offsets_name, offsets)
    length = offsets.shape[0]
    if is_unknown(length):
        return length
    require(
        length >= 1, ValueError, lambda: f"{offsets_name} must have one entry more than there are bags, but is empty"
    )
    return length - 1


def require_reduce(reduce: str) -> None:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be 'sum', 'mean' or 'max', not {reduce!r}")


def _require_floats(name: str, value: Shaped, rank: int) -> None:
    require_tensor(name, value)
    require_rank(name, value, rank)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")


def _require_index_vector(name: str, value: Shaped) -> None:
    require_index(name, value)
    require_rank(name, value, 1)


def _require_entry_for_each_index(name: str, value: Shaped, index: Shaped) -> None:
    def mismatch() -> str:
        return f"{name} must have one entry for each of the {index.shape[0]} indices, but has {value.shape[0]}"

    merge(value.shape[0], index.shape[0], ValueError, mismatch)


# torch's op


def embedding_bag(
    input: Shaped,
    weight: Shaped,
    offsets: Shaped | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Shaped | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> TensorMeta:
    """The shape rule of `tkernels.embedding_bag`. It raises the same exception types as torch."""
    # The shapes.
    require_tensor("input", input)
    require_tensor("weight", weight)
    if per_sample_weights is not None:
        _check_per_sample_shape(per_sample_weights, input)
    require_rank("weight", weight, 2)
    bags = _count_embedding_bags(input, offsets, include_last_offset)

    # The mode, and the options that depend on it.
    if not isinstance(mode, str) or mode not in _REDUCTIONS:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError("mode='max' takes neither scale_grad_by_freq nor sparse")
    if per_sample_weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights go with mode='sum' only, not with {mode!r}")

    # The dtypes.
    require_index("input", input, RuntimeError)
    if weight.dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"weight must be float16, bfloat16, float32 or float64, not {weight.dtype}")
    if per_sample_weights is not None and per_sample_weights.dtype != weight.dtype:
        raise RuntimeError(f"per_sample_weights must be {weight.dtype} like weight, not {per_sample_weights.dtype}")

    if padding_idx is not None:
        require_padding_within(padding_idx, weight.shape[0], RuntimeError)
    return TensorMeta((bags, weight.shape[1]), weight.dtype)


def _check_per_sample_shape(per_sample_weights: Shaped, input: Shaped) -> None:
    def mismatch() -> str:
        return f"per_sample_weights must have the shape of input, {tuple(input.shape)}"

    require_tensor("per_sample_weights", per_sample_weights)
    if per_sample_weights.ndim != input.ndim:
        raise ValueError(mismatch())
    for weights_size, input_size in zip(per_sample_weights.shape, input.shape, strict=True):
        merge(weights_size, input_size, ValueError, mismatch)


def _count_embedding_bags(input: Shaped, offsets: Shaped | None, include_last_offset: bool) -> int:
    if input.ndim == 2 and offsets is None:  # Each row of the input is a bag.
        require(input.shape[1] != 0, RuntimeError, lambda: "the bags of a 2-D input must not be empty")
        return input.shape[0]

    if input.ndim != 1 or offsets is None:
        raise ValueError("input must be 1-D with offsets, or 2-D without them")
    require_tensor("offsets", offsets)
    require_rank("offsets", offsets, 1)
    require_index("offsets", offsets, RuntimeError)

    length = offsets.shape[0]
    if is_unknown(length) or not include_last_offset:
        return length
    require(length >= 1, RuntimeError, lambda: "offsets must not be empty with include_last_offset")
    return length - 1
