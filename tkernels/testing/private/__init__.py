"""The private Triton APIs that only the test tools use. Import these modules only where Triton is installed.

interpreter_internals.py  What the simulator needs of Triton's interpreter.
driver_internals.py       What the stand-in and the executor need of Triton's driver and compiler.
launch_internals.py       How the tools redirect launches, observe them, and skip `triton.autotune`.
allocator_internals.py    How the executor has torch poison new memory. It needs no Triton.

When a new Triton changes one of these APIs, tests/core/private/test_triton_internals.py fails.
"""
