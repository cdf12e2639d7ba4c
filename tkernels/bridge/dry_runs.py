"""What an op's reference would do with a call, found by running it on fake tensors."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from tkernels.core.arguments import map_tensors, tensors_in
from tkernels.core.context import call_nested
from tkernels.core.inference import listed
from tkernels.core.private import torch_internals
from tkernels.core.spec import Spec

_MOST_REMEMBERED = 256


def _kind_of(arg: Any) -> Any:
    """All about an argument that can change the dtypes of a result."""
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.ndim == 0
    if isinstance(arg, (list, tuple)):
        return tuple(map(_kind_of, arg))
    return arg if isinstance(arg, (bool, str, torch.dtype)) else type(arg)


def _dtypes_of(outputs: Any) -> Any:
    dtypes = tuple([each.dtype for each in listed(outputs)])
    return dtypes if outputs is None or isinstance(outputs, (tuple, list)) else dtypes[0]


def cast_floats(args: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
    """As autocast casts: float64 is left alone."""
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x, args)


class _NoticingRandomness(torch_internals.TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            # Attention has this tag even when it drops nothing.
            self.has_drawn |= torch_internals.named_arguments(func, args, kwargs or {}).get("dropout_p") != 0
        return func(*args, **(kwargs or {}))


class DryRuns:
    def __init__(self, op: Spec) -> None:
        self._op = op
        self._known: dict[tuple[Any, ...], Any] = {}

    def _remembered(self, question: Any, args: Sequence[Any], answer: Callable[[], Any]) -> Any:
        identity = (question, _kind_of(args))
        if identity not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[identity] = found = answer()
            return found
        return self._known[identity]

    def _reference_dtypes(self, args: Sequence[Any], autocast: bool, cast: torch.dtype | None = None) -> Any:
        with (
            torch_internals.fake_tensors_only() as fake,
            nullcontext() if autocast else torch_internals.without_autocast(),
        ):
            fakes = map_tensors(fake, args)
            return _dtypes_of(call_nested(self._op.reference, *(fakes if cast is None else cast_floats(fakes, cast))))

    def output_dtypes(self, args: Sequence[Any]) -> Any:
        """The dtype of the op's one output, or a tuple of them."""
        if not self._op.infers_meta:
            return _dtypes_of(self._op.meta(*args))
        return self._remembered("dtypes", args, lambda: self._reference_dtypes(args, autocast=False))

    def is_random(self, args: Sequence[Any]) -> bool:
        """Whether the reference draws from torch's generators. It is not remembered, as a scalar may decide that."""
        noticing = _NoticingRandomness()  # type: ignore[no-untyped-call]
        # A reference that needs data stops early, and is judged by what it did until then.
        with suppress(Exception), torch_internals.fake_tensors_only() as fake:
            fakes = map_tensors(fake, args)
            with noticing:
                call_nested(self._op.reference, *fakes)
        return noticing.has_drawn

    def under_autocast(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """The arguments, cast so that the op gives the dtypes that its reference would give under autocast.

        It returns None if no single cast does that.
        """
        floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
        device = floats[0].device.type if floats else None
        if self._op.mutated or device is None or not torch.amp.is_autocast_available(device):
            return args
        if not torch.is_autocast_enabled(device):
            return args
        lower = torch.get_autocast_dtype(device)
        casts = self._remembered((device, lower), args, lambda: self._casts_like_autocast(args, lower))
        return None if not casts else args if casts[0] is None else cast_floats(args, casts[0])

    def _casts_like_autocast(self, args: Sequence[Any], lower: torch.dtype) -> list[torch.dtype | None]:
        """The casts that would do, best first. None stands for casting nothing."""

        def dtypes(autocast: bool, cast: torch.dtype | None = None) -> Any:
            try:
                return self._reference_dtypes(args, autocast, cast)
            except Exception:  # The reference needs data, or refuses these dtypes. The real call will say if it must.
                return None

        wanted = dtypes(autocast=True)
        if wanted is None or dtypes(autocast=False) == wanted:
            return [None]
        return [cast for cast in (lower, torch.float32) if dtypes(False, cast) == wanted]
