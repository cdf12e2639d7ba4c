"""Prove Triton kernels without a GPU: simulate them, compile them, and execute the compiled code."""

from tkernels import pickling
from tkernels.testing.comparing import assert_same
from tkernels.testing.executor.device import execute
from tkernels.testing.simulator.device import SimulationError, simulate
from tkernels.testing.standin.device import compile_for, standin
from tkernels.testing.standin.kernel_facts import KernelFacts
from tkernels.testing.standin.targets import TARGETS

__all__ = ["TARGETS", "KernelFacts", "SimulationError", "assert_same", "compile_for", "execute", "simulate", "standin"]

pickling.publish(__name__)
