"""What the benchmark runs."""
