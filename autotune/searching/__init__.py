"""Proposes which config to try next. `proposals.py` is the place to start."""
