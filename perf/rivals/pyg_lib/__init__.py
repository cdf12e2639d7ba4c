"""Sampling on a CPU against pyg-lib, which needs an older torch and so runs in a Python of its own."""
