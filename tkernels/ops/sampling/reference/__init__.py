"""Sampling in plain torch: the oracle of the checks, and the fallback."""
