"""An interpreter of PTX. Python parses and decodes the text, and the C files beside it run it a warp at a time."""

from tkernels.testing.executor.ptx.assembling import Program, assemble
from tkernels.testing.executor.ptx.launching import MAX_STEPS, Counts, Fault, launch

__all__ = ["MAX_STEPS", "Counts", "Fault", "Program", "assemble", "launch"]
