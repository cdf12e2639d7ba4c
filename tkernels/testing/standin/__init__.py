"""The stand-in GPU, which compiles and launches kernels but does not run them."""
