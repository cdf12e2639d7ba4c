"""A copy of a call's tensors, from which they are put back after each trial.

Trials run on the tensors themselves, so aliases, descriptors and addresses held in other tensors all stay true.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from tkernels.core.dtypes import as_signed
from tkernels.testing.untouched import span

# A kernel may be given the start of a buffer and reach the rest, so a view's whole storage is copied, up to this size.
_WHOLE_STORAGE_BYTES = 2**28
# Memory is compared and put back in pieces. That bounds the scratch memory, and spares most of a large cache.
_PIECE_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class Piece:
    """Some memory of the argument `name`, flat, and what it held before."""

    name: str
    live: torch.Tensor
    saved: torch.Tensor

    def restore(self) -> None:
        self.live.copy_(self.saved)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_signed(first), as_signed(second))


def _pieces(name: str, live: torch.Tensor, saved: torch.Tensor, dtype: torch.dtype) -> Iterator[Piece]:
    dtype = dtype.to_real()
    for start in range(0, len(live), _PIECE_BYTES):
        yield Piece(name, *(each[start : start + _PIECE_BYTES].view(dtype) for each in (live, saved)))


class Snapshot:
    """`arguments` covers each tensor from its first element to its last, in its own dtype."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.arguments: list[Piece] = []
        self._memory: list[Piece] = []
        copies = {}
        for name, tensor in tensors.items():
            storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
            end = start + span(tensor)
            low, high = (0, storage.nbytes()) if storage.nbytes() <= _WHOLE_STORAGE_BYTES else (start, end)
            place = (tensor.device, storage.data_ptr(), low, high)
            if place not in copies:
                # A tensor of its own, so that autograd does not see the argument as modified.
                live = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, low, (high - low,), (1,))
                copies[place] = live, live.clone()
                self._memory += _pieces(name, *copies[place], torch.uint8)
            live, saved = (each[start - low : end - low] for each in copies[place])
            self.arguments += _pieces(name, live, saved, tensor.dtype)

    def written(self) -> list[Piece]:
        try:
            return [piece for piece in self._memory if not same_bits(piece.live, piece.saved)]
        except torch.OutOfMemoryError:  # Comparing needs a little memory, and copying back needs none.
            return self._memory

    def restore(self) -> None:
        for piece in self.written():
            piece.restore()
