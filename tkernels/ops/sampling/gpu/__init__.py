"""Sampling on a GPU: the kernels and their launches."""
