"""Building a graph's index, and noticing when it is out of date."""
