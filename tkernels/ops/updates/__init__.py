"""The update of a sparse optimizer. `tkernels.optim` is its public face."""
