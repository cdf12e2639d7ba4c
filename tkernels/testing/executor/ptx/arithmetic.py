"""The decoders of the PTX instructions that compute. `DECODERS`, at the end, maps each instruction to its decoder.

Where the C interpreter has no opcode for an instruction, its decoder builds it from several steps.
"""

from functools import partial

from tkernels.testing.executor.ptx.emitting import NONE, Decoder, Emitter, bits_of, is_packed
from tkernels.testing.executor.ptx.native import ENUMS

BITS = ("b8", "b16", "b32", "b64")
INTEGERS = ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = (*HALVES, "f32", "f64")
_NUMBERS = (*INTEGERS, "u16x2", "s16x2", *FLOATS)
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_CARRY = ENUMS["REG_CARRY"]

# Comparing two numbers has one of four results: less, equal, greater, or unordered if one of them is NaN.
# These tables give the results for which each of PTX's comparisons is true.
_ORDERED = {
    "eq": ["equal"],
    "ne": ["less", "greater"],
    "lt": ["less"],
    "le": ["less", "equal"],
    "gt": ["greater"],
    "ge": ["greater", "equal"],
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": [*results, "unordered"] for name, results in _ORDERED.items()},
    **{unsigned: _ORDERED[name] for unsigned, name in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()},
    "num": ["less", "equal", "greater"],
    "nan": ["unordered"],
}
# `testp` compares the magnitude of a number with infinity.
_TESTS = {"finite": ["less"], "infinite": ["equal"], "number": ["less", "equal"], "notanumber": ["unordered"]}

_BITS_OF_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}

# A packed comparison gives its first truth in bit 0, and its second in bit 16.
_FIRST_TRUTH = 1
_SECOND_TRUTH = 1 << 16


def _one_step(opcode: str, *, inputs: int, types: tuple[str, ...], flags: tuple[str, ...] = ()) -> Decoder:
    """Make the decoder of an instruction that is a single step with one target."""

    def decode(code: Emitter) -> None:
        type = code.required(types)
        code.emit(opcode, type, [code.target()], code.inputs(inputs, type), code.flags(*flags))

    return decode


def _emit_float(code: Emitter, opcode: str, type: str, *, inputs: int, flags: tuple[str, ...]) -> None:
    """Emit a float instruction, which may have a rounding mode, `.ftz`, and any of `flags`."""
    rounding = code.optional(_ROUNDINGS) or "rn"
    code.emit(opcode, type, [code.target()], code.inputs(inputs, type), code.flags("ftz", *flags), rounding=rounding)


# Arithmetic


def _add_or_subtract(code: Emitter) -> None:
    type = code.required(_NUMBERS)
    opcode = code.name.removesuffix("c")
    if type in FLOATS:
        _emit_float(code, f"f{opcode}", type, inputs=2, flags=("sat",))
    else:
        target = code.target()
        a, b = code.inputs(2)
        _emit_integer_sum(code, opcode, type, target, a, b)


def _emit_integer_sum(code: Emitter, opcode: str, type: str, target: int, a: int, b: int) -> None:
    """Emit an integer `add` or `sub`, with whatever saturation and carries the statement asks for."""
    if type == "s32" and code.flags("sat"):  # Compute in 64 bits, and saturate on the way back.
        wide_a = code.emit("resize", "s64", [code.temporary()], [a], source_type=type)
        wide_b = code.emit("resize", "s64", [code.temporary()], [b], source_type=type)
        wide_total = code.emit(opcode, "s64", [wide_a], [wide_a, wide_b])
        code.emit("resize", type, [target], [wide_total], ["sat"], source_type="s64")
        return

    takes_carry = code.name in ("addc", "subc", "madc")
    gives_carry = bool(code.flags("cc"))
    if not takes_carry and not gives_carry:
        code.emit(opcode, type, [target], [a, b])
        return

    # The target is written last, because it may be `a` or `b`, which the new carry is computed from.
    carry = _CARRY if takes_carry else code.constant(0)
    total = code.emit(opcode, type, [code.temporary()], [a, b])
    code.emit(opcode, type, [total], [total, carry])
    if gives_carry:
        code.emit("carry" if opcode == "add" else "borrow", type, [_CARRY], [a, b, carry])
    code.emit("mov", type, [target], [total])


