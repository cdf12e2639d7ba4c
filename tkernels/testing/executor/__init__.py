"""The executor, which runs the compiled PTX of a kernel on CPU tensors."""
