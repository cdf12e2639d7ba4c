"""Tuning tables for every kernel under `triton.autotune`, in any library, with no change to its code."""

from collections.abc import Iterator
from contextlib import contextmanager

from tkernels.triton.serving import Server, install
from tkernels.triton.settings import OnMiss, Settings
from tkernels.triton.summary import Summary

__all__ = ["disable", "enable", "enabled"]


def enable(
    on_miss: OnMiss = "nearest", budget: int = 20, *, storage: str | None = None, seed: int = 0, trust: bool = False
) -> Summary:
    """Give each `triton.autotune` kernel of this process, on every thread, its config from the tuning tables.

    Returns a summary of what has been tuned and served so far, to print.

    Args:
        on_miss: For a call whose key has no entry. `nearest` takes a config from the nearest entries, or else leaves
            the call to Triton's autotuner. `tune` tunes on the call's arguments and stores an entry. `error` raises.
        budget: The most configs to time for one key, those of earlier runs and of other processes included.
        storage: A database URL or a journal's path, for the studies. By default, a journal beside the tables.
        seed: Seeds the search.
        trust: Skip the check of a borrowed config. Set it only for a library whose configs are right at every size.
    """
    server = Server(Settings(on_miss, budget, storage, seed, trust), Summary())
    install(server)
    return server.summary


def disable() -> None:
    """Leave Triton as it was. Its autotuners keep none of the configs that the tables gave."""
    install(None)


@contextmanager
def enabled(
    on_miss: OnMiss = "nearest", budget: int = 20, *, storage: str | None = None, seed: int = 0, trust: bool = False
) -> Iterator[Summary]:
    """`enable` for the length of a block, after which the earlier setting holds again."""
    server = Server(Settings(on_miss, budget, storage, seed, trust), Summary())
    previous = install(server)
    try:
        yield server.summary
    finally:
        install(previous)
