"""Sampling on a CPU, in compiled loops."""
