"""Builds and loads fake_libcuda.c, under which Triton's real C launcher runs with no GPU."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


@cache
def load() -> tuple[ctypes.CDLL, tempfile.TemporaryDirectory[str]]:
    """The library, and its folder, which Triton links against for as long as the process lives."""
    if torch.cuda.is_available():
        raise RuntimeError("the real launcher would reach this machine's real GPU; use the GPU itself instead")
    folder = tempfile.TemporaryDirectory()
    library, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), folder


def keep_arguments(count: int) -> None:
    """Keep the low 32 bits of the next launch's first `count` arguments."""
    ctypes.c_uint.in_dll(load()[0], "arguments_to_keep").value = count


def last_launch(argument_count: int) -> dict[str, object]:
    """What reached `cuLaunchKernelEx` last."""
    library, _ = load()
    config = _LaunchConfig.in_dll(library, "last_config")
    arguments = list((ctypes.c_uint32 * argument_count).in_dll(library, "last_arguments"))
    return {"grid": tuple(config.grid), "threads": config.block[0], "stream": config.stream, "arguments": arguments}
