"""Tuning tables: their files, the look-up of a config, and the check of one that was tuned for another call."""
