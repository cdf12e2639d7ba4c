"""From PTX to one flat list of steps: names get their registers and addresses, and calls are inlined."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkernels.testing.executor.ptx import arithmetic, communication, products
from tkernels.testing.executor.ptx.emitting import Code, Emitter, Label, Memory, Scope, Unsupported
from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, enumerator
from tkernels.testing.executor.ptx.parsing import Block, Function, Module, Statement, Variable, parse
from tkernels.testing.executor.ptx.registers import share_registers

WARP_SIZE = 32
_DECODERS = arithmetic.DECODERS | communication.DECODERS | products.DECODERS
_SPECIAL_REGISTERS = (
    "tid.x",
    "laneid",
    "warpid",
    *(f"{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
)


@dataclass(frozen=True)
class Program:
    """A kernel that is ready to run."""

    name: str
    threads: int
    steps: Any  # A C array of `Instruction`.
    sources: list[str]
    constants: NDArray[np.uint64]
    registers: int
    parameters: list[slice]  # Their places in `constant_memory`.
    constant_memory: bytes
    global_variables: list[NDArray[np.uint8]]
    shared_bytes: int
    local_bytes: int


@dataclass(frozen=True)
class _Call:
    """The inlined call that is being assembled. The kernel itself has no `end`, and no callers."""

    end: Label | None = None
    source: str = ""
    callers: tuple[str, ...] = ()


class _Assembler:
    def __init__(self, module: Module, threads: int) -> None:
        self.module, self.code = module, Code()
        self.sizes = {"shared": 0, "local": 0}
        self.constant_memory = bytearray()
        self.global_variables: list[NDArray[np.uint8]] = []
        # No function calls itself, so all the inlined copies of a block can use the same registers and memory.
        self._declared: dict[Block, dict[str, Any]] = {}
        fixed = {"%ntid.x": threads, "%ntid.y": 1, "%ntid.z": 1, "%tid.y": 0, "%tid.z": 0, "WARP_SZ": WARP_SIZE}
        names: dict[str, Any] = {name: self.code.constant(value) for name, value in fixed.items()}
        names |= {f"%{name}": enumerator("REG", name.replace(".", "_")) for name in _SPECIAL_REGISTERS}
        # Extern shared memory has no size, and begins where the rest ends.
        for variable in sorted(module.variables, key=lambda variable: variable.size == 0):
            names[variable.name] = self.place(variable, variable.space)
        self.module_scope: Scope = ChainMap(names)

    def place(self, variable: Variable, space: str) -> int | Memory:
        if space == "reg":
            return self.code.new_register()
        contents = variable.initial.ljust(variable.size, b"\0")
        if space == "global":
            padded = np.zeros(variable.size + variable.alignment, np.uint8)
            own = padded[-padded.ctypes.data % variable.alignment :][: variable.size]
            own[:] = np.frombuffer(contents, np.uint8)
            self.global_variables.append(own)
            return Memory(space, own.ctypes.data)
        if space == "const":
            self.constant_memory += bytes(-len(self.constant_memory) % variable.alignment) + contents
            return Memory(space, len(self.constant_memory) - variable.size)
        self.sizes[space] += -self.sizes[space] % variable.alignment + variable.size
        return Memory(space, self.sizes[space] - variable.size)

    def block(self, block: Block, outer: Scope, call: _Call) -> None:
        if block not in self._declared:
            self._declared[block] = {
                variable.name: self.place(variable, "local" if variable.space == "param" else variable.space)
                for variable in block.variables
            }
        labels = {item: Label() for item in block.items if isinstance(item, str)}
        scope = outer.new_child(self._declared[block] | labels)
        for item in block.items:
            if isinstance(item, str):
                labels[item].pc = len(self.code.steps)
            elif isinstance(item, Block):
                self.block(item, scope, call)
            else:
                self.statement(item, scope, call)

    def statement(self, statement: Statement, scope: Scope, call: _Call) -> None:
        source = statement.source or call.source or "an unknown line"
        try:
            code = Emitter(self.code, scope, statement, source, "local" if call.end else "const")
            if code.name in _DECODERS:
                _DECODERS[code.name](code)
            else:
                self.control(code, call, is_guarded=statement.guard is not None)
            code.finish()
        except Unsupported as error:
            detail = f" with `{error}`" if error.args else ""
            raise NotImplementedError(
                f"{self.module.entry.name}, {source}: the executor lacks the instruction `{statement.mnemonic}`{detail}"
            ) from None

    def control(self, code: Emitter, call: _Call, is_guarded: bool) -> None:
        code.flags("uni")
        if code.name == "bra" and isinstance(label := code.lookup(code.text()), Label):
            code.branch(label)
        elif code.name == "ret" and call.end:
            code.branch(call.end)
        elif code.name in ("ret", "exit", "trap"):
            code.emit("trap" if code.name == "trap" else "exit")
        elif code.name == "call":
            self.call(code, call, is_guarded)
        else:
            raise Unsupported

    def call(self, code: Emitter, caller: _Call, is_guarded: bool) -> None:
        parts = [code.texts()]
        while code.has_operand():
            parts.append(code.texts())
        results, (name,), arguments = parts if len(parts) == 3 else [[], *parts, []][:3]
        if name in ("__assertfail", "vprintf"):
            # The message of the one, or the format and the values of the other.
            pointers = [self.read_parameter(code, argument) for argument in arguments[:2]]
            code.emit("print" if name == "vprintf" else "assert", sources=pointers)
            return
        function = self.module.functions.get(name)
        if function is None or name in caller.callers:
            raise Unsupported(name)
        end = Label()
        if is_guarded:
            code.branch(end, unless=True)
        pairs = zip([*function.results, *function.parameters], [*results, *arguments], strict=True)
        scope = self.module_scope.new_child({formal.name: code.lookup(actual) for formal, actual in pairs})
        self.block(function.body, scope, _Call(end, code.source, (*caller.callers, name)))
        end.pc = len(self.code.steps)

    def read_parameter(self, code: Emitter, name: str) -> int:
        return code.emit("load", "b64", [code.temporary()], space="local", address=code.value(name), count=1)

    def kernel(self, entry: Function) -> list[slice]:
        """Assemble the kernel, and return the places of its parameters."""
        places: dict[str, Any] = {parameter.name: self.place(parameter, "const") for parameter in entry.parameters}
        self.block(entry.body, self.module_scope.new_child(places), _Call())
        self.code.steps.append(STRUCTS["Instruction"](opcode=ENUMS["OP_EXIT"]))
        self.code.sources.append("the kernel's end")
        for step, label in self.code.branches:
            step.offset = label.pc
        return [slice(places[each.name].address, places[each.name].address + each.size) for each in entry.parameters]


def assemble(text: str, threads: int, dynamic_shared_bytes: int = 0) -> Program:
    """Decode the one kernel in `text`. Raises NotImplementedError if any of its instructions is lacking."""
    if threads % WARP_SIZE or not 0 < threads <= 1024:
        raise ValueError(f"a program must be 1 to 32 whole warps, not {threads} threads")
    module = parse(text)
    assembler = _Assembler(module, threads)
    parameters, code = assembler.kernel(module.entry), assembler.code
    steps = (STRUCTS["Instruction"] * len(code.steps))(*code.steps)
    return Program(
        name=module.entry.name,
        threads=threads,
        steps=steps,
        sources=code.sources,
        constants=np.repeat(np.array(list(code.constants), np.uint64), WARP_SIZE),
        registers=share_registers(steps, code.registers),
        parameters=parameters,
        constant_memory=bytes(assembler.constant_memory),
        global_variables=assembler.global_variables,
        shared_bytes=assembler.sizes["shared"] + dynamic_shared_bytes,
        local_bytes=assembler.sizes["local"] + -assembler.sizes["local"] % 16,
    )
