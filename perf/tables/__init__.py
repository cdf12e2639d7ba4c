"""Looks over tuning tables, for `tkernels tables` and the dashboard.

finding.py  Finds the tables that some paths name, and reads them.
kernels.py  Sums up each kernel's studies: its gain, its wrong configs, and which few configs are enough.
changes.py  Compares two versions of the tables.
"""
