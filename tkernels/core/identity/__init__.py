"""Digests of a kernel's code, by which a stored result knows the kernel that it is about."""
