"""What the built-in kernels are written with, for the authors of other kernels. CONTRIBUTING.md has an example."""

from tkernels.language.addressing import (
    ceil_div,
    next_power_of_2,
    offset_in,
    pointer,
    strided,
    vector_ptrs,
    widest_access,
)
from tkernels.language.definitions import device_function, kernel
from tkernels.language.launching import address, launch, scratch, temporary, zeroed
from tkernels.language.search import search_sorted

__all__ = [
    "address",
    "ceil_div",
    "device_function",
    "kernel",
    "launch",
    "next_power_of_2",
    "offset_in",
    "pointer",
    "scratch",
    "search_sorted",
    "strided",
    "temporary",
    "vector_ptrs",
    "widest_access",
    "zeroed",
]