def _multiply(code: Emitter) -> None:
    """`mul`, and the instructions that also add a third operand."""
    type = code.required((*INTEGERS, *FLOATS))
    adds = code.name != "mul"
    if type in FLOATS:
        opcode, inputs = ("fma", 3) if adds else ("fmul", 2)
        _emit_float(code, opcode, type, inputs=inputs, flags=("sat", "relu"))
        return

    # Both of these opcodes add a third operand, so a plain product adds zero.
    opcode = "mul_high" if code.required(("lo", "hi", "wide")) == "hi" else "mad"
    target = code.target()
    factors = code.inputs(2)
    zero = code.constant(0)
    if adds and (code.name == "madc" or code.has_modifier("cc", "sat")):
        product = code.emit(opcode, type, [code.temporary()], [*factors, zero])
        _emit_integer_sum(code, "add", type, target, product, code.input())
    else:
        addend = code.input() if adds else zero
        code.emit(opcode, type, [target], [*factors, addend])


def _mul24(code: Emitter) -> None:
    """Multiply the low 24 bits of two numbers. `.hi` gives bits 16 to 47 of the product."""
    type = code.required(("u32", "s32"))
    shift = 16 if code.required(("lo", "hi")) == "hi" else 0
    target = code.target()
    zero = code.constant(0)
    a, b = (code.emit("bfe", type, [code.temporary()], [value, zero, code.constant(24)]) for value in code.inputs(2))
    product = code.emit("mad", type, [a], [a, b, zero])
    code.emit("shr", "b64", [target], [product, code.constant(shift)])


def _divide(code: Emitter) -> None:
    type = code.required((*INTEGERS, "f32", "f64"))
    if type in FLOATS:
        code.flags("full")  # It allows a small error, and the exact quotient is within that.
        _emit_float(code, "fdiv", type, inputs=2, flags=("approx",))
    else:
        code.emit("div", type, [code.target()], code.inputs(2))


def _math_function(code: Emitter) -> None:
    _emit_float(code, code.name, code.required(FLOATS), inputs=1, flags=("approx",))


def _min_or_max(code: Emitter) -> None:
    type = code.required(_NUMBERS)
    opcode = code.name
    flags = []
    if type in FLOATS:
        opcode = f"f{code.name}"
        flags = code.flags("ftz", "NaN")
    target = code.target()
    inputs = code.inputs(2, type)

    if type in (*HALVES, "f32") and code.flags("xorsign", "abs"):
        # Choose between the magnitudes, and give the result the XOR of the two signs.
        # A `tl.clamp` between -limit and limit compiles to this.
        first, second = (code.emit("fabs", type, [code.temporary()], [value]) for value in inputs)
        magnitude = code.emit(opcode, type, [first], [first, second], flags)
        differing_bits = code.emit("xor", "b32", [second], inputs)
        sign = code.emit("and", "b32", [second], [differing_bits, code.constant(_sign_bits(type))])
        code.emit("or", "b32", [target], [magnitude, sign])
        return

    code.emit(opcode, type, [target], inputs, flags)
    if type in ("s32", "s16x2") and code.flags("relu"):
        code.emit("max", type, [target], [target, code.constant(0)])


def _sign_bits(type: str) -> int:
    if type == "f32":
        return 0x8000_0000
    return 0x8000_8000 if is_packed(type) else 0x8000


def _abs_or_neg(code: Emitter) -> None:
    type = code.required(_NUMBERS)
    if type in FLOATS:
        code.emit(f"f{code.name}", type, [code.target()], [code.input(type)], code.flags("ftz"))
    elif code.name == "abs":
        code.emit("abs", type, [code.target()], [code.input()])
    else:
        code.emit("sub", type, [code.target()], [code.constant(0), code.input()])


