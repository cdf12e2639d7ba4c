"""The simulator, which runs a kernel's Python source on CPU tensors and checks what it does.

It is Triton's interpreter with three changes. Programs interleave in a seeded random order, every access and
assumption is checked, and the results follow the compiler where the interpreter's would differ. Start at `device.py`.

    device.py      `simulate`, and the device that receives each launch.
    launches.py    The record of one launch.
    scheduling.py  Runs the programs of a launch in a random interleaving.
    accesses.py    Checks loads, stores and atomics.
    assertions.py  Checks asserts, hints to the compiler, and int32 overflow.
    arithmetic.py  Arithmetic as a GPU does it.
    reductions.py  Reductions, scans and maps.
    syntax.py      Rewrites a kernel's source, so that Python's own constructs mean what they mean to the compiler.
"""
