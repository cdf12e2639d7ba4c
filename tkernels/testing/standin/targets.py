"""The GPUs that the test tools can stand in for, and what Triton's driver says about them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tkernels.core.private.optional_triton import HAS_TRITON
from tkernels.testing.cuda.streams import time_once

if HAS_TRITON:
    from tkernels.testing.private import driver_internals


@dataclass(frozen=True)
class Target:
    """A GPU architecture, with the figures of one model of it. `shared_bytes` is the most that a program can use."""

    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    processors: int = 1
    name: str = ""
    l2_mib: int = 0

    @property
    def capability(self) -> tuple[int, int]:
        """As `torch.cuda.get_device_capability` gives it. An AMD name ends with a minor version and a stepping."""
        if isinstance(self.arch, int):
            return divmod(self.arch, 10)
        return int(self.arch.removeprefix("gfx")[:-2]), int(self.arch[-2], 16)


TARGETS = {
    "sm_80": Target("cuda", 80, warp_size=32, shared_bytes=163 * 1024, processors=108, name="NVIDIA A100", l2_mib=40),
    "sm_86": Target("cuda", 86, warp_size=32, shared_bytes=99 * 1024, processors=72, name="NVIDIA A10", l2_mib=6),
    "sm_89": Target("cuda", 89, warp_size=32, shared_bytes=99 * 1024, processors=142, name="NVIDIA L40S", l2_mib=96),
    "sm_90": Target("cuda", 90, warp_size=32, shared_bytes=227 * 1024, processors=132, name="NVIDIA H100", l2_mib=50),
    "sm_100": Target(
        "cuda", 100, warp_size=32, shared_bytes=227 * 1024, processors=148, name="NVIDIA B200", l2_mib=126
    ),
    "sm_120": Target(
        "cuda", 120, warp_size=32, shared_bytes=99 * 1024, processors=170, name="NVIDIA GeForce RTX 5090", l2_mib=96
    ),
    "gfx90a": Target(
        "hip", "gfx90a", warp_size=64, shared_bytes=64 * 1024, processors=104, name="AMD Instinct MI210", l2_mib=8
    ),
    "gfx942": Target(
        "hip", "gfx942", warp_size=64, shared_bytes=64 * 1024, processors=304, name="AMD Instinct MI300X", l2_mib=4
    ),
    "gfx950": Target(
        "hip", "gfx950", warp_size=64, shared_bytes=160 * 1024, processors=256, name="AMD Instinct MI355X", l2_mib=4
    ),
    "gfx1100": Target(
        "hip", "gfx1100", warp_size=32, shared_bytes=64 * 1024, processors=48, name="AMD Radeon RX 7900 XTX", l2_mib=6
    ),
}
REGISTERS = 2**16


class DescribingDriver:
    """The part of Triton's driver that describes the GPU."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.utils = self  # Triton calls some of these methods as `driver.utils.method`.

    def get_current_device(self) -> Any:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_target(self) -> Any:
        target = TARGETS[self.target]
        return driver_internals.gpu_target(target.backend, target.arch, target.warp_size)

    def get_device_properties(self, device: object) -> dict[str, int]:
        target = TARGETS[self.target]
        return {
            "max_shared_mem": target.shared_bytes,
            "multiprocessor_count": target.processors,
            "warpSize": target.warp_size,
            "max_num_regs": REGISTERS,
        }

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return time_once
