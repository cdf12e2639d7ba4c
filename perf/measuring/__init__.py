"""Checks and times the cases of a benchmark."""
