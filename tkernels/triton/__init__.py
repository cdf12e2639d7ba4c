"""Tuning tables for every kernel under `triton.autotune`, in any library, with no change to its code."""

# How a library's kernel gets its config, in the order in which things happen:
#
# 1. serving.py    takes the place of Triton's `Autotuner.run`. If a config has been chosen for the call's exact key
#                  already, it launches that, and nothing below runs.
# 2. calls.py      describes the call: its key in the tables, its legal configs, and each config's tiling.
#                  kernels.py gives the kernel its name and its identity.
# 3. choosing.py   goes through the candidate configs, best first, and launches the first that compiles. They come from
#                  the tables (entries.py) or, with on_miss="tune", from a search on the call itself (tuning.py).
# 4. comparing/    decides whether a config is right. checking.py checks a borrowed config before choosing.py launches
#                  it, and voting.py finds the wrong ones among those that tuning.py has timed.
# 5. trials/       makes the extra launches that checking and tuning need, and puts the arguments back afterwards.
#                  While tuning, it compiles the configs in forks of the program (compiling.py).
#
# If there is no candidate, or a check fails, Triton's own autotuner takes the key. summary.py counts what happened,
# and watching.py adds every kernel's launches and compiles to that. ahead/ is `tkernels compile`.
#
# Terms:
#   Key        The kernel's `key=` arguments with their sizes rounded, and its dtypes. A table's entry is for one key.
#   Bucket     The sizes that are rounded to the same key.
#   Exact key  The same arguments, not rounded, and every constexpr. A process chooses a config once for each.
#   Identity   A hash of what the kernel is: its source, what it calls and encloses, its heuristics and its hooks.
#   Tiling     The constants that a config passes to the kernel's code, without compiler options such as `num_warps`.
#   Trusted    A config is trusted at a call if its entry says that it was tuned or checked at just such a call.
#   Borrowed   Any other use of a config: at another size, from a neighbouring key, after an edit, on another Triton.
#   Witness    A config with a very different tiling. A borrowed config must give the same result as its witnesses.
#   Evidence   How much an agreement shows. Configs that agree on a constant output show nothing, so we compare again.
#   Vote       In tuning, configs are grouped by their results. The group with the most tilings is taken to be right.

from collections.abc import Iterator
from contextlib import contextmanager

from tkernels.triton.serving import Server, install
from tkernels.triton.settings import OnMiss, ServingSettings
from tkernels.triton.summary import ServingSummary

__all__ = ["disable", "enable", "enabled"]


def enable(
    on_miss: OnMiss = "nearest", budget: int = 20, *, storage: str | None = None, seed: int = 0, trust: bool = False
) -> ServingSummary:
    """Give each `triton.autotune` kernel of this process, on every thread, its config from the tuning tables.

    Returns a summary of what is tuned and served. It stays up to date, and is meant to be printed.

    Args:
        on_miss: What to do with a call whose key has no entry. `nearest` borrows a config from the nearest entries, or
            else leaves the call to Triton's autotuner. `tune` tunes on the call's arguments and stores an entry.
            `error` raises.
        budget: The most configs to time for one key, those of earlier runs and of other processes included.
        storage: A database URL or a journal's path, for the studies. By default, a journal beside the tables.
        seed: Seeds the search.
        trust: Skip the check of a borrowed config. Set it only for a library whose configs are right at every size.
    """
    settings = ServingSettings(on_miss=on_miss, budget=budget, storage=storage, seed=seed, trust=trust)
    server = Server(settings, ServingSummary())
    install(server)
    return server.summary


def disable() -> None:
    """Undo `enable`. Triton's autotuners keep none of the configs that the tables gave."""
    install(None)


@contextmanager
def enabled(
    on_miss: OnMiss = "nearest", budget: int = 20, *, storage: str | None = None, seed: int = 0, trust: bool = False
) -> Iterator[ServingSummary]:
    """Like `enable`, but only inside a `with` block. The earlier setting is restored afterwards."""
    settings = ServingSettings(on_miss=on_miss, budget=budget, storage=storage, seed=seed, trust=trust)
    server = Server(settings, ServingSummary())
    previous = install(server)
    try:
        yield server.summary
    finally:
        install(previous)
