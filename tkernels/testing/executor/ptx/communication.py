"""Decoders of the instructions through which threads communicate: accesses, copies, shuffles, fences and barriers."""

from collections.abc import Callable
from typing import Any

from tkernels.testing.executor.ptx.arithmetic import BITS, FLOATS, INTEGERS
from tkernels.testing.executor.ptx.emitting import NONE, Emitter, Unsupported, bits_of
from tkernels.testing.executor.ptx.native import ENUMS, enumerator

_TYPES = (*BITS, *INTEGERS, *FLOATS)
_SPACES = ("global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_ORDERINGS = {
    "weak": [],
    "volatile": ["strong"],
    "relaxed": ["strong"],
    "acquire": ["strong", "acquire"],
    "release": ["strong", "release"],
    "acq_rel": ["strong", "acquire", "release"],
}
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
# These steer the caches, and change no result.
_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{cache}::{eviction}" for cache in ("L1", "L2") for eviction in _EVICTIONS),
)
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_MAX_ACCESS_BITS = 256


def _space(code: Emitter) -> str:
    return (code.optional(_SPACES) or "generic").partition("::")[0]


def _ordering(code: Emitter, default: str) -> list[str]:
    code.optional(_SCOPES)
    return _ORDERINGS[code.optional(_ORDERINGS) or default]


def _drop_hints(code: Emitter) -> None:
    while code.optional(_HINTS):
        pass
    if code.flags("L2::cache_hint") and code.has_operand():
        code.inputs(1)


def _length(code: Emitter, type: str, operands: list[int]) -> int:
    length = int((code.optional(("v2", "v4", "v8")) or "v1")[1:])
    if length != len(operands) or length * bits_of(type) << type.endswith("x2") > _MAX_ACCESS_BITS:
        raise Unsupported
    return length


def _load(code: Emitter) -> None:
    type, targets, place = code.required(_TYPES), code.targets(), code.address(_space(code))
    code.emit("load", type, targets, [], _ordering(code, "weak"), count=_length(code, type, targets), **place)
    _drop_hints(code)


def _store(code: Emitter) -> None:
    type, place = code.required(_TYPES), code.address(_space(code))
    values = code.vector(type)
    code.emit("store", type, [], values, _ordering(code, "weak"), count=_length(code, type, values), **place)
    _drop_hints(code)


def _excuse_first_guess(code: Emitter, place: dict[str, Any]) -> None:
    """LLVM builds an atomic that the target lacks from a plain load and a loop around a CAS. That load is no race."""
    for step, source in zip(reversed(code.code.steps), reversed(code.code.sources), strict=True):
        if source != code.source:
            return
        if (step.opcode, step.address, step.offset) == (ENUMS["OP_LOAD"], place["address"], place["offset"]):
            step.flags |= 1 << ENUMS["FLAG_STRONG"]


def _atomic(code: Emitter) -> None:
    type, mode = code.required(_TYPES), code.required((*_REDUCTIONS, "inc", "dec", "exch", "cas"))
    targets = code.targets() if code.name == "atom" else []
    place, values = code.address(_space(code)), code.vector(type)
    count = _length(code, type, values)
    if mode == "cas":
        values += code.inputs(1, type)
        _excuse_first_guess(code, place)
    code.flags("noftz")
    code.emit("atomic", type, targets, values, _ordering(code, "relaxed"), mode=mode, count=count, **place)
    _drop_hints(code)


def group_operation(code: Emitter, queue: str) -> None:
    """Close a group of asynchronous copies or products, or wait for all but the latest groups."""
    operation, count = code.required(("commit_group", "wait_group", "wait_all")), enumerator("QUEUE", queue)
    if operation != "wait_group":
        code.emit("commit", count=count, members=code.constant(-1))
    if operation != "commit_group":
        left = int(code.text(), 0) if operation == "wait_group" else 0
        code.emit("wait", count=count, offset=left, members=code.constant(-1))


def _copy(code: Emitter) -> None:
    code.required(("async",))
    if not code.optional(("ca", "cg")):
        group_operation(code, "copies")
        return
    code.required(("shared", "shared::cta"))
    code.required(("global",))
    target, source, size = code.address("shared"), code.address("global"), int(code.text(), 0)
    if size not in (4, 8, 16) or code.has_modifier("L2::cache_hint"):
        raise Unsupported
    read = code.inputs(1)[0] if code.has_operand() else code.constant(size)
    code.emit("copy", sources=[source["address"], code.constant(source["offset"]), read], count=size, **target)
    _drop_hints(code)


