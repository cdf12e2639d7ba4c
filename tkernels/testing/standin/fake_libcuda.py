"""Builds and loads fake_libcuda.c, under which Triton's real C launcher runs with no GPU."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch


class _LaunchConfig(ctypes.Structure):
    """The `launch_config` of fake_libcuda.c."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


@cache
def load() -> tuple[ctypes.CDLL, tempfile.TemporaryDirectory[str]]:
    """Build and load the library. Its folder is returned too, so that the cache keeps it for Triton to link against."""
    if torch.cuda.is_available():
        raise RuntimeError("the real launcher would reach this machine's real GPU; use the GPU itself instead")

    folder = tempfile.TemporaryDirectory()
    library = Path(folder.name, "libcuda.so.1")
    source = Path(__file__).with_suffix(".c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)

    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), folder


def keep_arguments(count: int) -> None:
    """Keep the low 32 bits of the next launch's first `count` arguments."""
    library, _ = load()
    ctypes.c_uint.in_dll(library, "arguments_to_keep").value = count


def last_launch(argument_count: int) -> dict[str, object]:
    """The grid, threads, stream and kept arguments of the latest call of `cuLaunchKernelEx`."""
    library, _ = load()
    config = _LaunchConfig.in_dll(library, "last_config")
    arguments = list((ctypes.c_uint32 * argument_count).in_dll(library, "last_arguments"))
    return {"grid": tuple(config.grid), "threads": config.block[0], "stream": config.stream, "arguments": arguments}
