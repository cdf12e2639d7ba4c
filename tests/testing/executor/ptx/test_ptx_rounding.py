"""Every rounding mode of every float format, against exact rational arithmetic."""

import math
import operator
import random
from fractions import Fraction

import pytest
from handwritten import evaluate

# Bits of exponent and of fraction.
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
OPERATIONS = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
    "fma": (3, lambda a, b, c: a * b + c),
    # Far more digits than any format has, and a last one that is set if the root is inexact.
    "sqrt": (1, lambda a: Fraction(2 * (root := math.isqrt(n := int(a * 4**700))) + (root**2 != n), 2**701)),
}
DRAWS = 256


def width(format):
    return 1 + sum(FORMATS[format])


def value_of(bits, format):
    """Infinity reads as the power of two after the largest number."""
    exponent_bits, fraction_bits = FORMATS[format]
    field, fraction = divmod(bits % 2 ** (width(format) - 1), 2**fraction_bits)
    scale = Fraction(2) ** (max(field, 1) - (2 ** (exponent_bits - 1) - 1) - fraction_bits)
    return (-1) ** (bits >> width(format) - 1) * (fraction + (field > 0) * 2**fraction_bits) * scale


def rounded(exact, format, mode):
    exponent_bits, fraction_bits = FORMATS[format]
    most = 2 ** (exponent_bits - 1) - 1
    top = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    top -= abs(exact) < Fraction(2) ** top
    unit = Fraction(2) ** (max(top, 1 - most) - fraction_bits)
    result, infinity = MODES[mode](exact / unit) * unit, 2 ** (most + 1)
    if abs(result) < infinity:
        return result
    overflows = mode in ("rn", "rp" if exact > 0 else "rm")
    return (1 if exact > 0 else -1) * (infinity if overflows else infinity - Fraction(2) ** (most - fraction_bits))


def draw(randomness, format, signed=True):
    """Finite and not zero. Few set bits make ties, and extreme exponents make subnormals and overflow."""
    exponent_bits, fraction_bits = FORMATS[format]
    one, most = 2 ** (exponent_bits - 1) - 1, 2**exponent_bits - 2
    near = [one, one + 1, one - fraction_bits - 1, one - fraction_bits // 2, one - randomness.randrange(15)]
    field = randomness.choice([*near, *near, 0, 1, most, randomness.randrange(most)])
    sparse = sum({1 << randomness.randrange(fraction_bits) for _ in range(randomness.randrange(3))})
    fraction = randomness.choice([sparse, sparse, 2**fraction_bits - 1, randomness.getrandbits(fraction_bits)])
    return (signed and randomness.getrandbits(1)) << width(format) - 1 | (field << fraction_bits | fraction or 1)


def check(mnemonic, source, result, mode, inputs, function):
    randomness = random.Random(mnemonic)
    operands = [[draw(randomness, source, "sqrt" not in mnemonic) for _ in range(DRAWS)] for _ in range(inputs)]
    names = ", ".join(f"{name}{width(source)}" for name in "abc"[:inputs])
    for *given, actual in zip(*operands, evaluate(f"{mnemonic} d{width(result)}, {names};", *operands), strict=True):
        exact = function(*(value_of(bits, source) for bits in given))
        assert value_of(actual, result) == rounded(exact, result, mode), [hex(bits) for bits in given]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", ["f32", "f64"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_arithmetic_is_rounded_once(name, format, mode):
    check(f"{name}.{mode}.{format}", format, format, mode, *OPERATIONS[name])


@pytest.mark.parametrize("format", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "fma"])
def test_half_precision_is_rounded_once(name, format):
    check(f"{name}.rn.{format}", format, format, "rn", *OPERATIONS[name])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("source", "result"), [("f64", "f32"), ("f64", "f16"), ("f32", "f16"), ("f32", "bf16")])
def test_narrowing_is_rounded_once(source, result, mode):
    check(f"cvt.{mode}.{result}.{source}", source, result, mode, 1, lambda a: a)


def test_a_fused_sum_that_a_double_would_round_onto_a_tie():
    """(1 + 2^-12)^2 lies halfway between two floats, and the addend is far below a double's last bit."""
    near_one, tiny = 0x3F800800, 0x0D800000
    assert evaluate("fma.rn.f32 d32, a32, a32, b32;", [near_one] * 2, [tiny, 0]) == [0x3F801001, 0x3F801000]
