"""Keeps studies in Optuna's storage, where processes share them, and turns finished ones into table entries."""
