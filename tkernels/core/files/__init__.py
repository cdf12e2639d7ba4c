"""Versioned JSON files: reading, validating and writing them."""
