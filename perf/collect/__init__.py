"""`make gpu`: collects test results, benchmarks and tuning tables on a GPU machine, within a time budget.

A *collection* is a series of *stages*. The process in `supervisor/` starts each stage in child processes, most of
which run `stages.py`, so a device fault or a hang costs only a child. Results are written to one folder as they
arrive, and a collection that runs out of time is resumed by running it again on that folder.
"""
