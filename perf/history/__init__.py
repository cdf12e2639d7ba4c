"""Comparing runs, to find slowdowns."""
