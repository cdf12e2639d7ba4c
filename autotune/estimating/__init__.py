"""Ranks an op's configs with no GPU, by the work that their compiled code does. `ranking.py` is the place to start."""
