"""Copies of some of a call's tensors, from which they are put back after each trial.

Trials run on the tensors themselves, so aliases, descriptors and addresses held in other tensors all stay true. Only a
tensor's own elements are put back: the rest of its storage may be another thread's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from tkernels.core.arguments import span
from tkernels.core.measuring.agreement import as_real, is_constant, same_bits

# Memory is compared and put back in pieces. That bounds the scratch memory, and spares most of a large cache.
_PIECE_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Piece:
    """Some elements of the argument `name`, and what they held before."""

    name: str
    live: torch.Tensor
    saved: torch.Tensor

    @cached_property
    def is_filled(self) -> bool:
        return is_constant(self.saved)

    def is_changed(self) -> bool:
        try:
            return not same_bits(self.live, self.saved)
        except torch.OutOfMemoryError:  # Comparing needs a little memory, and copying back needs none.
            return True

    def restore(self) -> None:
        self.live.copy_(self.saved)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the stretches of memory overlap in which two tensors lie."""
    start = max(first.data_ptr(), second.data_ptr())
    end = min(first.data_ptr() + span(first), second.data_ptr() + span(second))
    return first.device == second.device and start < end


def _laid_out(storage: torch.UntypedStorage, start: int, like: torch.Tensor) -> torch.Tensor:
    """The elements of `like` from the byte `start` of a storage: each once, in the order of memory, as real numbers.

    It is a tensor of its own, so that autograd does not see the argument as modified.
    """
    dims = sorted(((step, size) for step, size in zip(like.stride(), like.shape, strict=True) if step), reverse=True)
    is_packed = "float4" in str(like.dtype)  # torch cannot compute with these.
    tensor = torch.empty(0, dtype=torch.uint8 if is_packed else like.dtype, device=like.device)
    tensor.set_(storage, start // like.itemsize, [size for _, size in dims] or [1], [step for step, _ in dims] or [1])
    return as_real(tensor)


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _pieces(name: str, live: torch.Tensor, saved: torch.Tensor) -> Iterator[Piece]:
    if live.nbytes <= _PIECE_BYTES:
        yield Piece(name, live, saved)
    elif len(live) == 1:
        yield from _pieces(name, live[0], saved[0])
    else:
        rows = max(_PIECE_BYTES // live[0].nbytes, 1)
        for parts in zip(live.split(rows), saved.split(rows), strict=True):
            yield from _pieces(name, *parts)


def _overlapping_groups(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    def storage_of(tensor: torch.Tensor) -> tuple[str, int]:
        return str(tensor.device), tensor.untyped_storage().data_ptr()

    group: dict[str, torch.Tensor] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: (storage_of(item[1]), _start(item[1]))):
        if group and not any(
            storage_of(tensor) == storage_of(each) and overlap(tensor, each) for each in group.values()
        ):
            yield group
            group = {}
        group[name] = tensor
    if group:
        yield group


def _copied(group: Mapping[str, torch.Tensor]) -> Iterator[Piece]:
    """Each tensor by itself, or the whole stretch that they lie in, whichever is less."""
    first = next(iter(group.values()))
    storage = first.untyped_storage()
    live = {name: _laid_out(storage, _start(tensor), tensor) for name, tensor in group.items()}
    low = _start(first) - _start(first) % max(tensor.itemsize for tensor in group.values())
    high = max(_start(tensor) + span(tensor) for tensor in group.values())
    if sum(each.nbytes for each in live.values()) <= high - low:
        saved = {name: each.clone() for name, each in live.items()}
    else:
        stretch = torch.empty(0, dtype=torch.uint8, device=first.device).set_(storage, low, (high - low,), (1,)).clone()
        saved = {name: _laid_out(stretch.untyped_storage(), _start(each) - low, each) for name, each in group.items()}
    for name in group:
        yield from _pieces(name, live[name], saved[name])


class Snapshot:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.arguments: list[Piece] = []
        self._names: set[str] = set()
        self.add(tensors)

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy those that are not copied yet."""
        new = {name: tensor for name, tensor in tensors.items() if name not in self._names and tensor.numel()}
        for group in _overlapping_groups(new):
            self.arguments += list(_copied(group))
            self._names.update(group)

    def restore(self) -> None:
        # Where two overlap, the earlier copy holds the program's own values.
        for piece in reversed(self.arguments):
            if piece.is_changed():
                piece.restore()
