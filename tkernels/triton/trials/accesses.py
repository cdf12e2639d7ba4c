"""Finds which arguments a compiled kernel reads and writes, and how it rounds, from its Triton IR."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tkernels.core.measuring import agreement
from tkernels.core.private import ir_analysis, triton_internals

_STORES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_ATOMICS = {"tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce"}
# A float can become an integer by a cast, in libdevice, or in inline assembly.
_ROUNDS_TO_INTEGERS = re.compile(r"arith\.fpto[su]i|tt\.(extern_elementwise|elementwise_inline_asm) .*-> .*[x<]i\d")
_FLOAT_TYPE = re.compile(r"(?<=[ x<])(?:tf32|bf16|f16|f32|f8)(?=E\d|x\d|\b)")


@dataclass(frozen=True)
class Accesses:
    """What one config of a kernel does to its arguments. The defaults are for a kernel that has no IR."""

    # The names of the arguments. None means that it is not known, so any argument may be written or read.
    written: frozenset[str] | None = None
    read: frozenset[str] | None = None
    # Whether it writes to an address that it has loaded or computed. That memory may belong to no argument at all.
    writes_through_addresses: bool = False
    # The relative error that rounding may cause, by the coarsest float type in its code.
    rounding: float = 0.0
    rounds_to_integers: bool = False
    is_compiled: bool = False


class _PointerUse(NamedTuple):
    written: frozenset[str] | None
    read: frozenset[str] | None
    writes_through_addresses: bool


@dataclass(frozen=True)
class _IrFile:
    """Files with the same text are equal. Configs that differ only in compiler options have such files."""

    digest: bytes
    path: str = field(compare=False)


def accesses_of(compiled: Any) -> Accesses:
    """Analyse one of Triton's compiled kernels."""
    path = triton_internals.ir_file(compiled)
    if path is None:
        return Accesses()
    file = _IrFile(hashlib.sha256(Path(path).read_bytes()).digest(), path)
    return _analyse(file, tuple(triton_internals.pointer_parameters(compiled)))


@lru_cache(maxsize=1024)
def _analyse(file: _IrFile, pointer_names: tuple[str, ...]) -> Accesses:
    text = Path(file.path).read_text(encoding="utf-8")
    try:
        use = _follow_pointers(file.path, pointer_names)
    except Exception:  # torch's analysis refuses what it cannot follow, such as assembly with side effects.
        use = _PointerUse(written=None, read=None, writes_through_addresses="tt.int_to_ptr" in text)

    return Accesses(
        written=use.written,
        read=use.read,
        writes_through_addresses=use.writes_through_addresses,
        rounding=max((agreement.ROUNDING[name] for name in _FLOAT_TYPE.findall(text)), default=0.0),
        rounds_to_integers=_ROUNDS_TO_INTEGERS.search(text) is not None,
        is_compiled=True,
    )


def _follow_pointers(path: str, pointer_names: tuple[str, ...]) -> _PointerUse:
    """Trace each load and store back to the parameters from which its address comes."""
    with triton_internals.parsed_ir(path) as (module, kernel, parameter_types):
        flow = ir_analysis.PointerFlow(module, kernel, len(parameter_types))
    positions = [at for at, kind in enumerate(parameter_types) if kind.startswith(("*", "!tt.tensordesc"))]
    name_at = dict(zip(positions, pointer_names, strict=True))

    stored, stores_elsewhere = flow.sources(_STORES | _ATOMICS)
    loaded, loads_elsewhere = flow.sources(_LOADS | _ATOMICS)
    written = frozenset(name_at[at] for at in stored if at in name_at)
    read = None if loads_elsewhere else frozenset(name_at[at] for at in loaded if at in name_at)
    return _PointerUse(written, read, writes_through_addresses=stores_elsewhere)
