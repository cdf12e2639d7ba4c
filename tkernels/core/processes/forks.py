"""Hooks around `os.fork`, on the platforms that have it."""

import os
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`. Windows has no fork, and so needs no hooks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
