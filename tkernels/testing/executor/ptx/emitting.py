"""What a decoder works with: one statement's modifiers and operands, and the list that its steps are added to."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, enumerator
from tkernels.testing.executor.ptx.parsing import Statement, literal

NONE = ENUMS["REG_NONE"]
_NAME_AND_OFFSET = re.compile(r"([^+-]*)\+?(.*)")


class Unsupported(Exception):
    """The statement that is being decoded has a part that the executor lacks. The message names it."""


@dataclass(frozen=True, slots=True)
class Memory:
    """Where a variable lies."""

    space: str
    address: int


@dataclass(eq=False)
class Label:
    pc: int = -1


# What a name stands for. An int is an operand: a register, or the complement of a constant's number.
Scope = ChainMap[str, int | Memory | Label]


@dataclass
class Code:
    """The steps so far, each an `Instruction` of interface.h, with the source line of each."""

    steps: list[Any] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    constants: dict[int, int] = field(default_factory=dict)
    branches: list[tuple[Any, Label]] = field(default_factory=list)
    registers: int = ENUMS["REG_FIRST_FREE"]

    def __post_init__(self) -> None:
        self.temporaries = [self.new_register() for _ in range(8)]

    def new_register(self) -> int:
        self.registers += 1
        return self.registers - 1

    def constant(self, value: int) -> int:
        return ~self.constants.setdefault(value % 2**64, len(self.constants))


def bits_of(type: str) -> int:
    """The width of a PTX type, or of one half of a packed one."""
    found = re.match(r"[a-z]+(8|16|32|64)", type)
    return int(found[1]) if found else 8


@cache
def _type_number(type: str) -> int:
    return enumerator("TYPE", re.sub(r"^b(?=\d)", "u", type.removesuffix("x2")))


class Emitter:
    """One statement on its way to steps. A modifier or an operand that no decoder takes is an error, never ignored."""

    def __init__(self, code: Code, scope: Scope, statement: Statement, source: str, parameter_space: str) -> None:
        self.code, self.scope, self.source, self.parameter_space = code, scope, source, parameter_space
        self.name, *self._modifiers = statement.mnemonic.split(".")
        self._operands = statement.operands[::-1]
        self._temporaries = iter(code.temporaries)
        guard = statement.guard or "_"
        self._guard = self.register(guard.removeprefix("!"))
        self._flags = guard.startswith("!") << ENUMS["FLAG_GUARD_NEGATED"]

    def optional(self, choices: Collection[str]) -> str | None:
        """Take the first modifier that is among these, if there is one."""
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def required(self, choices: Collection[str]) -> str:
        if (modifier := self.optional(choices)) is None:
            raise Unsupported
        return modifier

    def flags(self, *choices: str) -> list[str]:
        """Take each of these modifiers that is present."""
        return [choice for choice in choices if self.optional((choice,))]

    def has_modifier(self, *choices: str) -> bool:
        return any(modifier in choices for modifier in self._modifiers)

    def has_operand(self) -> bool:
        return bool(self._operands)

    def text(self) -> str:
        """Take the next operand as it is written."""
        if not self._operands:
            raise Unsupported
        return self._operands.pop()

    def texts(self) -> list[str]:
        """Take the next operand, which may be a `{vector}`, a `(list)` or a `p|q` pair."""
        return re.findall(r"[^{}(),|]+", self.text())

    def finish(self) -> None:
        if self._modifiers or self._operands:
            raise Unsupported

    def lookup(self, name: str) -> int | Memory | Label:
        try:
            return self.scope[name]
        except KeyError:
            raise Unsupported(name) from None

    def register(self, name: str) -> int:
        found = NONE if name == "_" else self.lookup(name)
        if not isinstance(found, int) or found < 0:
            raise Unsupported(name)
        return found

    def temporary(self) -> int:
        return next(self._temporaries)

    def constant(self, value: int) -> int:
        return self.code.constant(value)

    def value(self, text: str, type: str = "b64") -> int:
        """A register, a number, a variable's address or a negated predicate, as an operand."""
        if text[0] in "-0123456789":
            return self.constant(literal(text, int(type[1:]) if type in ("f32", "f64") else None))
        if text[0] == "!":
            return self.emit("xor", "pred", [self.temporary()], [self.value(text[1:]), self.constant(1)])
        name, _, offset = text.partition("+")
        found = self.lookup(name)
        if isinstance(found, Memory):
            return self.constant(found.address + literal(offset or "0"))
        if isinstance(found, Label) or offset:
            raise Unsupported(text)
        return found

    def target(self) -> int:
        return self.register(self.text())

    def targets(self) -> list[int]:
        return [self.register(text) for text in self.texts()]

    def inputs(self, count: int, type: str = "b64") -> list[int]:
        return [self.value(self.text(), type) for _ in range(count)]

    def vector(self, type: str) -> list[int]:
        return [self.value(text, type) for text in self.texts()]

    def address(self, space: str) -> dict[str, Any]:
        """Take an operand such as `[name+8]`, and give the fields of a step that accesses it."""
        parts = _NAME_AND_OFFSET.fullmatch(self.text().strip("[]"))
        assert parts is not None
        variable = self.scope.get(parts[1])
        if isinstance(variable, Memory):
            space = variable.space
        space = self.parameter_space if space == "param" else space
        return {"space": space, "address": self.value(parts[1]), "offset": int(parts[2] or "0", 0)}

    def emit(
        self,
        opcode: str,
        type: str = "b32",
        targets: Sequence[int] = (),
        sources: Sequence[int] = (),
        flags: Iterable[str] = (),
        *,
        source_type: str | None = None,
        second_type: str | None = None,
        mode: str = "none",
        rounding: str = "rn",
        space: str = "generic",
        **numbers: int,
    ) -> int:
        """Add a step, and return the register of its result. A type such as `f16x2` makes it a packed one."""
        bits = self._flags | type.endswith("x2") << ENUMS["FLAG_PACKED"]
        for flag in flags:
            bits |= 1 << enumerator("FLAG", flag)
        step = STRUCTS["Instruction"](
            opcode=enumerator("OP", opcode),
            flags=bits,
            guard=self._guard,
            type=_type_number(type),
            source_type=_type_number(source_type or type),
            second_type=_type_number(second_type or type),
            mode=enumerator("MODE", mode),
            rounding=enumerator("ROUND", rounding),
            space=enumerator("SPACE", space),
            targets=tuple(targets),
            sources=tuple(sources),
            **numbers,
        )
        self.code.steps.append(step)
        self.code.sources.append(self.source)
        self._flags |= 1 << ENUMS["FLAG_CONTINUED"]
        return targets[0] if targets else NONE

    def branch(self, label: Label, *, unless: bool = False) -> None:
        """Go to `label` where the guard holds, or with `unless` where it does not."""
        self.emit("branch")
        self.code.steps[-1].flags ^= unless << ENUMS["FLAG_GUARD_NEGATED"]
        self.code.branches.append((self.code.steps[-1], label))
