"""Ranking configs with no GPU, by the work that their compiled code does."""
