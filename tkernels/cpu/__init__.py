"""What compiled CPU loops need: loading, threads and raw memory. It names no op."""
