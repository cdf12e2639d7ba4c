"""Hooks into a user's command and its processes, and importing code while a program runs."""
