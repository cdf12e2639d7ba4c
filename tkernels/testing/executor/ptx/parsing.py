"""Parses PTX text into a tree of functions, blocks and statements. The decoders give the statements their meaning."""

import re
import struct
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

# It also matches strings, in group 1, so that `//` inside a string is not taken for a comment.
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INLINE_ASM = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
# One item of the text. `parse` tells the alternatives apart by the name of the last group in each.
_ITEM = re.compile(
    r"""\s*(?:
        \.loc\s(?P<loc>[^\n]*)
      | (?P<ignored>\.(?:version|target|address_size|file)\b[^\n]* | \.section[^}]*\} | \.pragma[^;]*; | ;)
      | (?P<label>[\w$%]+)\s*:
      | (?P<open>\{)
      | (?P<close>\})
      | (?:\.(?:visible|weak|extern)\s+)*\.(?P<kind>entry|func)\b(?P<header>[^{;]*)(?P<body>[{;])
      | (?P<declaration>\.[^;]*);
      | (?:@(?P<guard>!?[\w$%]+)\s+)?(?P<mnemonic>[\w.:]+)(?P<operands>[^;]*);
      | (?P<unreadable>\S[^\n]*)
    )""",
    re.VERBOSE,
)
# What follows `.entry` or `.func`: `(results) name (parameters)`.
_HEADER = re.compile(r"\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
# A declared name: `name`, or `name<count>` for numbered registers, or `name[length]` for an array.
_DECLARATOR = re.compile(r"([\w$%]+)(?:<(\d+)>)?(?:\[(\d*)\])?")


@dataclass(slots=True)
class Statement:
    """One instruction. In `@!p add.s32 a, b, c;` the guard is `!p`, and the mnemonic is `add.s32`."""

    guard: str | None
    mnemonic: str
    operands: list[str]
    source: str  # The Python file and line that it came from, for messages. It is empty if they are unknown.


@dataclass
class Variable:
    """A register, or memory in a state space. Extern shared memory has no size."""

    space: str
    name: str
    size: int = 0
    alignment: int = 1
    initial: bytes = b""


@dataclass(eq=False)
class Block:
    """The contents of a pair of braces. A string among its items is a label."""

    items: list["Statement | Block | str"] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


@dataclass
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    body: Block


@dataclass
class Module:
    """A whole PTX file. `entry` is its kernel."""

    entry: Function
    functions: dict[str, Function]
    variables: list[Variable]


def parse(text: str) -> Module:
    """Parse PTX that holds exactly one kernel."""
    # LLVM counts the lines of inline assembly as if they were lines of the Python source, so their `.loc`s are wrong.
    text = _INLINE_ASM.sub(lambda found: re.sub(r"\.loc\s.*", "", found[0]), text)
    text = _COMMENT.sub(lambda found: found[1] or "", text)

    source_lines = _SourceLines(text)
    source = ""
    top_level = Block()
    open_blocks = [top_level]
    entries = []
    functions = {}
    for item in _ITEM.finditer(text):
        match item.lastgroup:
            case "operands":
                operands = _OPERAND.findall("".join(item["operands"].split()))
                open_blocks[-1].items.append(Statement(item["guard"], item["mnemonic"], operands, source))
            case "loc":
                source = source_lines.describe(item["loc"]) or source
            case "label":
                open_blocks[-1].items.append(item["label"])
            case "declaration":
                open_blocks[-1].variables += _parse_declaration(item["declaration"])
            case "open":
                block = Block()
                open_blocks[-1].items.append(block)
                open_blocks.append(block)
            case "close":
                open_blocks.pop()
            case "body" if item["body"] == "{":  # A header that ends in `;` only declares the function.
                function = _parse_header(item["header"])
                open_blocks.append(function.body)
                functions[function.name] = function
                if item["kind"] == "entry":
                    entries.append(function)
                source = ""  # A function of libdevice has no lines of its own.
            case "unreadable":
                raise NotImplementedError(f"the executor cannot read `{item['unreadable']}`")

    if len(entries) != 1:
        raise ValueError(f"the PTX must hold one kernel, not {len(entries)}")
    return Module(entries[0], functions, top_level.variables)


def _parse_header(header: str) -> Function:
    """The function that a header describes, with a body that is still empty."""
    found = _HEADER.match(header)
    assert found is not None
    return Function(found["name"], _parse_list(found["results"]), _parse_list(found["parameters"]), body=Block())


def _parse_list(declarations: str | None) -> list[Variable]:
    variables = []
    for declaration in (declarations or "").split(","):
        if declaration.strip():
            variables += _parse_declaration(declaration)
    return variables


def _parse_declaration(declaration: str) -> list[Variable]:
    """Parse a declaration such as `.reg .b32 %r<4>` or `.global .align 4 .b8 table[2] = {1, 2}`."""
    head, _, initialiser = declaration.partition("=")
    space = re.search(r"\.(reg|param|local|shared|global|const)\b", head)
    type = re.search(r"\.(?:pred|(?P<kind>[busf])(?P<bits>8|16|32|64|128)(?:x2)?)\b", head)
    is_vector_or_matrix = re.search(r"\.v\d|\]\s*\[", head)
    initialiser_has_name = re.search(r"[(\s{,][_a-z]", initialiser)
    if space is None or type is None or is_vector_or_matrix or initialiser_has_name:
        raise NotImplementedError(f"the executor lacks the declaration `{declaration[:80]}`")

    bits = int(type["bits"] or 8)
    width = bits // 8
    # An `.align` after the type describes what a pointer points to, and not the variable.
    declared_alignment = re.search(r"\.align\s+(\d+)", head[: type.start()])
    alignment = int(declared_alignment[1]) if declared_alignment else width

    float_bits = bits if type["kind"] == "f" else None
    numbers = [literal(text, float_bits) for text in re.findall(r"[-\w.]+", initialiser)]
    initial = b"".join((number % 256**width).to_bytes(width, "little") for number in numbers)

    variables = []
    without_directives = re.sub(r"\.align\s+\d+|\.[\w:]+", "", head)
    for found in _DECLARATOR.finditer(without_directives):
        name, count, length = found.groups()
        # An array that is declared with `[]` is as long as its initialiser.
        size = width if length is None else width * int(length or len(numbers))
        names = [f"{name}{number}" for number in range(int(count))] if count else [name]
        variables += [Variable(space[1], each, size, alignment, initial) for each in names]
    return variables


def literal(text: str, float_bits: int | None = None) -> int:
    """The bits of a number in PTX. If a float is expected, `float_bits` is its width."""
    # `0f` or `0d` begins the bits of a float32 or a float64, in hexadecimal.
    if text[:2] in ("0f", "0F", "0d", "0D"):
        digits = text[2:]
        if float_bits in (None, 4 * len(digits)):
            return int(digits, 16)
        (value,) = struct.unpack(">f" if text[1] in "fF" else ">d", bytes.fromhex(digits))
    elif float_bits in (32, 64) and "x" not in text:
        value = float(text)
    else:
        digits = text.removesuffix("U")
        is_octal = re.fullmatch(r"-?0\d+", digits)
        return int(digits, 8 if is_octal else 0) % 2**64
    return int.from_bytes(struct.pack(">f" if float_bits == 32 else ">d", value))


class _Frame(NamedTuple):
    path: PurePath
    line: str

    def __str__(self) -> str:
        # The folder is left out, because Triton's cache may hold PTX from another checkout.
        return f"{self.path.name}:{self.line}"


class _SourceLines:
    """Turns each `.loc` directive into a description of the line of Python that it stands for."""

    def __init__(self, text: str) -> None:
        self._files = {number: PurePath(path) for number, path in _FILE.findall(text)}
        # The call stack, innermost first, of each file, line and column that has been seen.
        self._stacks: dict[tuple[str, ...], list[_Frame]] = {}
        self._latest_user_line = "the kernel's start"

    def describe(self, loc: str) -> str | None:
        """Describe `file line column`, which may go on to `inlined_at file line column`. Line 0 gives None."""
        place, _, caller = loc.partition("inlined_at")
        file, line, column = place.replace(",", " ").split()[:3]
        if line == "0":
            return None

        frame = _Frame(self._files.get(file, PurePath("?")), line)
        stack = [frame, *self._stacks.get(tuple(caller.split()), [])]
        self._stacks[file, line, column] = stack

        user_frames = [each for each in stack if each.path.parent.parts[-2:] != ("triton", "language")]
        if not user_frames:  # Triton 3.6 does not say where a function such as `tl.sum` was called.
            return f"{frame} after {self._latest_user_line}"
        self._latest_user_line = " called from ".join(map(str, user_frames))
        return self._latest_user_line
