"""Each id's number in order of first appearance: `(codes, uniques padded with zeros, how many are unique)`."""

import torch
from torch import Tensor

from tkernels import shapes
from tkernels.bridge.declaring import op_behind_function
from tkernels.bridge.library import WAITS_FOR_DEVICE, lacks_data, register_function
from tkernels.core.dispatch import goes_straight_to_cpu
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.space import Config
from tkernels.language.launching import temporary
from tkernels.ops.numbering import by_sorting, numbering_kernels
from tkernels.ops.numbering import on_cpu as cpu
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.shapes import TensorMeta
from tkernels.shapes.graphs import check_ids

Outputs = tuple[Tensor, Tensor, Tensor]


def _meta(ids: Tensor) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    codes, _ = shapes.factorize(ids)
    return codes, TensorMeta((ids.numel(),), ids.dtype), TensorMeta((), ids.dtype)


def _reference(ids: Tensor) -> Outputs:
    _, codes, uniques, found = by_sorting.number(ids.new_empty(0), ids.reshape(-1))
    return codes.view(ids.shape), uniques, found


def _on_cpu(ids: Tensor) -> Outputs:
    codes, uniques, found = cpu.factorize(ids)
    return codes, *cpu.padded(uniques, found)


def random_ids(draw: Draw, count: int, dtype: torch.dtype) -> Tensor:
    """Ids from the dtype's whole range, about a third of them repeats."""
    return draw.values((max(count, 1),), dtype)[draw.indices((count,), count)]


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor]:
    return (random_ids(Draw(device, seed), size_in(key, "ids"), dtype_named(key["dtype"])),)


@op_behind_function(
    name="factorize",
    meta=_meta,
    reference=_reference,
    cpu=_on_cpu,
    space=numbering_kernels.SPACE,
    default=numbering_kernels.default_config,
    key=lambda ids: {"dtype": dtype_name(ids.dtype), "ids": bucket(ids.numel())},
    inputs=_inputs,
    bytes_moved=lambda ids: 3 * ids.nbytes,
    examples=[{"dtype": "int64", "ids": 2**20}],
)
def factorize_op(config: Config, out: Outputs, ids: Tensor) -> None:
    codes, uniques, found = out
    vector = ids if ids.ndim == 1 else temporary(ids.reshape(-1))
    numbering_kernels.launch_numbering(config, (codes, codes, uniques, found), [vector])


def _trimmed(ids: Tensor) -> tuple[Tensor, Tensor]:
    if goes_straight_to_cpu((ids,)):  # Dispatching and padding would cost more than a small batch's work.
        check_ids(ids)
        codes, uniques, count = cpu.factorize(ids)
        return codes, uniques.resize_(count)
    codes, uniques, found = factorize_op.dispatch((ids,))
    return codes, uniques[: int(found)]


_entry = register_function(
    "factorize(Tensor ids) -> (Tensor, Tensor)", _trimmed, shapes.factorize, tags=WAITS_FOR_DEVICE
)


def factorize(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`(codes, uniques)` with `uniques[codes] == ids` and `uniques` in order of first appearance. One host sync."""
    result: tuple[Tensor, Tensor] = _entry(ids) if lacks_data(ids) else _trimmed(ids)
    return result
