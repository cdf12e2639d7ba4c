"""Compares benchmark runs to find slowdowns. `tkernels compare` and the dashboard both take their verdicts from here.

commits.py            Puts results files in the order of their commits.
runs.py               Groups them by device, numbers them, and tells which of them can be compared.
machine.py            Tells how fast the whole machine was in each run.
clocks.py             Reads a row's device time or wall time.
comparison.py         Compares two runs, row by row.
levels.py             Finds a lasting slowdown in the times of one row.
trends.py             Follows each time of each row over the runs that can be compared.
comparison_report.py  Turns comparisons and slowdowns into tables and sentences.
"""
