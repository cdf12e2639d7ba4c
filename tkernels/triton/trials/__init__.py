"""Trial launches on a live call's own arguments, which leave the program as they found it."""
