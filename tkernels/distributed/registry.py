"""The sharded embeddings of this process, numbered so that the ranks can tell tables of equal shape apart."""

import gc
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from tkernels.distributed.shards import ranks_of


class Entry(NamedTuple):
    mesh: DeviceMesh
    rows: int
    # Tables on other ranks or of other shapes cannot be confused, so each such family is numbered on its own.
    family: tuple[tuple[int, ...], int, int]
    number: int


tables: WeakKeyDictionary[Module, Entry] = WeakKeyDictionary()
_created: Counter[tuple[tuple[int, ...], int, int]] = Counter()


def add(table: Module, mesh: DeviceMesh, rows: int, width: int) -> None:
    family = ranks_of(mesh), rows, width
    tables[table] = Entry(mesh, rows, family, number=_created[family])
    _created[family] += 1


def renumber(table: Module) -> None:
    """Number the family of `table` again, without the tables that have been dropped."""
    gc.collect()  # Otherwise the ranks would differ in which of them are still here.
    family = tables[table].family
    members = [(each, entry) for each, entry in tables.items() if entry.family == family]
    for number, (each, entry) in enumerate(members):
        tables[each] = entry._replace(number=number)
    _created[family] = len(members)
