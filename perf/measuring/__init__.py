"""Running the benchmark."""
