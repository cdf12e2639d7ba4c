"""Test Triton kernels without a GPU: simulate their source, compile them, or execute the compiled code.

`simulate` runs a kernel's Python source on CPU tensors. `standin` and `compile_for` compile it for a GPU, and run
nothing. `execute` compiles it and runs the resulting PTX on CPU tensors. `assert_same` compares results.
"""

from tkernels import pickling
from tkernels.testing.comparing import assert_same
from tkernels.testing.executor.device import execute
from tkernels.testing.memory import SimulationError
from tkernels.testing.simulator.device import simulate
from tkernels.testing.standin.device import compile_for, standin
from tkernels.testing.standin.kernel_facts import KernelFacts
from tkernels.testing.standin.targets import TARGETS

__all__ = ["TARGETS", "KernelFacts", "SimulationError", "assert_same", "compile_for", "execute", "simulate", "standin"]

pickling.publish(__name__)
