"""Records which ops and keys a program uses, so that just those can be tuned."""
