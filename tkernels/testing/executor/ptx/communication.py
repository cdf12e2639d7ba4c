"""The decoders of the PTX instructions by which threads communicate: accesses, copies, shuffles, fences and barriers.

`DECODERS`, at the end, maps each instruction to its decoder.
"""

from typing import Any

from tkernels.testing.executor.ptx import bulk
from tkernels.testing.executor.ptx.arithmetic import BITS, FLOATS, INTEGERS
from tkernels.testing.executor.ptx.emitting import NONE, Decoder, Emitter, Unsupported, bits_of, is_packed
from tkernels.testing.executor.ptx.native import ENUMS, enumerator

_TYPES = (*BITS, *INTEGERS, *FLOATS)
_SPACES = ("global", "shared", "shared::cta", "local", "const", "param", "param::entry", "param::func")
_SCOPES = ("cta", "cluster", "gpu", "sys")
# The flags of each memory ordering. Two *strong* accesses never race with each other.
_ORDERINGS = {
    "weak": [],
    "volatile": ["strong"],
    "relaxed": ["strong"],
    "acquire": ["strong", "acquire"],
    "release": ["strong", "release"],
    "acq_rel": ["strong", "acquire", "release"],
}
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
# These modifiers only steer the caches, and change no result.
_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{cache}::{eviction}" for cache in ("L1", "L2") for eviction in _EVICTIONS),
)
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
_MAX_ACCESS_BITS = 256


# Modifiers that many instructions share


def _take_space(code: Emitter) -> str:
    """The state space, without a qualifier such as `::cta`."""
    space = code.optional(_SPACES) or "generic"
    return space.partition("::")[0]


def _take_ordering(code: Emitter, *, default: str) -> list[str]:
    """The flags of the memory ordering and its scope."""
    return [*_ORDERINGS[code.optional(_ORDERINGS) or default], *_scope_flags(code.optional(_SCOPES))]


def _scope_flags(scope: str | None) -> list[str]:
    return ["within_program"] if scope in ("cta", "cluster") else []  # A cluster is always one program here.


def _take_vector_length(code: Emitter, type: str, operands: list[int]) -> int:
    """The number of elements in an access, which must be that of its operands."""
    vector = code.optional(("v2", "v4", "v8"))
    length = int(vector[1:]) if vector else 1
    element_bits = 2 * bits_of(type) if is_packed(type) else bits_of(type)
    if length != len(operands) or length * element_bits > _MAX_ACCESS_BITS:
        raise Unsupported
    return length


def _drop_cache_hints(code: Emitter) -> None:
    while code.optional(_HINTS):
        pass
    if code.flags("L2::cache_hint") and code.has_operand():
        code.input()  # The cache policy.


# Loads, stores and atomics


def _load(code: Emitter) -> None:
    type = code.required(_TYPES)
    targets = code.targets()
    place = code.address(_take_space(code))
    flags = _take_ordering(code, default="weak")
    count = _take_vector_length(code, type, targets)
    code.emit("load", type, targets, flags=flags, count=count, **place)
    _drop_cache_hints(code)


def _store(code: Emitter) -> None:
    type = code.required(_TYPES)
    place = code.address(_take_space(code))
    values = code.vector(type)
    flags = _take_ordering(code, default="weak")
    count = _take_vector_length(code, type, values)
    code.emit("store", type, sources=values, flags=flags, count=count, **place)
    _drop_cache_hints(code)


def _atomic(code: Emitter) -> None:
    """`atom`, which returns the old value, and `red`, which does not."""
    type = code.required(_TYPES)
    mode = code.required((*_REDUCTIONS, "inc", "dec", "exch", "cas"))
    targets = code.targets() if code.name == "atom" else []
    place = code.address(_take_space(code))
    values = code.vector(type)
    count = _take_vector_length(code, type, values)
    if mode == "cas":
        values.append(code.input(type))
        _make_initial_load_strong(code, place)

    code.flags("noftz")
    flags = _take_ordering(code, default="relaxed")
    code.emit("atomic", type, targets, values, flags, mode=mode, count=count, **place)
    _drop_cache_hints(code)


