"""Records which ops, keys and launches a program uses, so that just those can be tuned and compiled."""
