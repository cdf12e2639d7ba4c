"""Each id's number in order of first appearance: `(codes, uniques padded with zeros, how many are unique)`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.core.declaration import SweepPoint
from tkernels.core.keys import Key, bucket, dtype_name, dtype_named
from tkernels.core.space import Config
from tkernels.language.launching import temporary
from tkernels.ops import sweeps
from tkernels.ops.numbering import by_sorting, numbering_kernels
from tkernels.ops.numbering import on_cpu as cpu
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.shapes import TensorMeta

Outputs = tuple[Tensor, Tensor, Tensor]


def _meta(ids: Tensor) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    codes, _ = shapes.factorize(ids)
    return codes, TensorMeta((ids.numel(),), ids.dtype), TensorMeta((), ids.dtype)


def _reference(ids: Tensor) -> Outputs:
    _, codes, uniques, found = by_sorting.number(ids.new_empty(0), ids.reshape(-1))
    return codes.view(ids.shape), uniques, found


def _on_cpu(ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """Without the padding, which `factorize` would only cut off."""
    codes, uniques, found = cpu.factorize(ids)
    return codes, uniques.resize_(found), found


def padded(uniques: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """As the ops give them, for `check`."""
    return torch.nn.functional.pad(uniques, (0, length - len(uniques))), uniques.new_full((), len(uniques))


def random_ids(draw: Draw, count: int, dtype: torch.dtype) -> Tensor:
    """Ids from the dtype's whole range, about a third of them repeats."""
    return draw.values((max(count, 1),), dtype)[draw.indices((count,), count)]


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor]:
    return (random_ids(Draw(device, seed), size_in(key, "ids"), dtype_named(key["dtype"])),)


def _launch(config: Config, out: Outputs, ids: Tensor) -> None:
    codes, uniques, found = out
    vector = ids if ids.ndim == 1 else temporary(ids.reshape(-1))
    numbering_kernels.launch_numbering(config, (codes, codes, uniques, found), [vector])


def _as_op(function: Any, ids: Tensor) -> Outputs:
    codes, uniques = function(ids)
    return codes, *padded(uniques, ids.numel())


@bridge.traced_as_torch_op
def factorize(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`(codes, uniques)` with `uniques[codes] == ids` and `uniques` in order of first appearance. One host sync."""
    codes, uniques, found = factorize_op.dispatch((ids,))
    return codes, uniques if type(found) is int else uniques[: int(found)]


def _skewed_ids(n: int, draw: Draw) -> tuple[Tensor]:
    return (draw.values((n,), torch.int64)[draw.skewed_indices(n, n)],)


factorize_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="factorize",
        fusable=True,
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=lambda ids: {"dtype": dtype_name(ids.dtype), "ids": bucket(ids.numel())},
        inputs=_inputs,
        bytes_moved=lambda ids: 3 * ids.nbytes,
        examples=[{"dtype": "int64", "ids": 2**20}],
        sweep=[
            *sweeps.by_size(factorize, "skewed int64 ids", 16, _skewed_ids),
            # So few that the call's fixed cost is most of its time.
            SweepPoint("factorize of 200 ids", "200 skewed int64 ids", 3200, factorize, partial(_skewed_ids, 200)),
        ],
    ),
)
factorize_op.serves(
    factorize,
    torch_op=bridge.TorchOp("factorize(Tensor ids) -> (Tensor, Tensor)", rule=shapes.factorize, waits=True),
    checked_as=_as_op,
)