def _cvta(code: Emitter) -> None:
    opcode, space = "sub" if code.flags("to") else "add", _space(code)
    space = code.parameter_space if space == "param" else space
    window = 0 if space == "global" else enumerator("SPACE", space) << ENUMS["WINDOW_SHIFT"]
    code.emit(opcode, code.required(("u64",)), [code.target()], [*code.inputs(1), code.constant(window)])


def _create_policy(code: Emitter) -> None:
    code.required(("fractional",))
    code.emit("mov", code.required(("b64",)), [code.target()], [code.constant(0)])
    _drop_hints(code)
    code.inputs(code.has_operand(), "f32")


def _matrices(code: Emitter) -> None:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        code.required((modifier,))
    flags, everyone = code.flags("trans"), code.constant(-1)
    if code.name == "movmatrix":
        code.emit("move_matrix", "b16", [code.target()], code.inputs(1), members=everyone)
        return
    count = int(code.required(("x1", "x2", "x4"))[1:])
    code.required(("shared", "shared::cta"))
    targets = code.targets() if code.name == "ldmatrix" else []
    place = code.address("shared")
    opcode, values = ("load_matrix", []) if targets else ("store_matrix", code.vector("b32"))
    code.emit(opcode, "b16", targets, values, flags, count=count, members=everyone, **place)


def _collective(opcode: str, inputs: int, modes: tuple[str, ...], types: tuple[str, ...]) -> Callable[[Emitter], None]:
    def decode(code: Emitter) -> None:
        code.required(("sync",))
        mode, type, targets, values = code.required(modes), code.required(types), code.targets(), code.inputs(inputs)
        mode = "ballot" if opcode == "match" else mode  # match.any gives the lanes that agree with this one.
        code.emit(opcode, "pred" if opcode == "vote" else type, targets, values, mode=mode, members=code.inputs(1)[0])

    return decode


def _elect(code: Emitter) -> None:
    """The lowest lane is the leader."""
    code.required(("sync",))
    (leader, is_leader), lane = code.targets(), ENUMS["REG_LANEID"]
    lowest = code.emit("redux", "u32", [code.temporary()], [lane], mode="min", members=code.inputs(1)[0])
    code.emit("mov", "u32", [leader], [lowest])
    code.emit("compare", "u32", [is_leader], [lowest, lane], ["equal"])


def _active_mask(code: Emitter) -> None:
    code.emit("active_mask", code.required(("b32",)), [code.target()])


def _barrier(code: Emitter) -> None:
    code.required(("sync",))
    if code.flags("warp"):
        code.emit("warp_sync", members=code.inputs(1)[0])
        return
    code.flags("cta", "aligned")
    code.inputs(1)  # Its number does not matter, because all threads must reach the same instruction.
    code.emit("barrier")


def _fence(code: Emitter) -> None:
    if code.flags("proxy"):  # It shows stores to the tensor cores, which here see them at once.
        code.required(("async",))
        code.optional(("shared::cta", "global"))
        code.emit("nop")
        return
    code.optional(("sc", "acq_rel", "acquire", "release"))
    code.required((*_SCOPES, "gl"))
    code.emit("fence")


def _sleep(code: Emitter) -> None:
    code.emit("nop", code.required(("u32",)), [NONE], code.inputs(1))


def _grid_dependency(code: Emitter) -> None:
    """Launches run one after another, so there is nothing to wait for."""
    code.required(("wait", "launch_dependents"))
    code.emit("nop")


DECODERS: dict[str, Callable[[Emitter], None]] = {
    **dict.fromkeys(("ld", "ldu"), _load),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("ldmatrix", "stmatrix", "movmatrix"), _matrices),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("fence", "membar"), _fence),
    "activemask": _active_mask,
    "cp": _copy,
    "createpolicy": _create_policy,
    "cvta": _cvta,
    "elect": _elect,
    "griddepcontrol": _grid_dependency,
    "match": _collective("match", 1, ("any",), ("b32", "b64")),
    "nanosleep": _sleep,
    "redux": _collective("redux", 1, _REDUCTIONS, ("b32", "u32", "s32")),
    "shfl": _collective("shuffle", 3, ("up", "down", "bfly", "idx"), ("b32",)),
    "st": _store,
    "vote": _collective("vote", 1, ("all", "any", "uni", "ballot"), ("pred", "b32")),
}
