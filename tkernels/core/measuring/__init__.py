"""Timing calls, and the rules by which two times or two results differ."""
