"""The tools of a *decoder*, which is a function that turns one PTX statement into steps.

A statement such as `add.sat.s32 %r1, %r2, 5` has a name, *modifiers* after the dots, and operands. A decoder takes
these one by one from an `Emitter`, and emits steps into the kernel's `Assembly`. The operands are taken in the order in
which they are written, so the order of a decoder's calls matters.

In a step, an operand is an int: the number of a register, or the bitwise complement of the number of a constant.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS, enumerator
from tkernels.testing.executor.ptx.parsing import Statement, literal

# As a guard, this register means that there is none. As a target, it takes a result that nobody wants.
NONE = ENUMS["REG_NONE"]

_TEMPORARIES = 8
_NAME_AND_OFFSET = re.compile(r"(?P<name>[^+-]*)\+?(?P<offset>.*)")
# Every clock counts the launch's instructions. This is how far each register is shifted.
_CLOCKS = {"%clock": 0, "%clock64": 0, "%clock_hi": 32, "%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}
# Each mask of lanes is `(first << lane) + second`.
_LANE_MASKS = {
    "%lanemask_eq": (1, 0),
    "%lanemask_lt": (1, -1),
    "%lanemask_le": (2, -1),
    "%lanemask_ge": (-1, 0),
    "%lanemask_gt": (-2, 0),
}


class Unsupported(Exception):
    """The statement that is being decoded has a part that the executor lacks. A message, if any, names that part."""


@dataclass(frozen=True, slots=True)
class Memory:
    """The state space of a variable, such as "shared", and its address there."""

    space: str
    address: int


@dataclass(eq=False)
class Label:
    """The destination of a branch. `pc` is the position of a step, and it is -1 until the label has been placed."""

    pc: int = -1


# What each name stands for: an operand, a variable in memory, or a label.
Scope = ChainMap[str, int | Memory | Label]


@dataclass
class Assembly:
    """The steps of a kernel so far, with the constants and the registers that they use."""

    # Each is an `Instruction` of interface.h.
    steps: list[Any] = field(default_factory=list)
    # For each step, the line of Python that it came from.
    sources: list[str] = field(default_factory=list)
    # The number of each constant, by its bits.
    constants: dict[int, int] = field(default_factory=dict)
    # Each step that branches, with its label. The destinations are filled in at the end.
    branches: list[tuple[Any, Label]] = field(default_factory=list)
    registers: int = ENUMS["REG_FIRST_FREE"]

    def __post_init__(self) -> None:
        # These hold intermediate values within one statement, so all statements can use the same ones.
        self.temporaries = [self.new_register() for _ in range(_TEMPORARIES)]

    def new_register(self) -> int:
        self.registers += 1
        return self.registers - 1

    def constant(self, value: int) -> int:
        """The operand for a constant."""
        number = self.constants.setdefault(value % 2**64, len(self.constants))
        return ~number


def bits_of(type: str) -> int:
    """The width of a PTX type. For a packed type, such as `f16x2`, it is the width of one half."""
    found = re.match(r"[a-z]+(8|16|32|64)", type)
    return int(found[1]) if found else 8


def is_packed(type: str) -> bool:
    """Whether a PTX type holds two values in one register."""
    return type.endswith("x2")


@cache
def _type_number(type: str) -> int:
    """The `Type` of interface.h for a PTX type. Plain bits, such as `b32`, count as unsigned."""
    return enumerator("TYPE", re.sub(r"^b(?=\d)", "u", type.removesuffix("x2")))


_PACKED = 1 << ENUMS["FLAG_PACKED"]
_GUARD_NEGATED = 1 << ENUMS["FLAG_GUARD_NEGATED"]
_CONTINUED = 1 << ENUMS["FLAG_CONTINUED"]


class Emitter:
    """One statement that is being decoded. A modifier or an operand that its decoder does not take is an error.

    Args:
        source: The line of Python that the statement came from.
        parameter_space: Where `.param` variables lie: "const" in the kernel, and "local" in a function that it calls.
    """

    def __init__(
        self, assembly: Assembly, scope: Scope, statement: Statement, source: str, parameter_space: str
    ) -> None:
        self.assembly = assembly
        self.scope = scope
        self.source = source
        self.parameter_space = parameter_space
        self.name, *self._modifiers = statement.mnemonic.split(".")
        self._operands = statement.operands[::-1]  # Reversed, so that `pop` takes the next.
        self._temporaries = iter(assembly.temporaries)

        # The *guard* is the predicate in `@p` or `@!p`. The statement runs only in the lanes where it holds.
        guard = statement.guard or "_"
        self._guard = self.register(guard.removeprefix("!"))
        # The flags that every further step of this statement gets.
        self._common_flags = _GUARD_NEGATED if guard.startswith("!") else 0

    def finish(self) -> None:
        """Raise if the decoder has left a modifier or an operand, since ignoring it could change the result."""
        if self._modifiers or self._operands:
            raise Unsupported

    # Taking modifiers

    def optional(self, choices: Collection[str]) -> str | None:
        """Take the first modifier that is among these, if there is one."""
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def required(self, choices: Collection[str]) -> str:
        """Take the first modifier that is among these. There must be one."""
        if (modifier := self.optional(choices)) is None:
            raise Unsupported
        return modifier

    def require_all(self, *modifiers: str) -> None:
        """Take each of these modifiers. All must be present."""
        for modifier in modifiers:
            self.required((modifier,))

    def flags(self, *choices: str) -> list[str]:
        """Take each of these modifiers that is present."""
        return [choice for choice in choices if self.optional((choice,))]

    def has_modifier(self, *choices: str) -> bool:
        """Whether one of these modifiers is present. It is not taken."""
        return any(modifier in choices for modifier in self._modifiers)

    # Taking operands

    def has_operand(self) -> bool:
        return bool(self._operands)

    def text(self) -> str:
        """Take the next operand as it is written."""
        if not self._operands:
            raise Unsupported
        return self._operands.pop()

    def texts(self) -> list[str]:
        """Take the next operand, which may be a `{vector}`, a `(list)` or a `p|q` pair, and return its parts."""
        return re.findall(r"[^{}(),|]+", self.text())

    def target(self) -> int:
        """Take the next operand as a register to write."""
        return self.register(self.text())

    def targets(self) -> list[int]:
        """Take the next operand as one register to write, or as several."""
        return [self.register(text) for text in self.texts()]

    def input(self, type: str = "b64") -> int:
        """Take the next operand as a value to read."""
        return self.value(self.text(), type)

    def inputs(self, count: int, type: str = "b64") -> list[int]:
        return [self.input(type) for _ in range(count)]

    def vector(self, type: str) -> list[int]:
        """Take the next operand as one value to read, or as several."""
        return [self.value(text, type) for text in self.texts()]

    def address(self, space: str) -> dict[str, Any]:
        """Take an operand such as `[name+8]`. Return the `space`, `address` and `offset` of a step that accesses it."""
        parts = _NAME_AND_OFFSET.fullmatch(self.text().strip("[]"))
        assert parts is not None
        variable = self.scope.get(parts["name"])
        if isinstance(variable, Memory):
            space = variable.space
        if space == "param":
            space = self.parameter_space
        return {"space": space, "address": self.value(parts["name"]), "offset": int(parts["offset"] or "0", 0)}

    # Making the operands of steps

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
        """A register that is free until the end of this statement."""
        return next(self._temporaries)

    def constant(self, value: int) -> int:
        return self.assembly.constant(value)

    def all_lanes(self) -> int:
        """The `members` of a step in which the whole warp takes part."""
        return self.constant(-1)

    def value(self, text: str, type: str = "b64") -> int:
        """The operand for a number, a negated predicate, a variable's address or a register."""
        if text[0] in "-0123456789":
            float_bits = int(type[1:]) if type in ("f32", "f64") else None
            return self.constant(literal(text, float_bits))
        if text[0] == "!":
            return self.emit("xor", "pred", [self.temporary()], [self.value(text[1:]), self.constant(1)])
        if text in _CLOCKS:
            time = self.emit("clock", "u64", [self.temporary()])
            return self.emit("shr", "u64", [time], [time, self.constant(_CLOCKS[text])])
        if text in _LANE_MASKS:
            first, second = map(self.constant, _LANE_MASKS[text])
            shifted = self.emit("shl", "b32", [self.temporary()], [first, ENUMS["REG_LANEID"]])
            return self.emit("add", "u32", [shifted], [shifted, second])

        name, _, offset = text.partition("+")
        found = self.lookup(name)
        if isinstance(found, Memory):
            return self.constant(found.address + literal(offset or "0"))
        if isinstance(found, Label) or offset:
            raise Unsupported(text)
        return found

    # Adding steps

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
        """Add a step, and return its first target.

        The strings name enumerators of interface.h, and `numbers` sets further fields of its `Instruction`.
        """
        bits = self._common_flags
        if is_packed(type):
            bits |= _PACKED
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
        self.assembly.steps.append(step)
        self.assembly.sources.append(self.source)
        self._common_flags |= _CONTINUED
        return targets[0] if targets else NONE

    def branch(self, label: Label, *, unless: bool = False) -> None:
        """Go to `label` in the lanes where the guard holds. With `unless`, go in those where it does not."""
        self.emit("branch")
        step = self.assembly.steps[-1]
        if unless:
            step.flags ^= _GUARD_NEGATED
        self.assembly.branches.append((step, label))


Decoder = Callable[[Emitter], None]