def _make_initial_load_strong(code: Emitter, place: dict[str, Any]) -> None:
    """Keep the load that comes before a compare-and-swap from counting as a race.

    LLVM builds an atomic that the target lacks from a plain load and a loop around a compare-and-swap. The load only
    supplies a first guess. It is recognised by having the same address and the same line of Python.
    """
    for step, source in zip(reversed(code.assembly.steps), reversed(code.assembly.sources), strict=True):
        if source != code.source:
            return
        if step.opcode == ENUMS["OP_LOAD"] and (step.address, step.offset) == (place["address"], place["offset"]):
            step.flags |= 1 << ENUMS["FLAG_STRONG"]


def _convert_address(code: Emitter) -> None:
    """`cvta` makes a generic address from an address in a state space. With `.to`, it does the reverse."""
    opcode = "sub" if code.flags("to") else "add"
    space = _take_space(code)
    if space == "param":
        space = code.parameter_space
    # A generic address has its space in its top byte, except that a global address is simply the host's.
    window = 0 if space == "global" else enumerator("SPACE", space) << ENUMS["WINDOW_SHIFT"]
    code.emit(opcode, code.required(("u64",)), [code.target()], [code.input(), code.constant(window)])


def _create_cache_policy(code: Emitter) -> None:
    """The executor has no caches, so every policy is 0."""
    code.require_all("fractional")
    code.emit("mov", code.required(("b64",)), [code.target()], [code.constant(0)])
    _drop_cache_hints(code)
    if code.has_operand():
        code.input("f32")  # The fraction.


def _matrices(code: Emitter) -> None:
    """Load, store or transpose 8 x 8 matrices whose elements are spread over a warp."""
    code.require_all("sync", "aligned", "m8n8", "b16")
    flags = code.flags("trans")
    members = code.all_lanes()
    if code.name == "movmatrix":
        code.emit("move_matrix", "b16", [code.target()], [code.input()], members=members)
        return

    count = int(code.required(("x1", "x2", "x4"))[1:])
    code.required(("shared", "shared::cta"))
    if code.name == "ldmatrix":
        targets = code.targets()
        place = code.address("shared")
        code.emit("load_matrix", "b16", targets, flags=flags, count=count, members=members, **place)
    else:
        place = code.address("shared")
        values = code.vector("b32")
        code.emit("store_matrix", "b16", sources=values, flags=flags, count=count, members=members, **place)


# Asynchronous work


def _copy(code: Emitter) -> None:
    """`cp.async`, which starts a copy from global to shared memory, and its commits and waits."""
    code.require_all("async")
    if code.flags("bulk"):
        bulk.copy(code)
        return
    if not code.optional(("ca", "cg")):
        group_operation(code, "copies")
        return

    code.required(("shared", "shared::cta"))
    code.require_all("global")
    target = code.address("shared")
    source = code.address("global")
    size = int(code.text(), 0)
    if size not in (4, 8, 16) or code.has_modifier("L2::cache_hint"):
        raise Unsupported
    bytes_to_read = code.input() if code.has_operand() else code.constant(size)
    sources = [source["address"], code.constant(source["offset"]), bytes_to_read]
    code.emit("copy", sources=sources, count=size, **target)
    _drop_cache_hints(code)


def group_operation(code: Emitter, queue: str) -> None:
    """Commit a group of asynchronous work, or wait for groups. `queue` is "copies" or "products".

    `wait_group N` waits for all but the latest N groups. `wait_all` commits, and then waits for all.
    """
    operation = code.required(("commit_group", "wait_group", "wait_all"))
    queue_number = enumerator("QUEUE", queue)
    if operation in ("commit_group", "wait_all"):
        code.emit("commit", count=queue_number, members=code.all_lanes())
    if operation in ("wait_group", "wait_all"):
        groups_left = int(code.text(), 0) if operation == "wait_group" else 0
        code.emit("wait", count=queue_number, offset=groups_left, members=code.all_lanes())


