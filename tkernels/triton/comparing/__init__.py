"""Decides which of a library's configs are right. Its kernels have no reference, so configs are compared in pairs."""
