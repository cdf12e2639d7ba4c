"""Hooks into the processes of a user's command, the counts that they report back, and safe imports and forks."""
