"""Sampling the neighbours of nodes."""
