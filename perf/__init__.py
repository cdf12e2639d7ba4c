"""The benchmarks, their results files, and the dashboard that shows them.

`tkernels bench` is the main benchmark: `workloads/` says what it runs, `rivals/` what it is compared with, and
`measuring/` how. A module here that has a `main` is a standalone benchmark. All of them yield the rows of `results.py`.
"""
