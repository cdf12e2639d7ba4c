"""Measures the seconds that a layer's first step spends compiling: in tuning, with a table, and from a built cache.

Run `python -m tkernels.perf.compiling`. It needs no GPU, but two cores, flash-linear-attention and Liger. It exits 1 if
a goal is missed. The seconds of compiling are real. The kernels do not run, so the tuners are given made-up times.
"""

# layers.py  holds the layer, and the small kernel that takes its place with `--quick`.
# steps.py   is the program that is measured. Each case runs it in a new process, on the stand-in GPU.
# cases.py   runs the cases, each with an empty cache of its own, and turns them into rows with goals.
