"""Prove Triton kernels without a GPU: simulate them, compile them, and execute the compiled code."""

from tkernels import pickling
from tkernels.testing.comparing import assert_same
from tkernels.testing.compiled import KernelFacts
from tkernels.testing.executor import execute
from tkernels.testing.simulator import SimulationError, simulate
from tkernels.testing.standin import compile_for, standin
from tkernels.testing.targets import TARGETS

__all__ = ["TARGETS", "KernelFacts", "SimulationError", "assert_same", "compile_for", "execute", "simulate", "standin"]

pickling.publish(__name__)
