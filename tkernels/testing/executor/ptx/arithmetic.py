"""Decoders of the instructions that compute. Where it is simpler, one instruction becomes several steps."""

from collections.abc import Callable
from functools import partial

from tkernels.testing.executor.ptx.emitting import NONE, Emitter, bits_of
from tkernels.testing.executor.ptx.native import ENUMS

BITS = ("b8", "b16", "b32", "b64")
INTEGERS = ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = (*HALVES, "f32", "f64")
_NUMBERS = (*INTEGERS, "u16x2", "s16x2", *FLOATS)
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_CARRY = ENUMS["REG_CARRY"]

_ORDERED = {
    "eq": ["equal"],
    "ne": ["less", "greater"],
    "lt": ["less"],
    "le": ["less", "equal"],
    "gt": ["greater"],
    "ge": ["greater", "equal"],
}
# The outcomes for which each comparison is true.
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": [*outcomes, "unordered"] for name, outcomes in _ORDERED.items()},
    **{unsigned: _ORDERED[name] for unsigned, name in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()},
    "num": ["less", "equal", "greater"],
    "nan": ["unordered"],
}
_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def _plain(opcode: str, inputs: int, types: tuple[str, ...], flags: tuple[str, ...], code: Emitter) -> None:
    type = code.required(types)
    code.emit(opcode, type, [code.target()], code.inputs(inputs, type), code.flags(*flags))


def _float(code: Emitter, opcode: str, inputs: int, type: str, *flags: str) -> None:
    rounding = code.optional(_ROUNDINGS) or "rn"
    code.emit(opcode, type, [code.target()], code.inputs(inputs, type), code.flags("ftz", *flags), rounding=rounding)


def _sum(code: Emitter, opcode: str, type: str, target: int, a: int, b: int) -> None:
    """An integer `add` or `sub`, with whatever saturation and carries the statement asks for."""
    takes_carry = code.name in ("addc", "subc", "madc")
    if type == "s32" and code.flags("sat"):
        wide = [code.emit("resize", "s64", [code.temporary()], [each], source_type=type) for each in (a, b)]
        code.emit("resize", type, [target], [code.emit(opcode, "s64", wide[:1], wide)], ["sat"], source_type="s64")
    elif (gives_carry := code.flags("cc")) or takes_carry:
        carry = _CARRY if takes_carry else code.constant(0)
        total = code.emit(opcode, type, [code.temporary()], [a, b])
        code.emit(opcode, type, [total], [total, carry])
        if gives_carry:
            code.emit("carry" if opcode == "add" else "borrow", type, [_CARRY], [a, b, carry])
        code.emit("mov", type, [target], [total])
    else:
        code.emit(opcode, type, [target], [a, b])


def _add(code: Emitter) -> None:
    type, opcode = code.required(_NUMBERS), code.name.removesuffix("c")
    if type in FLOATS:
        _float(code, f"f{opcode}", 2, type, "sat")
    else:
        _sum(code, opcode, type, code.target(), *code.inputs(2))


def _multiply(code: Emitter) -> None:
    type, adds = code.required((*INTEGERS, *FLOATS)), code.name != "mul"
    if type in FLOATS:
        _float(code, "fma" if adds else "fmul", 2 + adds, type, "sat", "relu")
        return
    opcode = "mul_high" if code.required(("lo", "hi", "wide")) == "hi" else "mad"
    target, factors, zero = code.target(), code.inputs(2), code.constant(0)
    if adds and (code.name == "madc" or code.has_modifier("cc", "sat")):
        product = code.emit(opcode, type, [code.temporary()], [*factors, zero])
        _sum(code, "add", type, target, product, *code.inputs(1))
    else:
        code.emit(opcode, type, [target], [*factors, *(code.inputs(1) if adds else [zero])])


def _divide(code: Emitter) -> None:
    type = code.required((*INTEGERS, "f32", "f64"))
    if type in FLOATS:
        code.flags("full")
        _float(code, "fdiv", 2, type, "approx")
    else:
        code.emit("div", type, [code.target()], code.inputs(2))


def _function(code: Emitter) -> None:
    _float(code, code.name, 1, code.required(FLOATS), "approx")