def _sad(code: Emitter) -> None:
    """The sum of an absolute difference: `abs(a - b) + c`."""
    type = code.required(INTEGERS)
    target = code.target()
    a, b, c = code.inputs(3)
    larger = code.emit("max", type, [code.temporary()], [a, b])
    smaller = code.emit("min", type, [code.temporary()], [a, b])
    difference = code.emit("sub", type, [larger], [larger, smaller])
    code.emit("add", type, [target], [difference, c])


# Bits


def _not(code: Emitter) -> None:
    type = code.required((*BITS, "pred"))
    code.emit("xor", type, [code.target()], [code.input(), code.constant(-1)])


def _funnel_shift(code: Emitter) -> None:
    opcode = "funnel_left" if code.required(("l", "r")) == "l" else "funnel_right"
    flags = ["clamp"] if code.required(("clamp", "wrap")) == "clamp" else []
    code.emit(opcode, code.required(("b32",)), [code.target()], code.inputs(3), flags)


# Comparisons


def _emit_comparison(code: Emitter, type: str, target: int) -> int:
    true_for = _COMPARISONS[code.required(_COMPARISONS)]
    opcode = "fcompare" if type in FLOATS else "compare"
    return code.emit(opcode, type, [target], code.inputs(2, type), [*true_for, *code.flags("ftz")])


def _combine_with_predicate(code: Emitter, truths: int, truth_bits: int) -> int:
    """If the statement has `.and`, `.or` or `.xor`, combine its last operand with each truth in the register `truths`.

    `truth_bits` is a mask of the bits that hold a truth.
    """
    opcode = code.optional(("and", "or", "xor"))
    if opcode is None:
        return truths
    if_true, if_false = code.constant(truth_bits), code.constant(0)
    predicate = code.emit("select", "b32", [code.temporary()], [if_true, if_false, code.input()])
    return code.emit(opcode, "b32", [truths], [truths, predicate])


def _setp(code: Emitter) -> None:
    """Compare, and write one predicate or two."""
    type = code.required((*BITS, *INTEGERS, *FLOATS))
    targets = code.targets()
    if len(targets) == 1 and not code.has_modifier("and", "or", "xor"):
        _emit_comparison(code, type, targets[0])
        return

    truths = _emit_comparison(code, type, code.temporary())
    if not is_packed(type):  # The second predicate is then the opposite of the first.
        code.emit("select", "b32", [truths], [code.constant(_FIRST_TRUTH), code.constant(_SECOND_TRUTH), truths])
    truths = _combine_with_predicate(code, truths, _FIRST_TRUTH | _SECOND_TRUTH)
    two_targets = [*targets, NONE][:2]
    code.emit("unpack", "b16", two_targets, [truths], count=2)


def _set(code: Emitter) -> None:
    """Compare, and write a number. True is 1.0 in a float, and all ones in an integer."""
    result_type = code.required((*INTEGERS, *FLOATS))
    type = code.required((*BITS, *INTEGERS, *FLOATS))
    target = code.target()
    truth_bits = _FIRST_TRUTH | _SECOND_TRUTH if is_packed(type) else _FIRST_TRUTH
    truths = _emit_comparison(code, type, code.temporary())
    truths = _combine_with_predicate(code, truths, truth_bits)

    # Multiplying puts the bits of true in the place of each truth.
    all_ones = 0xFFFF if is_packed(type) else -1
    true = _BITS_OF_ONE.get(result_type.removesuffix("x2"), all_ones)
    code.emit("mad", "b32", [target], [truths, code.constant(true), code.constant(0)])


