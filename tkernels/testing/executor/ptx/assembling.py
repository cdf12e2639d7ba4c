"""Turns PTX into one flat list of steps, which the C interpreter can run.

Each name gets a register or an address, each statement goes to its decoder, and each call is inlined.
"""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkernels.testing.executor.ptx import arithmetic, bulk, communication, products
from tkernels.testing.executor.ptx.emitting import Assembly, Emitter, Label, Memory, Scope, Unsupported
from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, enumerator
from tkernels.testing.executor.ptx.parsing import Block, Function, Module, Statement, Variable, parse
from tkernels.testing.executor.ptx.registers import mark_observed, share_registers

WARP_SIZE = 32
_DECODERS = arithmetic.DECODERS | bulk.DECODERS | communication.DECODERS | products.DECODERS
_SPECIAL_REGISTERS = (
    "tid.x",
    "laneid",
    "warpid",
    "smid",
    "nsmid",
    *(f"{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
)
_CONSTANT_REGISTERS = {
    "WARP_SZ": WARP_SIZE,
    "%nwarpid": 64,
    **dict.fromkeys(("%tid.y", "%tid.z", "%gridid", "%cluster_ctarank", "%is_explicit_cluster"), 0),
    **dict.fromkeys(("%ntid.y", "%ntid.z", "%cluster_nctarank"), 1),
    **{f"%cluster_ctaid.{axis}": 0 for axis in "xyz"},
    **{f"%cluster_nctaid.{axis}": 1 for axis in "xyz"},
}


@dataclass(frozen=True)
class AssembledKernel:
    """A kernel that is ready to run."""

    name: str
    threads: int
    steps: Any  # A C array of `Instruction`.
    all_flags: int  # The flags of all the steps together.
    sources: list[str]  # For each step, the line of Python that it came from.
    constants: NDArray[np.uint64]  # Each is repeated for every lane of a warp.
    registers: int
    parameters: list[slice]  # The bytes of each parameter in `constant_memory`.
    constant_memory: bytes
    global_variables: list[NDArray[np.uint8]]
    shared_bytes: int
    local_bytes: int  # For each thread.


def assemble(text: str, threads: int, dynamic_shared_bytes: int = 0) -> AssembledKernel:
    """Decode the one kernel in `text`. Raise NotImplementedError if it has an instruction that the executor lacks."""
    if threads % WARP_SIZE or not 0 < threads <= 1024:
        raise ValueError(f"a program must be 1 to 32 whole warps, not {threads} threads")
    module = parse(text)
    assembler = _Assembler(module, threads, dynamic_shared_bytes)
    parameters = assembler.assemble_kernel(module.entry)

    assembly = assembler.assembly
    steps = (STRUCTS["Instruction"] * len(assembly.steps))(*assembly.steps)
    mark_observed(steps)
    registers = share_registers(steps, assembly.registers)
    return AssembledKernel(
        name=module.entry.name,
        threads=threads,
        steps=steps,
        all_flags=int(np.bitwise_or.reduce([step.flags for step in steps])),
        sources=assembly.sources,
        constants=np.repeat(np.array(list(assembly.constants), np.uint64), WARP_SIZE),
        registers=registers,
        parameters=parameters,
        constant_memory=bytes(assembler.constant_memory),
        global_variables=assembler.global_variables,
        shared_bytes=assembler.used_bytes["shared"] + dynamic_shared_bytes,
        local_bytes=_round_up(assembler.used_bytes["local"], 16),
    )


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


@dataclass(frozen=True)
class _InlinedCall:
    """The call whose function is being assembled."""

    # Where `ret` goes. It is None in the kernel itself, where `ret` ends the thread.
    end: Label | None
    # The line of Python that made the call. It stands for the statements that have no line of their own.
    source: str
    # The functions that are being inlined, outermost first.
    functions: tuple[str, ...]


_IN_KERNEL = _InlinedCall(end=None, source="", functions=())


class _Assembler:
    def __init__(self, module: Module, threads: int, dynamic_shared_bytes: int) -> None:
        self.module = module
        self.assembly = Assembly()
        self.used_bytes = {"shared": 0, "local": 0}
        self.constant_memory = bytearray()
        self.global_variables: list[NDArray[np.uint8]] = []
        # No function calls itself, so all the inlined copies of a block can use the same registers and memory.
        self._variables_of_block: dict[Block, dict[str, Any]] = {}
        self._module_scope = self._make_module_scope(threads)
        self._module_scope["%dynamic_smem_size"] = self.assembly.constant(dynamic_shared_bytes)

    def assemble_kernel(self, entry: Function) -> list[slice]:
        """Assemble the kernel, and return where its parameters lie in constant memory."""
        places: dict[str, Any] = {parameter.name: self._allocate(parameter, "const") for parameter in entry.parameters}
        self._assemble_block(entry.body, self._module_scope.new_child(places), _IN_KERNEL)
        self.assembly.steps.append(STRUCTS["Instruction"](opcode=ENUMS["OP_EXIT"]))
        self.assembly.sources.append("the kernel's end")
        for step, label in self.assembly.branches:
            step.offset = label.pc

        slices = []
        for parameter in entry.parameters:
            address = places[parameter.name].address
            slices.append(slice(address, address + parameter.size))
        return slices

    # Names

    def _make_module_scope(self, threads: int) -> Scope:
        constants = {"%ntid.x": threads, **_CONSTANT_REGISTERS}
        names: dict[str, Any] = {name: self.assembly.constant(value) for name, value in constants.items()}
        for name in _SPECIAL_REGISTERS:
            names[f"%{name}"] = enumerator("REG", name.replace(".", "_"))
        for axis in "xyz":  # Each program is a cluster of its own.
            names[f"%clusterid.{axis}"] = names[f"%ctaid.{axis}"]
            names[f"%nclusterid.{axis}"] = names[f"%nctaid.{axis}"]
        # Extern shared memory has no size. It is placed last, so that it begins where the rest ends.
        for variable in sorted(self.module.variables, key=lambda variable: variable.size == 0):
            names[variable.name] = self._allocate(variable, variable.space)
        return ChainMap(names)

    def _allocate(self, variable: Variable, space: str) -> int | Memory:
        """Give a variable a register, or an aligned address in a state space."""
        if space == "reg":
            return self.assembly.new_register()
        contents = variable.initial.ljust(variable.size, b"\0")

        if space == "global":  # A global address is an address on the host.
            buffer = np.zeros(variable.size + variable.alignment, np.uint8)
            padding = -buffer.ctypes.data % variable.alignment
            aligned = buffer[padding : padding + variable.size]
            aligned[:] = np.frombuffer(contents, np.uint8)
            self.global_variables.append(aligned)
            return Memory(space, aligned.ctypes.data)

        if space == "const":
            padding = -len(self.constant_memory) % variable.alignment
            self.constant_memory += bytes(padding) + contents
            return Memory(space, len(self.constant_memory) - variable.size)

        address = _round_up(self.used_bytes[space], variable.alignment)
        self.used_bytes[space] = address + variable.size
        return Memory(space, address)

    # Statements

    def _assemble_block(self, block: Block, outer: Scope, call: _InlinedCall) -> None:
        if block not in self._variables_of_block:
            # The `.param` variables of a block are the arguments and results of its calls. They go in local memory.
            self._variables_of_block[block] = {
                variable.name: self._allocate(variable, "local" if variable.space == "param" else variable.space)
                for variable in block.variables
            }
        labels = {item: Label() for item in block.items if isinstance(item, str)}
        scope = outer.new_child(self._variables_of_block[block] | labels)

        for item in block.items:
            if isinstance(item, str):
                labels[item].pc = len(self.assembly.steps)
            elif isinstance(item, Block):
                self._assemble_block(item, scope, call)
            else:
                self._assemble_statement(item, scope, call)

    def _assemble_statement(self, statement: Statement, scope: Scope, call: _InlinedCall) -> None:
        source = statement.source or call.source or "an unknown line"
        parameter_space = "const" if call is _IN_KERNEL else "local"
        try:
            code = Emitter(self.assembly, scope, statement, source, parameter_space)
            if code.name in _DECODERS:
                _DECODERS[code.name](code)
            else:
                self._decode_control_flow(code, call, is_guarded=statement.guard is not None)
            code.finish()
        except Unsupported as error:
            detail = f" with `{error}`" if error.args else ""
            raise NotImplementedError(
                f"{self.module.entry.name}, {source}: the executor lacks the instruction `{statement.mnemonic}`{detail}"
            ) from None

    def _decode_control_flow(self, code: Emitter, call: _InlinedCall, *, is_guarded: bool) -> None:
        code.flags("uni")  # It only promises that all lanes go the same way.
        if code.name == "bra" and isinstance(label := code.lookup(code.text()), Label):
            code.branch(label)
        elif code.name == "ret" and call.end is not None:
            code.branch(call.end)
        elif code.name in ("ret", "exit"):
            code.emit("exit")
        elif code.name == "trap":
            code.emit("trap")
        elif code.name == "call":
            self._inline_call(code, call, is_guarded=is_guarded)
        else:
            raise Unsupported

    def _inline_call(self, code: Emitter, caller: _InlinedCall, *, is_guarded: bool) -> None:
        results, name, arguments = _take_call_operands(code)
        if name in ("__assertfail", "vprintf"):
            # The first argument of an assert is its message. Those of a print are its format and its values.
            pointers = [_load_argument(code, argument) for argument in arguments[:2]]
            code.emit("print" if name == "vprintf" else "assert", sources=pointers)
            return

        function = self.module.functions.get(name)
        is_recursive = name in caller.functions
        if function is None or is_recursive:
            raise Unsupported(name)

        end = Label()
        if is_guarded:
            code.branch(end, unless=True)
        pairs = zip([*function.results, *function.parameters], [*results, *arguments], strict=True)
        scope = self._module_scope.new_child({formal.name: code.lookup(actual) for formal, actual in pairs})
        self._assemble_block(function.body, scope, _InlinedCall(end, code.source, (*caller.functions, name)))
        end.pc = len(self.assembly.steps)


def _take_call_operands(code: Emitter) -> tuple[list[str], str, list[str]]:
    """Take the operands of `call (results), name, (arguments)`. A call may have no results, or only the name."""
    operands = [code.texts()]
    while code.has_operand():
        operands.append(code.texts())

    results = operands.pop(0) if len(operands) == 3 else []
    (name,) = operands[0]
    arguments = operands[1] if len(operands) > 1 else []
    return results, name, arguments


def _load_argument(code: Emitter, name: str) -> int:
    """Load a 64-bit argument of a call into a register."""
    return code.emit("load", "b64", [code.temporary()], space="local", address=code.value(name), count=1)
