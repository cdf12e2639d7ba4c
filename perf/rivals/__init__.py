"""What tkernels is compared with: compositions of torch ops, and other libraries."""