def _testp(code: Emitter) -> None:
    true_for = _TESTS[code.required(_TESTS)]
    type = code.required(("f32", "f64"))
    target = code.target()
    magnitude = code.emit("fabs", type, [code.temporary()], [code.input(type)])
    infinity = code.value("0f7F800000", type)
    code.emit("fcompare", type, [target], [magnitude, infinity], true_for)


# Moves and conversions


def _mov(code: Emitter) -> None:
    """Copy a value. With a vector on one side, pack several values into one, or unpack one into several."""
    type = code.required(("pred", *BITS, *INTEGERS, "f32", "f64"))
    targets = code.targets()
    sources = code.vector(type)
    count = max(len(targets), len(sources))
    if count == 1:
        code.emit("mov", type, targets, sources)
    else:
        opcode = "pack" if len(targets) == 1 else "unpack"
        code.emit(opcode, f"b{bits_of(type) // count}", targets, sources, count=count)


def _convert(code: Emitter) -> None:
    types = (*INTEGERS, *FLOATS, "tf32", "e4m3x2", "e5m2x2")
    to_type = code.required(types)
    from_type = code.required(types)

    # A rounding mode that ends in `i`, such as `.rni`, rounds to a whole number.
    whole_rounding = code.optional([f"{rounding}i" for rounding in _ROUNDINGS])
    modifier = whole_rounding or code.optional((*_ROUNDINGS, "rna")) or "rn"
    rounding = modifier.removesuffix("i")

    if from_type in INTEGERS:
        opcode = "resize" if to_type in INTEGERS else "int_to_float"
    elif to_type in INTEGERS:
        opcode = "float_to_int"
    else:
        opcode = "round" if whole_rounding else "float_to_float"
    flags = code.flags("ftz", "sat", "satfinite", "relu")
    element_type = to_type.removesuffix("x2")
    emit_conversion = partial(code.emit, opcode, element_type, flags=flags, source_type=from_type, rounding=rounding)

    target = code.target()
    if not is_packed(to_type):
        emit_conversion([target], [code.input(from_type)])
        return

    # A packed result is converted one half at a time.
    if is_packed(from_type):
        halves = [code.temporary(), code.temporary()]
        code.emit("unpack", f"b{bits_of(from_type)}", halves, [code.input()], count=2)
    else:
        halves = code.inputs(2, from_type)[::-1]  # The upper half is written first.
    converted = [emit_conversion([code.temporary()], [half]) for half in halves]
    code.emit("pack", f"b{bits_of(to_type)}", [target], converted, count=2)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _add_or_subtract),
    **dict.fromkeys(("mul", "mad", "madc", "fma"), _multiply),
    **dict.fromkeys(("rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), _math_function),
    **dict.fromkeys(("min", "max"), _min_or_max),
    **dict.fromkeys(("abs", "neg"), _abs_or_neg),
    **{name: _one_step(name, inputs=2, types=(*BITS, "pred")) for name in ("and", "or", "xor")},
    **{name: _one_step(name, inputs=2, types=(*BITS, *INTEGERS)) for name in ("shl", "shr", "rem")},
    **{name: _one_step(name, inputs=1, types=BITS) for name in ("popc", "clz", "brev")},
    "bfe": _one_step("bfe", inputs=3, types=INTEGERS),
    "bfi": _one_step("bfi", inputs=4, types=BITS),
    "bfind": _one_step("bfind", inputs=1, types=INTEGERS, flags=("shiftamt",)),
    "copysign": _one_step("copysign", inputs=2, types=("f32", "f64")),
    "cvt": _convert,
    "div": _divide,
    "lop3": _one_step("lop3", inputs=4, types=("b32",)),
    "mov": _mov,
    "mul24": _mul24,
    "not": _not,
    "prmt": _one_step("prmt", inputs=3, types=("b32",)),
    "sad": _sad,
    "selp": _one_step("select", inputs=3, types=(*BITS, *INTEGERS, "f32", "f64")),
    "set": _set,
    "setp": _setp,
    "shf": _funnel_shift,
    "testp": _testp,
}
