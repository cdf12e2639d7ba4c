"""A list of the `ShardedEmbedding`s in this process.

It has two uses. The hooks in `guards.py` and `optimizers.py` ask it which parameters are shards. And it gives each
table an identity on which the ranks agree, so that they notice if they call different tables of the same shape.
"""

import gc
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from tkernels.distributed.reports import digest_of


class Family(NamedTuple):
    """What a table looks like from outside. Tables of one family are told apart only by their order of creation."""

    ranks: tuple[int, ...]
    rows: int
    width: int
    keys: tuple[str, ...]  # The paths under which other modules hold the table. A checkpoint pairs shards by these too.


@dataclass
class Registration:
    """What the registry keeps for one table."""

    mesh: DeviceMesh
    family: Family
    number: int  # Its place in its family, in the order of creation.
    was_called: bool = False

    def identity(self) -> int:
        """A number that is equal on the ranks that hold shards of the same table."""
        # Python's own `hash` of a string differs between processes.
        return digest_of(repr((self.family.keys, self.number)).encode())


tables: WeakKeyDictionary[Module, Registration] = WeakKeyDictionary()
_next_number: Counter[Family] = Counter()


def add(table: Module, mesh: DeviceMesh, family: Family) -> None:
    """Register a table as the newest of its family. This replaces any earlier registration of it."""
    tables[table] = Registration(mesh, family, number=_next_number[family])
    _next_number[family] += 1


def shards() -> dict[Tensor, Registration]:
    """The weight of each table. It is not cached, as `to_empty` and `load_state_dict(assign=True)` replace weights."""
    found: dict[Tensor, Registration] = {}
    for table, registration in list(tables.items()):
        for name, parameter in table.named_parameters(recurse=False):
            if name == "weight":  # A subclass may have other parameters, which are not sharded.
                found[parameter] = registration
    return found


def renumber(family: Family) -> None:
    """Number a family's tables from 0 again, which closes the gaps that dropped tables have left."""
    gc.collect()  # Otherwise the ranks would differ in which of the dropped tables are still here.
    members = [registration for registration in tables.values() if registration.family == family]
    members.sort(key=lambda registration: registration.number)
    for number, registration in enumerate(members):
        registration.number = number
    _next_number[family] = len(members)
