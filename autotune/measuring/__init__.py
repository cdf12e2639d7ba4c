"""Timing configs on a GPU, in worker processes."""
