"""Running a launcher that is not declared `strided`. It may ignore strides, so it gets contiguous tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.inference import listed
from tkernels.core.keys import Key
from tkernels.core.space import Config
from tkernels.core.spec import Spec


def launch_on_contiguous(op: Spec, config: Config | None, out: Any, *args: Any) -> None:
    """Run the launcher on copies of the tensors that are not contiguous, and copy back what it writes."""
    if all(map(torch.Tensor.is_contiguous, tensors_in((out, args)))):
        op.launcher(config, out, *args)
        return
    dense_args = _made_contiguous(args)
    if not _accepts(op, dense_args):  # The op demands the layout that it was given, such as column-major.
        op.launcher(config, out, *args)
        return
    if config is not None:
        config = _config_for_copies(op, config, op.key(*args), op.key(*dense_args))

    # The shape rule may give an output another memory format, such as channels-last.
    dense_outputs = map_tensors(torch.Tensor.contiguous, listed(out))
    dense_out = dense_outputs[0] if isinstance(out, torch.Tensor) else dense_outputs or None
    op.launcher(config, dense_out, *dense_args)

    originals = [*listed(out), *op.written_by(args)]
    copies = [*dense_outputs, *op.written_by(dense_args)]
    for original, copy in zip(originals, copies, strict=True):
        if copy is not original:
            original.copy_(copy)


def _made_contiguous(args: Sequence[Any]) -> tuple[Any, ...]:
    """A view that is given twice gets one copy, so that a write through one name is seen through the other."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def contiguous(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous():
            return tensor
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in copies:
            copies[view] = tensor.contiguous()
        return copies[view]

    return map_tensors(contiguous, args)


def _accepts(op: Spec, args: Sequence[Any]) -> bool:
    if op.infers_meta:
        return True
    try:
        op.meta(*args)
    except (ValueError, TypeError, RuntimeError, AssertionError):
        return False
    return op.unsupported is None or op.unsupported(*args) is None


def _config_for_copies(op: Spec, config: Config, given_key: Key, copies_key: Key) -> Config:
    """`default` or `fits` may have chosen `config` for a layout that the launcher will not get."""
    if copies_key == given_key:
        return config
    default = op.default_for(copies_key)
    suits_copies = default == op.default_for(given_key) and (op.fits is None or op.fits(config, copies_key))
    return config if suits_copies else default
