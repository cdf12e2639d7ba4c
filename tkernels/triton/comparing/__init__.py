"""Comparing a library's configs with each other, since its kernels have no reference."""
