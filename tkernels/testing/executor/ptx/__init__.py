"""An interpreter of PTX. Python turns the text into a list of *steps*, and C code runs those, one warp at a time.

A step is an `Instruction` of csrc/interface.h. A PTX instruction becomes one step or a few. `assemble` makes the steps,
and `launch` runs them.

    parsing.py        From PTX text to a tree of statements.
    assembling.py     From that tree to steps. It hands each statement to the *decoder* for its instruction.
    emitting.py       What a decoder uses to read its statement and to add steps.
    arithmetic.py     The decoders of instructions that compute.
    communication.py  The decoders of memory accesses, shuffles, fences and barriers.
    bulk.py           The decoders of bulk copies, tensor maps and mbarriers.
    products.py       The decoders of the tensor cores' instructions.
    registers.py      Finds the results that are used, and renumbers the registers so that fewer are needed.
    launching.py      Hands the steps and the tensors to the interpreter.
    rerunning.py      Runs a launch, and runs it again in the ways in which a GPU might have differed.
    faults.py         Describes a fault.
    native.py         Builds and loads the C code in csrc/. Its instructions/ carry out the steps, and its checks/
                      watch them.
    printing.py       CUDA's `vprintf`.
"""

from tkernels.testing.executor.ptx.assembling import WARP_SIZE, AssembledKernel, assemble
from tkernels.testing.executor.ptx.launching import MAX_STEPS, Counts, Fault, launch
from tkernels.testing.executor.ptx.native import STRUCTS, build_library

TensorMap = STRUCTS["TensorMap"]

__all__ = [
    "MAX_STEPS",
    "WARP_SIZE",
    "AssembledKernel",
    "Counts",
    "Fault",
    "TensorMap",
    "assemble",
    "build_library",
    "launch",
]
