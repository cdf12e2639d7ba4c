"""The decoders of sm_90's bulk copies, of the tensor maps that describe them, and of the mbarriers that wait for them.

A tensor map is opaque on a GPU. Here it is a `TensorMap` of csrc/interface.h.
"""

from typing import Any

from tkernels.testing.executor.ptx.emitting import NONE, Decoder, Emitter, Unsupported, bits_of
from tkernels.testing.executor.ptx.native import ENUMS, STRUCTS

_SHARED = ("shared", "shared::cta", "shared::cluster")  # A cluster is always one program here.
_REDUCTIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec")
_LISTS = ("global_stride", "global_dim", "box_dim", "element_stride")
_FIELDS = (*_LISTS, "global_address", "rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")


def _sum(code: Emitter, place: dict[str, Any]) -> int:
    """The operand for the whole address of a place."""
    return code.emit("add", "u64", [code.temporary()], [place["address"], code.constant(place["offset"])])


def _take_box(code: Emitter, rank: int) -> list[int]:
    """Take `[map, {x, y, ...}]`."""
    parts = code.text().strip("[]").replace("{", "").replace("}", "").split(",")
    if len(parts) != 1 + rank:
        raise Unsupported
    return [code.value(part) for part in parts]


def copy(code: Emitter) -> None:
    """`cp.async.bulk.tensor` and `cp.reduce.async.bulk.tensor`, and their commits and waits."""
    if operation := code.optional(("commit_group", "wait_group")):
        # A single lane may do these, so it waits for no other.
        group: dict[str, Any] = {"count": ENUMS["QUEUE_STORES"], "members": code.constant(0)}
        if operation == "commit_group":
            code.emit("commit", **group)
        else:
            code.flags("read")  # Triton has no other wait, so this one counts for the target as well as the source.
            code.emit("wait", offset=int(code.text(), 0), **group)
        return

    code.require_all("tensor", "global")
    code.required(_SHARED)
    code.flags("tile")
    rank = int(code.required(("1d", "2d", "3d", "4d", "5d"))[0])
    if code.flags("mbarrier::complete_tx::bytes"):
        place = code.address("shared")
        box = _take_box(code, rank)
        sources = [_sum(code, code.address("shared")), *box]
        code.emit("bulk_load", sources=sources, flags=["async"], count=rank, **place)
    else:
        code.require_all("bulk_group")
        mode = code.required(_REDUCTIONS) if code.flags("reduce") else "none"
        flags = ["async"] if mode == "none" else ["async", "strong"]
        sources = [NONE, *_take_box(code, rank)]
        code.emit("bulk_store", sources=sources, flags=flags, mode=mode, count=rank, **code.address("shared"))
    if code.flags("L2::cache_hint"):
        code.input()  # The cache policy.


def _mbarrier(code: Emitter) -> None:
    """The operations by which a program waits for its bulk loads."""
    operation = code.required(("init", "inval", "arrive", "try_wait", "test_wait"))
    code.require_all("b64")
    code.required(("shared", "shared::cta"))
    if operation == "init":
        place = code.address("shared")
        # The count goes into both of the first two fields of an `Mbarrier` of asynchronous.c.
        count = code.emit("and", "b64", [code.temporary()], [code.input(), code.constant(0xFFFF)])
        state = code.emit("mad", "u64", [code.temporary()], [count, code.constant(0x10001), code.constant(0)])
        code.emit("store", "b64", sources=[state], count=1, **place)
    elif operation == "inval":
        code.address("shared")
        code.emit("nop")
    elif operation == "arrive":
        code.require_all("expect_tx")
        if code.target() != NONE:
            raise Unsupported
        place = code.address("shared")
        code.emit("expect_bytes", sources=[code.input()], flags=["async"], **place)
    else:
        code.require_all("parity")
        target = code.target()
        place = code.address("shared")
        code.emit("test_phase", "pred", [target], [code.input()], ["async"], **place)


def _tensor_map(code: Emitter) -> None:
    """Set a field of a map, or copy a finished map from shared to global memory."""
    if code.flags("cp_fenceproxy"):
        code.require_all("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned")
        code.required(("cta", "cluster", "gpu", "sys"))
        target, source = code.address("global"), code.address("shared")
        code.input()  # The size, which is always 128 bytes. Each lane copies 4 of them.
        for place in (target, source):
            steps = [ENUMS["REG_LANEID"], code.constant(4), place["address"]]
            place["address"] = code.emit("mad", "u64", [code.temporary()], steps)
        word = code.emit("load", "b32", [code.temporary()], count=1, **source)
        code.emit("store", "b32", sources=[word], count=1, **target)
        return

    code.require_all("replace", "tile", "b1024")
    field = code.required(_FIELDS)
    type = code.required(("b32", "b64"))
    place = code.address(code.required(("global", "shared::cta")).partition("::")[0])
    place["offset"] += getattr(STRUCTS["TensorMap"], field).offset
    if field in _LISTS:
        place["offset"] += int(code.text(), 0) * bits_of(type) // 8
    code.emit("store", type, sources=[code.input()], count=1, **place)


DECODERS: dict[str, Decoder] = {"mbarrier": _mbarrier, "tensormap": _tensor_map}