def _extreme(code: Emitter) -> None:
    type = code.required(_NUMBERS)
    opcode, flags = (f"f{code.name}", code.flags("ftz", "NaN")) if type in FLOATS else (code.name, [])
    target, inputs = code.target(), code.inputs(2, type)
    if type in (*HALVES, "f32") and code.flags("xorsign", "abs"):  # A `tl.clamp` between -limit and limit.
        sizes = [code.emit("fabs", type, [code.temporary()], [each]) for each in inputs]
        size, signs = code.emit(opcode, type, sizes[:1], sizes, flags), code.emit("xor", "b32", sizes[1:], inputs)
        mask = code.constant(1 << 31 if type == "f32" else 0x80008000 if type.endswith("x2") else 0x8000)
        code.emit("or", "b32", [target], [size, code.emit("and", "b32", [signs], [signs, mask])])
        return
    code.emit(opcode, type, [target], inputs, flags)
    if type in ("s32", "s16x2") and code.flags("relu"):
        code.emit("max", type, [target], [target, code.constant(0)])


def _sign(code: Emitter) -> None:
    type = code.required(_NUMBERS)
    if type in FLOATS:
        code.emit(f"f{code.name}", type, [code.target()], code.inputs(1, type), code.flags("ftz"))
    elif code.name == "abs":
        code.emit("abs", type, [code.target()], code.inputs(1))
    else:
        code.emit("sub", type, [code.target()], [code.constant(0), *code.inputs(1)])


def _not(code: Emitter) -> None:
    code.emit("xor", code.required((*BITS, "pred")), [code.target()], [*code.inputs(1), code.constant(-1)])


def _mul24(code: Emitter) -> None:
    type, shift = code.required(("u32", "s32")), 16 if code.required(("lo", "hi")) == "hi" else 0
    target, zero = code.target(), code.constant(0)
    factors = [code.emit("bfe", type, [code.temporary()], [each, zero, code.constant(24)]) for each in code.inputs(2)]
    code.emit("shr", "b64", [target], [code.emit("mad", type, factors[:1], [*factors, zero]), code.constant(shift)])


def _sad(code: Emitter) -> None:
    type, target, (a, b, c) = code.required(INTEGERS), code.target(), code.inputs(3)
    ends = [code.emit(opcode, type, [code.temporary()], [a, b]) for opcode in ("max", "min")]
    code.emit("add", type, [target], [code.emit("sub", type, ends[:1], ends), c])


def _funnel(code: Emitter) -> None:
    opcode = "funnel_left" if code.required(("l", "r")) == "l" else "funnel_right"
    flags = ["clamp"] if code.required(("clamp", "wrap")) == "clamp" else []
    code.emit(opcode, code.required(("b32",)), [code.target()], code.inputs(3), flags)


def _compare(code: Emitter, type: str, target: int) -> int:
    flags = [*_COMPARISONS[code.required(_COMPARISONS)], *code.flags("ftz")]
    return code.emit("fcompare" if type in FLOATS else "compare", type, [target], code.inputs(2, type), flags)


def _combined(code: Emitter, truths: int, both: int) -> int:
    """Apply the statement's `.and`, `.or` or `.xor`, if any. `truths` has a truth in each set bit of `both`."""
    if (opcode := code.optional(("and", "or", "xor"))) is None:
        return truths
    other = code.emit("select", "b32", [code.temporary()], [code.constant(both), code.constant(0), *code.inputs(1)])
    return code.emit(opcode, "b32", [truths], [truths, other])


def _setp(code: Emitter) -> None:
    type, targets = code.required((*BITS, *INTEGERS, *FLOATS)), code.targets()
    if len(targets) == 1 and not code.has_modifier("and", "or", "xor"):
        _compare(code, type, targets[0])
        return
    truths = _compare(code, type, code.temporary())
    if not type.endswith("x2"):  # The second predicate takes the opposite.
        code.emit("select", "b32", [truths], [code.constant(1), code.constant(0x10000), truths])
    code.emit("unpack", "b16", [*targets, NONE][:2], [_combined(code, truths, 0x10001)], count=2)


