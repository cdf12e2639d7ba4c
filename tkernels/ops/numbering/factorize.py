"""`tkernels.factorize`, which numbers ids in order of first appearance, and the op behind it.

The shapes of an op's outputs must not depend on the data. So the op gives `(codes, uniques, found)`, where `uniques`
is padded with zeros and `found` is the number of unique ids. The public function cuts the padding off.
"""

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
from tkernels.ops.numbering import by_sorting, numbering_kernels, on_cpu
from tkernels.ops.random_inputs import Draw, size_in
from tkernels.shapes import TensorMeta

Outputs = tuple[Tensor, Tensor, Tensor]


@bridge.traced_as_torch_op
def factorize(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`(codes, uniques)` with `uniques[codes] == ids` and `uniques` in order of first appearance. One host sync."""
    codes, uniques, found = factorize_op.dispatch((ids,))
    if type(found) is int:  # The CPU loop ran, and left no padding.
        return codes, uniques
    return codes, uniques[: int(found)]


# What the op computes


def _meta(ids: Tensor) -> tuple[TensorMeta, TensorMeta, TensorMeta]:
    codes, _ = shapes.factorize(ids)
    uniques = TensorMeta((ids.numel(),), ids.dtype)
    found = TensorMeta((), ids.dtype)
    return codes, uniques, found


def _reference(ids: Tensor) -> Outputs:
    _, codes, uniques, found = by_sorting.number(ids.new_empty(0), ids.reshape(-1))
    return codes.view(ids.shape), uniques, found


def _on_cpu(ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """Unlike the other routes, this gives `found` as an int, and no padding, which `factorize` would only cut off."""
    codes, uniques, found = on_cpu.factorize(ids)
    return codes, uniques.resize_(found), found


# The launch


def _launch(config: Config, out: Outputs, ids: Tensor) -> None:
    codes, uniques, found = out
    vector = ids if ids.ndim == 1 else temporary(ids.reshape(-1))
    # There are no counts, so `dst` is never written and any tensor will do.
    numbering_kernels.launch_numbering(config, [vector], codes=codes, dst=codes, uniques=uniques, found=found)


# Routing and tuning


def _key(ids: Tensor) -> Key:
    return {"dtype": dtype_name(ids.dtype), "ids": bucket(ids.numel())}


def _inputs(key: Key, device: torch.device, seed: int) -> tuple[Tensor]:
    """Random arguments that have this key, for tuning and checking."""
    return (random_ids(Draw(device, seed), size_in(key, "ids"), dtype_named(key["dtype"])),)


def random_ids(draw: Draw, count: int, dtype: torch.dtype) -> Tensor:
    """`count` ids from the dtype's whole range. About a third of them are repeats."""
    pool = draw.values((max(count, 1),), dtype)
    return pool[draw.indices((count,), count)]


def _bytes_moved(ids: Tensor) -> int:
    """The ids are read, and the codes and the padded uniques are written."""
    return 3 * ids.nbytes


def _swept_arguments(count: int, draw: Draw) -> tuple[Tensor]:
    pool = draw.values((count,), torch.int64)
    return (pool[draw.skewed_indices(count, count)],)


# The declaration


def as_op_outputs(uniques: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """A public function's `uniques` in the form that its op gives: padded with zeros to `length`, and their number."""
    padded = torch.nn.functional.pad(uniques, (0, length - len(uniques)))
    return padded, uniques.new_full((), len(uniques))


def _as_op(function: Any, ids: Tensor) -> Outputs:
    """How `check` calls `factorize`, so that it can compare the result with the op's."""
    codes, uniques = function(ids)
    return codes, *as_op_outputs(uniques, ids.numel())


factorize_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="factorize",
        meta=_meta,
        reference=_reference,
        cpu=_on_cpu,
        fusable=True,
        space=numbering_kernels.SPACE,
        default=numbering_kernels.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        examples=[{"dtype": "int64", "ids": 2**20}],
        sweep=[
            *sweeps.by_size(factorize, unit="skewed int64 ids", unit_bytes=16, arguments=_swept_arguments),
            # With so few ids, the call's fixed cost is most of its time.
            SweepPoint(
                name="factorize of 200 ids",
                shapes="200 skewed int64 ids",
                result_bytes=3200,
                function=factorize,
                arguments=partial(_swept_arguments, 200),
            ),
        ],
    ),
)
factorize_op.serves(
    factorize,
    checked_as=_as_op,
    torch_op=bridge.TorchOp("factorize(Tensor ids) -> (Tensor, Tensor)", rule=shapes.factorize, waits=True),
)
