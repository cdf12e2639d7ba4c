"""The simulator, which runs a kernel's Python source on CPU tensors."""
