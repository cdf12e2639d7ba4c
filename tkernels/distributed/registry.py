"""The sharded embeddings of this process, numbered so that the ranks can tell tables of equal shape apart."""

import gc
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module


class Family(NamedTuple):
    """Tables that only the order of their creation tells apart."""

    ranks: tuple[int, ...]
    rows: int
    width: int
    keys: tuple[str, ...]  # Under which other modules hold the table. A checkpoint pairs the shards by these too.


@dataclass
class Entry:
    mesh: DeviceMesh
    family: Family
    number: int
    was_called: bool = False

    def identity(self) -> int:
        """Equal on the ranks that hold parts of one table. Python's own hash of a string differs between processes."""
        digest = hashlib.blake2b(repr((self.family.keys, self.number)).encode(), digest_size=7).digest()
        return int.from_bytes(digest, "little")


tables: WeakKeyDictionary[Module, Entry] = WeakKeyDictionary()
_created: Counter[Family] = Counter()


def add(table: Module, mesh: DeviceMesh, family: Family) -> None:
    tables[table] = Entry(mesh, family, number=_created[family])
    _created[family] += 1


def shards() -> dict[Tensor, Entry]:
    """Each table's weight. It is not cached, as `to_empty` and `load_state_dict(assign=True)` replace a parameter."""
    return {
        parameter: entry
        for table, entry in list(tables.items())
        for name, parameter in table.named_parameters(recurse=False)
        if name == "weight"  # A subclass may have others, which are not sharded.
    }


def renumber(family: Family) -> None:
    """Number the family again, without the tables that have been dropped."""
    gc.collect()  # Otherwise the ranks would differ in which of them are still here.
    members = sorted((entry for entry in tables.values() if entry.family == family), key=lambda entry: entry.number)
    for number, entry in enumerate(members):
        entry.number = number
    _created[family] = len(members)
