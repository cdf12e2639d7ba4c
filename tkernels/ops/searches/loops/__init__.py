"""The searches' CPU loop, which numba compiles.

Import it only through `tkernels.cpu.loading`, so that `import tkernels` does not load numba.
"""
