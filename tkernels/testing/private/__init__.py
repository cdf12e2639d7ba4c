"""The private Triton and torch APIs that only the test tools use. Import those of Triton only where it is installed.

interpreter_internals.py  What the simulator needs of Triton's interpreter.
driver_internals.py       What the stand-in and the executor need of Triton's driver and compiler.
launch_internals.py       How the tools redirect launches, observe them, and skip `triton.autotune`.
allocator_internals.py    Finds torch's CPU allocator, which allocator.c makes poison new memory. It needs no Triton.
cuda_internals.py         What the stand-in for CUDA needs of torch.
compiler_internals.py     What it needs of Dynamo and Inductor.

When a new Triton changes one of these APIs, tests/core/private/test_triton_internals.py fails.
"""
