"""Checks and times an op's configs on a GPU, in worker processes. `timing.py` is the place to start."""