# Exchanges between the lanes of a warp


def _collective(opcode: str, *, inputs: int, modes: tuple[str, ...], types: tuple[str, ...]) -> Decoder:
    """Make the decoder of an instruction whose last operand is a mask of the lanes that take part."""

    def decode(code: Emitter) -> None:
        code.require_all("sync")
        mode = code.required(modes)
        type = code.required(types)
        targets = code.targets()
        values = code.inputs(inputs)
        members = code.input()
        if opcode == "match":  # Like a ballot, `match.any` gives a mask: that of the lanes that agree with this one.
            mode = "ballot"
        if opcode == "vote":  # Its type is that of its result, but a step needs that of its input.
            type = "pred"
        code.emit(opcode, type, targets, values, mode=mode, members=members)

    return decode


def _elect(code: Emitter) -> None:
    """Choose a leader among some lanes. Here it is always the lowest."""
    code.require_all("sync")
    leader, is_leader = code.targets()
    lane = ENUMS["REG_LANEID"]
    lowest = code.emit("redux", "u32", [code.temporary()], [lane], mode="min", members=code.input())
    code.emit("mov", "u32", [leader], [lowest])
    code.emit("compare", "u32", [is_leader], [lowest, lane], ["equal"])


def _active_mask(code: Emitter) -> None:
    code.emit("active_mask", code.required(("b32",)), [code.target()])


# Barriers, fences and waits


def _barrier(code: Emitter) -> None:
    code.require_all("sync")
    if code.flags("warp"):
        code.emit("warp_sync", members=code.input())
        return
    code.flags("cta", "aligned")
    code.input()  # The barrier's number does not matter, because all threads must reach the same instruction.
    code.emit("barrier")


def _fence(code: Emitter) -> None:
    if code.flags("tensormap::generic"):  # This fence makes a new tensor map visible. Here it is visible at once.
        code.require_all("proxy")
        code.required(_SCOPES)
        if code.required(("acquire", "release")) == "acquire":
            code.address("generic")
            code.input()  # The map's size.
        code.emit("nop")
        return
    if code.flags("proxy"):  # This fence makes stores visible to the tensor cores. Here they are visible at once.
        code.require_all("async")
        code.optional(("shared::cta", "global"))
        code.emit("nop")
        return
    code.optional(("sc", "acq_rel", "acquire", "release"))
    code.emit("fence", flags=["acquire", "release", *_scope_flags(code.required((*_SCOPES, "gl")))])


def _sleep(code: Emitter) -> None:
    code.emit("nop", code.required(("u32",)), [NONE], [code.input()])


def _grid_dependency(code: Emitter) -> None:
    """Launches run one after another here, so there is never an earlier one to wait for."""
    code.required(("wait", "launch_dependents"))
    code.emit("nop")


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("ld", "ldu"), _load),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("ldmatrix", "stmatrix", "movmatrix"), _matrices),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("fence", "membar"), _fence),
    "activemask": _active_mask,
    "cp": _copy,
    "createpolicy": _create_cache_policy,
    "cvta": _convert_address,
    "elect": _elect,
    "griddepcontrol": _grid_dependency,
    "match": _collective("match", inputs=1, modes=("any",), types=("b32", "b64")),
    "nanosleep": _sleep,
    "redux": _collective("redux", inputs=1, modes=_REDUCTIONS, types=("b32", "u32", "s32")),
    "shfl": _collective("shuffle", inputs=3, modes=("up", "down", "bfly", "idx"), types=("b32",)),
    "st": _store,
    "vote": _collective("vote", inputs=1, modes=("all", "any", "uni", "ballot"), types=("pred", "b32")),
}
