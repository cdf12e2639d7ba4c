"""Builds and loads the C interpreter, and gives Python the enums and structs that interface.h declares."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

_FOLDER = Path(__file__).with_name("csrc")
_FLAGS: tuple[str, ...] = (
    "-std=c11",
    "-O3",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fvisibility=hidden",
)
_FLAGS += ("-mavx2", "-mfma") if torch.backends.cpu.get_cpu_capability().startswith("AVX") else ()
_INTERFACE = re.sub(r"/\*.*?\*/", "", (_FOLDER / "interface.h").read_text(), flags=re.DOTALL)


def _enumerators() -> dict[str, int]:
    values = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", _INTERFACE, re.DOTALL):
        for place, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", body)):
            values[name] = int(value or place)
    return values


def _structs() -> dict[str, Any]:
    types: dict[str, Any] = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _INTERFACE, re.DOTALL):
        fields = []
        for base, declarators in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
            for star, field, length in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", declarators):
                item = ctypes.c_void_p if star else types[base]
                fields.append((field, item * int(length) if length else item))
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


ENUMS = _enumerators()
STRUCTS = _structs()


def enumerator(prefix: str, name: str) -> int:
    return ENUMS[f"{prefix}_{name.upper()}"]


def _compile() -> bytes:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # As Triton chooses.
    if compiler is None:
        raise RuntimeError("executing a kernel needs a C compiler, as Triton does; install gcc or clang, or set CC")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "interpreter.so")
        command = [compiler, *_FLAGS, *map(str, sorted(_FOLDER.glob("*.c"))), "-lm", "-o", str(built)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{compiler} could not build the PTX interpreter: {done.stderr.strip()}")
        return built.read_bytes()


@cache
def library() -> ctypes.CDLL:
    """The interpreter, built once for each version of its source and kept in Triton's cache."""
    from tkernels.testing.triton_internals import cached_file

    sources = [path.read_text() for path in sorted(_FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr((sources, _FLAGS, platform.machine(), platform.libc_ver())).encode()).hexdigest()
    loaded = ctypes.CDLL(cached_file(key, "ptx_interpreter.so", _compile))
    loaded.machine_create.argtypes, loaded.machine_create.restype = [ctypes.c_void_p], ctypes.c_void_p
    loaded.machine_run.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    loaded.machine_destroy.argtypes, loaded.machine_destroy.restype = [ctypes.c_void_p], None
    return loaded