def _set(code: Emitter) -> None:
    result, type = code.required((*INTEGERS, *FLOATS)), code.required((*BITS, *INTEGERS, *FLOATS))
    target, is_packed = code.target(), type.endswith("x2")
    truths = _combined(code, _compare(code, type, code.temporary()), 0x10001 if is_packed else 1)
    true = _ONE.get(result.removesuffix("x2"), 0xFFFF if is_packed else -1)
    code.emit("mad", "b32", [target], [truths, code.constant(true), code.constant(0)])


def _mov(code: Emitter) -> None:
    type = code.required(("pred", *BITS, *INTEGERS, "f32", "f64"))
    targets, sources = code.targets(), code.vector(type)
    if (count := max(len(targets), len(sources))) == 1:
        code.emit("mov", type, targets, sources)
    else:
        code.emit(
            "pack" if len(targets) == 1 else "unpack", f"b{bits_of(type) // count}", targets, sources, count=count
        )


def _cvt(code: Emitter) -> None:
    types = (*INTEGERS, *FLOATS, "tf32", "e4m3x2", "e5m2x2")
    to, source = code.required(types), code.required(types)
    integral = code.optional([f"{rounding}i" for rounding in _ROUNDINGS])
    rounding = integral[:2] if integral else code.optional((*_ROUNDINGS, "rna")) or "rn"
    if source in INTEGERS:
        opcode = "resize" if to in INTEGERS else "int_to_float"
    else:
        opcode = "float_to_int" if to in INTEGERS else "round" if integral else "float_to_float"
    flags = code.flags("ftz", "sat", "satfinite", "relu")
    convert = partial(code.emit, opcode, to.removesuffix("x2"), flags=flags, source_type=source, rounding=rounding)
    target = code.target()
    if not to.endswith("x2"):
        convert([target], code.inputs(1, source))
        return
    if source.endswith("x2"):
        halves = [code.temporary(), code.temporary()]
        code.emit("unpack", f"b{bits_of(source)}", halves, code.inputs(1), count=2)
    else:
        halves = code.inputs(2, source)[::-1]
    code.emit("pack", f"b{bits_of(to)}", [target], [convert([code.temporary()], [half]) for half in halves], count=2)


def _testp(code: Emitter) -> None:
    """By comparing the magnitude with infinity."""
    tests = {"finite": ["less"], "infinite": ["equal"], "number": ["less", "equal"], "notanumber": ["unordered"]}
    outcomes, type, target = tests[code.required(tests)], code.required(("f32", "f64")), code.target()
    magnitude = code.emit("fabs", type, [code.temporary()], code.inputs(1, type))
    code.emit("fcompare", type, [target], [magnitude, code.value("0f7F800000", type)], outcomes)


def _plainly(opcode: str, inputs: int, types: tuple[str, ...], *flags: str) -> Callable[[Emitter], None]:
    return partial(_plain, opcode, inputs, types, flags)


DECODERS: dict[str, Callable[[Emitter], None]] = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add),
    **dict.fromkeys(("mul", "mad", "madc", "fma"), _multiply),
    **dict.fromkeys(("rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), _function),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("abs", "neg"), _sign),
    **{name: _plainly(name, 2, (*BITS, "pred")) for name in ("and", "or", "xor")},
    **{name: _plainly(name, 2, (*BITS, *INTEGERS)) for name in ("shl", "shr", "rem")},
    **{name: _plainly(name, 1, BITS) for name in ("popc", "clz", "brev")},
    "bfe": _plainly("bfe", 3, INTEGERS),
    "bfi": _plainly("bfi", 4, BITS),
    "bfind": _plainly("bfind", 1, INTEGERS, "shiftamt"),
    "copysign": _plainly("copysign", 2, ("f32", "f64")),
    "cvt": _cvt,
    "div": _divide,
    "lop3": _plainly("lop3", 4, ("b32",)),
    "mov": _mov,
    "mul24": _mul24,
    "not": _not,
    "prmt": _plainly("prmt", 3, ("b32",)),
    "sad": _sad,
    "selp": _plainly("select", 3, (*BITS, *INTEGERS, "f32", "f64")),
    "set": _set,
    "setp": _setp,
    "shf": _funnel,
    "testp": _testp,
}
