"""A moving average of weights, as an op that writes one of its arguments in place.

    python examples/in_place_kernel.py
    tkernels check --module examples/in_place_kernel.py

The kernel is written with `tkernels.language`, so it takes any strides and its launches can be replayed.
"""

import torch
import triton.language as tl

import tkernels as tk
from tkernels.language import ceil_div, kernel, launch, offset_in, strided


@kernel
def _average_kernel(average_ptr, average_layout, new_ptr, new_layout, size, rate, BLOCK: tl.constexpr):
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = position < size

    # `offset_in` turns a position in row-major order into an offset, by the tensor's own sizes and strides.
    average_ptrs = average_ptr + offset_in(average_layout, position)
    average = tl.load(average_ptrs, mask=inside)
    new = tl.load(new_ptr + offset_in(new_layout, position), mask=inside)
    tl.store(average_ptrs, average + rate * (new - average), mask=inside)


def _check_arguments(average, new, rate):
    """The op's shape rule. It describes no output, because the op has none."""
    are_float32 = average.dtype == new.dtype == torch.float32
    if average.shape != new.shape or not are_float32:
        raise ValueError("average and new must be float32 tensors of one shape")


def _example(device):
    average = torch.randn(259, 1000, device=device)
    transposed = torch.randn(1000, 259, device=device).t()
    return average, transposed


@tk.op(
    reference=lambda average, new, rate: average.lerp_(new, rate),
    space=tk.Space(BLOCK=(1024, 512, 2048)),
    examples=[_example],
    mutates=["average"],
    meta=_check_arguments,
    strided=True,  # The kernel follows strides, so nothing is copied.
    replay=True,  # The launcher depends on its arguments alone, so repeated calls may skip it.
)
def update_average(config, out, average, new, *, rate: float = 0.01):
    """Move `average` towards `new` by the share `rate`."""
    size = average.numel()
    programs = ceil_div(size, config["BLOCK"])
    launch(_average_kernel, programs, average, strided(average), new, strided(new), size, rate, **config)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    average = torch.zeros(4, device=device)
    update_average(average, torch.ones_like(average), rate=0.25)
    print(average)
