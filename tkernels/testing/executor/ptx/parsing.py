"""PTX text as a tree of functions, blocks and statements. What an instruction means is left to the decoders."""

import re
import struct
from dataclasses import dataclass, field
from pathlib import PurePath

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INLINE_ASM = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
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
_HEADER = re.compile(r"\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_DECLARATOR = re.compile(r"([\w$%]+)(?:<(\d+)>)?(?:\[(\d*)\])?")


@dataclass(slots=True)
class Statement:
    guard: str | None
    mnemonic: str
    operands: list[str]
    source: str  # The Python file and line, in words.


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
    """A pair of braces. A string among its items is a label."""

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
    entry: Function
    functions: dict[str, Function]
    variables: list[Variable]


def literal(text: str, float_bits: int | None = None) -> int:
    """The bits of a number. `float_bits` is the width of the float that is expected, if one is."""
    is_hex_float = text[:2] in ("0f", "0F", "0d", "0D")
    if is_hex_float and float_bits in (None, 4 * len(text[2:])):
        return int(text[2:], 16)
    if is_hex_float:
        value = struct.unpack(">f" if text[1] in "fF" else ">d", bytes.fromhex(text[2:]))[0]
    elif float_bits in (32, 64) and "x" not in text:
        value = float(text)
    else:
        digits = text.removesuffix("U")
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0) % 2**64
    return int.from_bytes(struct.pack(">f" if float_bits == 32 else ">d", value))


def _variables(declaration: str) -> list[Variable]:
    head, _, initialiser = declaration.partition("=")
    space = re.search(r"\.(reg|param|local|shared|global|const)\b", head)
    kind = re.search(r"\.(?:pred|([busf])(8|16|32|64|128)(?:x2)?)\b", head)
    if space is None or kind is None or re.search(r"\.v\d|\]\s*\[", head) or re.search(r"[(\s{,][_a-z]", initialiser):
        raise NotImplementedError(f"the executor lacks the declaration `{declaration[:80]}`")
    width = int(kind[2] or 8) // 8
    alignment = re.search(r"\.align\s+(\d+)", head[: kind.start()])  # After the type, it describes a pointer's target.
    numbers = [literal(text, 8 * width if kind[1] == "f" else None) for text in re.findall(r"[-\w.]+", initialiser)]
    initial = b"".join((number % 256**width).to_bytes(width, "little") for number in numbers)
    variables = []
    for found in _DECLARATOR.finditer(re.sub(r"\.align\s+\d+|\.[\w:]+", "", head)):
        name, count, length = found.groups()
        size = width if length is None else width * int(length or len(numbers))
        for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
            variables.append(Variable(space[1], each, size, int(alignment[1]) if alignment else width, initial))
    return variables


def _function(header: str, body: Block) -> Function:
    found = _HEADER.match(header)
    assert found is not None
    results, parameters = (
        [variable for text in (found[part] or "").split(",") if text.strip() for variable in _variables(text)]
        for part in ("results", "parameters")
    )
    return Function(found["name"], results, parameters, body)


class _SourceLines:
    """Follows `.loc`. Triton's cache may hold PTX from another checkout, so a file is named without its folder."""

    def __init__(self, text: str) -> None:
        self._files = {number: PurePath(path) for number, path in _FILE.findall(text)}
        self._callers: dict[tuple[str, ...], list[tuple[PurePath, str]]] = {}
        self._last_own = "the kernel's start"

    def describe(self, loc: str) -> str | None:
        place, _, caller = loc.partition("inlined_at")
        file, line, column = place.replace(",", " ").split()[:3]
        if line == "0":
            return None
        frames = [(self._files.get(file, PurePath("?")), line), *self._callers.get(tuple(caller.split()), [])]
        self._callers[file, line, column] = frames
        own = [frame for frame in frames if frame[0].parent.parts[-2:] != ("triton", "language")]
        if not own:  # Triton 3.6 does not say where a function such as tl.sum was called.
            return f"{frames[0][0].name}:{line} after {self._last_own}"
        self._last_own = " called from ".join(f"{path.name}:{line}" for path, line in own)
        return self._last_own


def parse(text: str) -> Module:
    # LLVM counts the lines of inline assembly as if they were lines of the Python source.
    text = _INLINE_ASM.sub(lambda found: re.sub(r"\.loc\s.*", "", found[0]), text)
    text = _COMMENT.sub(lambda found: found[1] or "", text)
    lines, source = _SourceLines(text), ""
    top = Block()
    blocks, entries, functions = [top], [], {}
    for item in _ITEM.finditer(text):
        match item.lastgroup:
            case "operands":
                operands = _OPERAND.findall("".join(item["operands"].split()))
                blocks[-1].items.append(Statement(item["guard"], item["mnemonic"], operands, source))
            case "loc":
                source = lines.describe(item["loc"]) or source
            case "label":
                blocks[-1].items.append(item["label"])
            case "declaration":
                blocks[-1].variables += _variables(item["declaration"])
            case "open":
                blocks.append(Block())
                blocks[-2].items.append(blocks[-1])
            case "close":
                blocks.pop()
            case "body" if item["body"] == "{":
                blocks.append(Block())
                function = _function(item["header"], blocks[-1])
                functions[function.name] = function
                entries += [function] if item["kind"] == "entry" else []
                source = ""  # A function of libdevice has no lines of its own.
            case "unreadable":
                raise NotImplementedError(f"the executor cannot read `{item['unreadable']}`")
    if len(entries) != 1:
        raise ValueError(f"the PTX must hold one kernel, not {len(entries)}")
    return Module(entries[0], functions, top.variables)
