"""Numbering ids in order of first appearance."""
