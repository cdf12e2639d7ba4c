"""Checking a graph's tensors, building its index, and noticing when that index is out of date."""
