"""Copies some of a call's tensors, so that they can be put back after each trial.

Trials run on the tensors themselves and not on the copies, so aliases, descriptors and addresses that other tensors
hold all stay valid. Only a tensor's own elements are put back, since another thread may use the rest of its storage.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from tkernels.core.arguments import span
from tkernels.core.measuring.agreement import as_real, is_constant, same_bits

# Memory is compared and put back in chunks. That bounds the scratch memory of a comparison. And where a kernel writes a
# small part of a large tensor, such as a KV cache, only the chunks that changed are put back.
_CHUNK_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class SavedChunk:
    """A part of one argument."""

    name: str
    live: torch.Tensor  # A view of the argument's own memory.
    saved: torch.Tensor  # What the program had put there.

    @cached_property
    def is_filled(self) -> bool:
        """Whether the program had filled the chunk with one value."""
        return is_constant(self.saved)

    def is_changed(self) -> bool:
        try:
            return not same_bits(self.live, self.saved)
        except torch.OutOfMemoryError:  # Comparing needs a little memory, and copying back needs none.
            return True

    def restore(self) -> None:
        self.live.copy_(self.saved)


class Snapshot:
    """The original contents of some arguments, by name."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.chunks: list[SavedChunk] = []
        self._names: set[str] = set()
        self.add(tensors)

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy those of the tensors that are not in the snapshot yet."""
        new = {name: tensor for name, tensor in tensors.items() if name not in self._names and tensor.numel()}
        for group in _overlapping_groups(new):
            self.chunks += _copy_group(group)
            self._names.update(group)

    def restore(self) -> None:
        # Where two chunks overlap, the one that was copied first holds the program's own values, so it goes last.
        for chunk in reversed(self.chunks):
            if chunk.is_changed():
                chunk.restore()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors' ranges of addresses overlap. A range runs from the first element to the last."""
    start = max(first.data_ptr(), second.data_ptr())
    end = min(first.data_ptr() + span(first), second.data_ptr() + span(second))
    return first.device == second.device and start < end


def _overlapping_groups(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Group the views of one storage that overlap. Each group is in the order of addresses."""
    by_address = sorted(tensors.items(), key=lambda item: (_storage_id(item[1]), _byte_offset(item[1])))
    group: dict[str, torch.Tensor] = {}
    for name, tensor in by_address:
        joins = any(_storage_id(tensor) == _storage_id(member) and overlap(tensor, member) for member in group.values())
        if group and not joins:
            yield group
            group = {}
        group[name] = tensor
    if group:
        yield group


def _copy_group(group: Mapping[str, torch.Tensor]) -> list[SavedChunk]:
    """Copy each view by itself, or else once copy the whole range of bytes in which they lie, whichever is smaller."""
    first = next(iter(group.values()))
    storage = first.untyped_storage()
    live = {name: _view_like(tensor, storage, _byte_offset(tensor)) for name, tensor in group.items()}

    # The range starts at a multiple of the widest element, so that every view is aligned in the copy too.
    widest = max(tensor.itemsize for tensor in group.values())
    start = _byte_offset(first) // widest * widest
    end = max(_byte_offset(tensor) + span(tensor) for tensor in group.values())

    if sum(view.nbytes for view in live.values()) <= end - start:
        saved = {name: view.clone() for name, view in live.items()}
    else:
        whole_range = torch.empty(0, dtype=torch.uint8, device=first.device).set_(storage, start, (end - start,), (1,))
        copy = whole_range.clone().untyped_storage()
        saved = {name: _view_like(tensor, copy, _byte_offset(tensor) - start) for name, tensor in group.items()}

    chunks: list[SavedChunk] = []
    for name in group:
        chunks += _split(name, live[name], saved[name])
    return chunks


def _view_like(tensor: torch.Tensor, storage: torch.UntypedStorage, byte_offset: int) -> torch.Tensor:
    """View a storage with the layout of `tensor`, but with each element once, in memory order, as real numbers.

    The view is a tensor of its own, so that writing to it does not make autograd see the argument as modified.
    """
    # A stride of 0 only repeats elements.
    dims = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride]
    dims.sort(reverse=True)
    sizes = [size for _, size in dims] or [1]
    strides = [stride for stride, _ in dims] or [1]

    is_packed = "float4" in str(tensor.dtype)  # torch cannot compute with these.
    view = torch.empty(0, dtype=torch.uint8 if is_packed else tensor.dtype, device=tensor.device)
    view.set_(storage, byte_offset // tensor.itemsize, sizes, strides)
    return as_real(view)


def _split(name: str, live: torch.Tensor, saved: torch.Tensor) -> Iterator[SavedChunk]:
    """Split along the outer dimensions, until no chunk is larger than `_CHUNK_BYTES`."""
    if live.nbytes <= _CHUNK_BYTES:
        yield SavedChunk(name, live, saved)
    elif len(live) == 1:
        yield from _split(name, live[0], saved[0])
    else:
        rows = max(_CHUNK_BYTES // live[0].nbytes, 1)
        for live_rows, saved_rows in zip(live.split(rows), saved.split(rows), strict=True):
            yield from _split(name, live_rows, saved_rows)


def _storage_id(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
