"""The stand-in GPU, which compiles kernels and records their launches, but does not run them.

CPU tensors take the whole path that GPU tensors take, so that path can be tested without a GPU. Start at `device.py`.

    device.py        `standin` and `compile_for`, the device, and the driver that Triton is given.
    targets.py       The GPUs that can be stood in for, and what Triton's driver says about them.
    kernel_facts.py  Reads register and instruction counts from a compiled kernel's machine code.
    fake_libcuda.py  Builds fake_libcuda.c, under which Triton's real C launcher can run.
"""
