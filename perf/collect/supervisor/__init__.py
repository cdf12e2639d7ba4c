"""The parent process of a collection. It starts the stages, stops them when they hang, and reports on them.

`schedule.py` has the order of the stages, and the other modules have a function for each of them.
"""
