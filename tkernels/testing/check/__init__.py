"""`tkernels check`, which compares an op with its reference. Start at `checking.py`."""
