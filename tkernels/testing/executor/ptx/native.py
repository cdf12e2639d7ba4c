"""Builds and loads the C interpreter, and gives Python the enums and structs that interface.h declares."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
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
if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    _FLAGS += ("-mavx2", "-mfma")


# Reading interface.h. The patterns here are enough because that file keeps to a plain form.

_INTERFACE_WITHOUT_COMMENTS = re.sub(r"/\*.*?\*/", "", (_FOLDER / "interface.h").read_text(), flags=re.DOTALL)


def _read_enumerators() -> dict[str, int]:
    """The value of each enumerator of every enum."""
    values = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", _INTERFACE_WITHOUT_COMMENTS, re.DOTALL):
        for position, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", body)):
            values[name] = int(value) if value else position
    return values


def _read_structs() -> dict[str, Any]:
    """A ctypes type for each struct, by its name."""
    types: dict[str, Any] = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _INTERFACE_WITHOUT_COMMENTS, re.DOTALL):
        fields = []
        # A declaration such as `int32_t count, targets[8];` has a base type and several declarators.
        for base, declarators in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
            for star, field, length in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", declarators):
                item = ctypes.c_void_p if star else types[base]
                fields.append((field, item * int(length) if length else item))
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


ENUMS = _read_enumerators()
STRUCTS = _read_structs()


def enumerator(prefix: str, name: str) -> int:
    """The value of an enumerator. For example, `enumerator("OP", "add")` is `OP_ADD`."""
    return ENUMS[f"{prefix}_{name.upper()}"]


def names_in_enum(prefix: str) -> dict[int, str]:
    """The lower-case names of one enum, by their values. It is the inverse of `enumerator`."""
    start = f"{prefix}_"
    return {value: name.removeprefix(start).lower() for name, value in ENUMS.items() if name.startswith(start)}


# Building the interpreter


def _compile(name: str, files: Sequence[Path]) -> bytes:
    """Compile the C files among these, and return the bytes of the shared library."""
    # Triton chooses its compiler in the same way.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        raise RuntimeError("executing a kernel needs a C compiler, as Triton does; install gcc or clang, or set CC")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "library.so")
        sources = [str(path) for path in files if path.suffix == ".c"]
        command = [compiler, *_FLAGS, *sources, "-lm", "-o", str(built)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{compiler} could not build the executor's {name}: {done.stderr.strip()}")
        return built.read_bytes()


def build_library(name: str, files: Sequence[Path]) -> ctypes.CDLL:
    """Load a library, which is built once for each version of its sources and headers and kept in Triton's cache."""
    from tkernels.testing.private.driver_internals import cached_file

    build = ([path.read_text() for path in files], _FLAGS, platform.machine(), platform.libc_ver())
    key = hashlib.sha256(repr(build).encode()).hexdigest()
    return ctypes.CDLL(cached_file(key, f"{name}.so", lambda: _compile(name, files)))


@cache
def library() -> ctypes.CDLL:
    """The interpreter."""
    loaded = build_library("interpreter", sorted(_FOLDER.rglob("*.[ch]")))
    loaded.machine_create.argtypes = [ctypes.c_void_p]
    loaded.machine_create.restype = ctypes.c_void_p
    loaded.machine_run.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    loaded.machine_rewind.argtypes = [ctypes.c_void_p]
    loaded.machine_rewind.restype = None
    loaded.machine_restore.argtypes = [ctypes.c_void_p]
    loaded.machine_destroy.argtypes = [ctypes.c_void_p]
    loaded.machine_destroy.restype = None
    return loaded
