"""The concats' CPU loops, which numba compiles.

Import them only through `tkernels.cpu.loading`, so that `import tkernels` does not load numba.
"""
