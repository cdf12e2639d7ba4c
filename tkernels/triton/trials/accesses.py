"""What a compiled kernel reads and writes, from torch's analysis of its Triton IR."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tkernels.core.measuring import agreement
from tkernels.core.private import ir_analysis, triton_internals

_STORES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_ATOMICS = {"tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce"}
# How a float can become an integer: by a cast, in libdevice, or in assembly.
_ROUNDS_TO_INTEGERS = re.compile(r"arith\.fpto[su]i|tt\.(extern_elementwise|elementwise_inline_asm) .*-> .*[x<]i\d")
_FLOAT_TYPE = re.compile(r"(?<=[ x<])(?:tf32|bf16|f16|f32|f8)(?=E\d|x\d|\b)")


@dataclass(frozen=True)
class Accesses:
    """`written` and `read` name arguments. Each is None where any argument may be, as for an interpreted kernel."""

    written: frozenset[str] | None = None
    read: frozenset[str] | None = None
    # Whether it writes where an address leads that it has loaded or computed, which may be in no argument at all.
    writes_through_addresses: bool = False
    # The share of a value that rounding may cost, by the coarsest type in its code.
    rounding: float = 0.0
    rounds_to_integers: bool = False
    is_compiled: bool = False


def accesses_of(compiled: Any) -> Accesses:
    path = triton_internals.ir_file(compiled)
    return Accesses() if path is None else _analysed(path, tuple(triton_internals.pointer_parameters(compiled)))


@lru_cache(maxsize=1024)
def _analysed(path: str, names: tuple[str, ...]) -> Accesses:
    text = Path(path).read_text(encoding="utf-8")
    try:
        with triton_internals.parsed_ir(path) as (module, kernel, types):
            flow = ir_analysis.PointerFlow(module, kernel, len(types))
        places = [at for at, kind in enumerate(types) if kind.startswith(("*", "!tt.tensordesc"))]
        name_at = dict(zip(places, names, strict=True))
        (stored, stores_elsewhere), (loaded, loads_elsewhere) = (
            flow.sources(_STORES | _ATOMICS),
            flow.sources(_LOADS | _ATOMICS),
        )
        written: frozenset[str] | None = frozenset(name_at[at] for at in stored if at in name_at)
        read = None if loads_elsewhere else frozenset(name_at[at] for at in loaded if at in name_at)
    except Exception:  # torch refuses what it cannot follow, such as assembly with side effects.
        written, read, stores_elsewhere = None, None, "tt.int_to_ptr" in text
    return Accesses(
        written=written,
        read=read,
        writes_through_addresses=stores_elsewhere,
        rounding=max((agreement.ROUNDING[name] for name in _FLOAT_TYPE.findall(text)), default=0.0),
        rounds_to_integers=_ROUNDS_TO_INTEGERS.search(text) is not None,
        is_compiled=True,
    )
