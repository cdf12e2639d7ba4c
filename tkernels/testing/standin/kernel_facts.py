"""Reads facts about a compiled kernel, such as its registers and the widths of its loads, from its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class KernelFacts:
    """Facts about a compiled kernel. Instructions are counted as they stand in the code, not as often as they run.

    `loads` and `stores` map the width of an access to global memory, in bits, to the number of such instructions.
    """

    name: str
    target: str
    num_warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    loads: dict[int, int]
    stores: dict[int, int]
    atomics: int
    fences: int


_facts_by_hash: dict[str, KernelFacts] = {}


def facts_of(compiled: Any, target: str) -> KernelFacts:
    """The facts of a kernel that Triton has compiled for `target`."""
    if compiled.hash not in _facts_by_hash:
        read = _read_sass if "cubin" in compiled.asm else _read_amdgcn
        _facts_by_hash[compiled.hash] = KernelFacts(
            name=compiled.name,
            target=target,
            num_warps=compiled.metadata.num_warps,
            shared_bytes=compiled.metadata.shared,
            **read(compiled),
        )
    return _facts_by_hash[compiled.hash]


def _number_after(label: str, listing: str) -> int:
    found = re.search(rf"{label}:\s*(\d+)", listing)
    if found is None:
        raise RuntimeError(f"the compiler's output no longer reports {label}")
    return int(found[1])


# NVIDIA's machine code, which is called SASS

# An instruction's line has its address in a comment, perhaps a predicate, and then the opcode: `/*00a0*/ @!P0 LDG.E`.
_SASS_OPCODE = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)


def _read_sass(compiled: Any) -> dict[str, Any]:
    listing = _disassemble(compiled)
    opcodes = _SASS_OPCODE.findall(listing)
    return {
        "registers": _number_after("REG", listing),
        "spilled_bytes": _number_after("STACK", listing),
        "instructions": sum(opcode != "NOP" for opcode in opcodes),
        "loads": _sass_widths(opcodes, "LDG."),
        "stores": _sass_widths(opcodes, "STG."),
        "atomics": sum(opcode.startswith(("ATOMG", "RED.", "REDG")) for opcode in opcodes),
        "fences": sum(opcode.startswith(("MEMBAR", "CCTL", "ERRBAR")) for opcode in opcodes),
    }


def _disassemble(compiled: Any) -> str:
    from tkernels.testing.private.driver_internals import cuobjdump_path

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        # Standard error is captured too, because Triton 3.8's disassembler warns about the ELF format of every kernel.
        dump = subprocess.run([cuobjdump_path(), "-sass", "-res-usage", cubin], capture_output=True, text=True)
    if dump.returncode != 0:
        raise RuntimeError(f"cuobjdump could not read {compiled.name}: {dump.stderr.strip()}")
    return dump.stdout


def _sass_widths(opcodes: list[str], prefix: str) -> dict[int, int]:
    """Count the opcodes that have a prefix, by their width in bits. One that names no width accesses 32 bits."""
    widths: Counter[int] = Counter()
    for opcode in opcodes:
        if opcode.startswith(prefix):
            suffix = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
            widths[int(suffix[1]) if suffix else 32] += 1
    return dict(widths)


# AMD's machine code, which is called AMDGCN

_AMDGCN_OPCODE = re.compile(r"^\s+((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", re.MULTILINE)
# gfx9 names a width in units, as in `dwordx4`. gfx11 names it in bits, as in `b128`.
_AMDGCN_WIDTH = r"(?:[us]?(?P<unit>byte|short|dword)(?:x(?P<count>\d))?|[bui](?P<bits>\d+))"
_BITS_OF_UNIT = {"byte": 8, "short": 16, "dword": 32}


def _read_amdgcn(compiled: Any) -> dict[str, Any]:
    listing = compiled.asm["amdgcn"]
    opcodes = _AMDGCN_OPCODE.findall(listing)
    return {
        "registers": _number_after(r"\.vgpr_count", listing),
        "spilled_bytes": 4 * _number_after(r"\.vgpr_spill_count", listing),
        "instructions": len(opcodes),
        "loads": _amdgcn_widths(opcodes, "load"),
        "stores": _amdgcn_widths(opcodes, "store"),
        "atomics": sum("_atomic_" in opcode for opcode in opcodes),
        "fences": sum(opcode.startswith(("buffer_wbl2", "buffer_inv")) for opcode in opcodes),
    }


def _amdgcn_widths(opcodes: list[str], access: str) -> dict[int, int]:
    """Count the opcodes of an access, which is "load" or "store", by their width in bits."""
    pattern = re.compile(rf"(?:global|buffer|flat)_{access}_(?:d16_(?:hi_)?)?{_AMDGCN_WIDTH}")
    widths: Counter[int] = Counter()
    for opcode in opcodes:
        found = pattern.match(opcode)
        if found is None:
            continue
        if found["bits"]:
            widths[int(found["bits"])] += 1
        else:
            widths[_BITS_OF_UNIT[found["unit"]] * int(found["count"] or 1)] += 1
    return dict(widths)
