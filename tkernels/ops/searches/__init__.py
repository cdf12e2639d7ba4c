"""The searches, which find the position of each value in a sorted sequence."""
