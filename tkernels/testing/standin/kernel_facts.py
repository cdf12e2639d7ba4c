"""What the compiler made of a kernel, read from its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class KernelFacts:
    """Static facts for one thread. `loads` and `stores` map an access width in bits to its count of instructions."""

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


_known: dict[str, KernelFacts] = {}


def facts_of(compiled: Any, target: str) -> KernelFacts:
    if compiled.hash not in _known:
        read = _read_sass if "cubin" in compiled.asm else _read_amdgcn
        _known[compiled.hash] = KernelFacts(
            name=compiled.name,
            target=target,
            num_warps=compiled.metadata.num_warps,
            shared_bytes=compiled.metadata.shared,
            **read(compiled),
        )
    return _known[compiled.hash]


def _number_after(label: str, text: str) -> int:
    found = re.search(rf"{label}:\s*(\d+)", text)
    if found is None:
        raise RuntimeError(f"the compiler's output no longer reports {label}")
    return int(found[1])


def _read_sass(compiled: Any) -> dict[str, Any]:
    from tkernels.testing.triton_internals import cuobjdump_path

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        # Captured, because Triton 3.8's disassembler warns about the ELF format of every kernel.
        dump = subprocess.run([cuobjdump_path(), "-sass", "-res-usage", cubin], capture_output=True, text=True)
    if dump.returncode != 0:
        raise RuntimeError(f"cuobjdump could not read {compiled.name}: {dump.stderr.strip()}")
    listing = dump.stdout
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing, re.MULTILINE)

    def widths(family: str) -> dict[int, int]:
        suffixes = (re.search(r"\.[US]?(8|16|64|128|256)\b", code) for code in opcodes if code.startswith(family))
        return dict(Counter(int(suffix[1]) if suffix else 32 for suffix in suffixes))

    return {
        "registers": _number_after("REG", listing),
        "spilled_bytes": _number_after("STACK", listing),
        "instructions": sum(code != "NOP" for code in opcodes),
        "loads": widths("LDG."),
        "stores": widths("STG."),
        "atomics": sum(code.startswith(("ATOMG", "RED.", "REDG")) for code in opcodes),
        "fences": sum(code.startswith(("MEMBAR", "CCTL", "ERRBAR")) for code in opcodes),
    }


def _read_amdgcn(compiled: Any) -> dict[str, Any]:
    listing = compiled.asm["amdgcn"]
    opcodes = re.findall(r"^\s+((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", listing, re.MULTILINE)

    def widths(family: str) -> dict[int, int]:
        # gfx9 names a width in words, as in `dwordx4`, and gfx11 in bits, as in `b128`.
        pattern = rf"(?:global|buffer|flat)_{family}_(?:d16_(?:hi_)?)?(?:[us]?(byte|short|dword)(?:x(\d))?|[bui](\d+))"
        found = filter(None, (re.match(pattern, code) for code in opcodes))
        bits = {"byte": 8, "short": 16, "dword": 32}
        return dict(Counter(int(each[3]) if each[3] else bits[each[1]] * int(each[2] or 1) for each in found))

    return {
        "registers": _number_after(r"\.vgpr_count", listing),
        "spilled_bytes": 4 * _number_after(r"\.vgpr_spill_count", listing),
        "instructions": len(opcodes),
        "loads": widths("load"),
        "stores": widths("store"),
        "atomics": sum("_atomic_" in code for code in opcodes),
        "fences": sum(code.startswith(("buffer_wbl2", "buffer_inv")) for code in opcodes),
    }
