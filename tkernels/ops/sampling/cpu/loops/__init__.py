"""The loops that numba compiles. Load them with `tkernels.cpu.loading`, so that `import tkernels` does not load numba.

sampling   takes a hop's edges and numbers their sources
items      lists a hop's items, and finds their windows
weighted   draws by weight
draws      the random numbers
grouping   reorders a typed sample by type
sorting    the counting sort that builds a graph's index
"""
