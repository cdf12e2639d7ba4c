"""Loops that numba compiles. Reach them through `cpu.loading`, so that `import tkernels` does not load numba."""
