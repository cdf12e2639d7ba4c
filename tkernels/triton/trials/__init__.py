"""Trials are the extra launches that check or time a config. They run on a call's own arguments, and leave no trace."""
