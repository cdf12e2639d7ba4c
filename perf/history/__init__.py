"""Compares benchmark runs to find slowdowns. `tkernels compare` and the dashboard both take their verdicts from here.

runs.py               Groups results files by device, numbers them, and tells what kind of run each one is.
clocks.py             Reads a row's device time or wall time.
comparison.py         Compares two runs, row by row.
levels.py             Finds a lasting slowdown in a series of times.
trends.py             Builds that series for each time of each row, over a device's runs.
comparison_report.py  Turns comparisons and slowdowns into tables and sentences.
"""
