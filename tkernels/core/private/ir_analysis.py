"""torch's private analysis of Triton's IR, by which `torch.compile` finds the arguments that a kernel writes.

tests/triton/test_accesses.py fails when a release changes it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tkernels.core.processes.imports import import_apart

# The operands from which these ops take their pointer. The others are offsets and conditions.
_POINTER_OPERANDS = {
    "tt.addptr": slice(1),
    "tt.advance": slice(1),
    "tt.make_tensor_ptr": slice(1),
    "tt.make_tensor_descriptor": slice(1),
    "arith.select": slice(1, None),
}
# A pointer that comes out of one of these was data, and belongs to no parameter.
_ADDRESS_MAKERS = ("tt.int_to_ptr", "tt.load")


class PointerFlow:
    """Traces a kernel's memory accesses back to its parameters. It raises for IR that torch cannot follow."""

    def __init__(self, module: Any, kernel: str, parameters: int) -> None:
        self._torch = import_apart("torch._higher_order_ops.triton_kernel_wrap")
        self._functions = self._torch.ttir_to_functions(module)
        self._kernel = kernel
        every_op = (op for ops in self._functions.values() for makers in ops.values() for op in makers)
        # A position past the parameters of every function.
        self._elsewhere = max([parameters, *(len(op.args) for op in every_op if op.name == "tt.call")])

    def sources(self, accesses: Collection[str]) -> tuple[set[int], bool]:
        """The positions of the parameters that these kinds of op reach, and whether they also reach other memory."""
        # torch follows only stores, and only to parameters. So the ops in question are shown to it as stores, and all
        # other memory as one more parameter.
        elsewhere = self._torch.Param(self._elsewhere)

        def shown(op: Any) -> list[Any]:
            if op.name == "tt.call":  # Of a function that is not inlined, which gets the extra parameter too.
                return [replace(op, args=[*op.args, *[elsewhere] * (self._elsewhere + 1 - len(op.args))])]
            if op.name == "tt.elementwise_inline_asm" and not op.is_pure:
                return [op]
            operands = [elsewhere] if op.name in _ADDRESS_MAKERS else op.args
            as_value = replace(op, name="value", args=operands[_POINTER_OPERANDS.get(op.name, slice(None))])
            as_store = replace(op, name="tt.store", args=op.args[:1])
            return [as_value, as_store] if op.name in accesses else [as_value]

        functions = {name: ops.copy() for name, ops in self._functions.items()}
        for ops in functions.values():
            ops.update({result: [each for op in makers for each in shown(op)] for result, makers in ops.items()})
        reached = self._stored_to(functions, self._elsewhere + 1)
        return reached - {self._elsewhere}, self._elsewhere in reached

    def _stored_to(self, functions: Any, count: int) -> set[int]:
        wrap = self._torch
        wrap.get_tma_stores.reset()
        if hasattr(wrap, "analyze_kernel_mutations"):  # Until torch 2.11.
            wrap.analyze_kernel_mutations.reset()
            is_stored = wrap.analyze_kernel_mutations(functions, self._kernel, count)
            return {at for at in range(count) if is_stored[at]}
        import_apart("torch._inductor.dependencies")
        wrap.analyze_kernel_access.reset()
        found = wrap.analyze_kernel_access(functions, self._kernel, count, tuple(map(str, range(count))), None)
        return {int(each.name) for each in found.read_writes.writes}
