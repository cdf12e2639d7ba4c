/* Float instructions. All are worked out in doubles, in such a way that a narrower result is rounded only once.

   An approximate instruction gives the rounded exact result, which is within the error that PTX allows it. */
#include <fenv.h>
#include <math.h>

#include "../machine.h"

/* Compute x + y for a result that will be rounded to a narrower format. An inexact sum gets an odd last bit, so that it
   never looks exact or like a tie. */
static double narrow_sum(double x, double y, Rounding rounding) {
    union { double value; uint64_t bits; } sum = {x + y};
    if (sum.value == 0) return rounding == ROUND_RM ? -(-x - y) : sum.value;
    double from_y = sum.value - x, error = (x - (sum.value - from_y)) + (y - from_y);
    if (isfinite(sum.value) && error != 0 && !(sum.bits & 1)) sum.bits += (error > 0) == (sum.value > 0) ? 1 : -1;
    return sum.value;
}

static double lesser(double a, double b, bool keeps_nan) {
    double least = (a < b) | ((a == b) & (copysign(1, a) < 0)) | isnan(b) ? a : b;
    return keeps_nan & isunordered(a, b) ? NAN : least;
}

static double greater(double a, double b, bool keeps_nan) { return -lesser(-a, -b, keeps_nan); }

static double integral(double value, Rounding rounding) {
    switch (rounding) {
    case ROUND_RZ: return trunc(value);
    case ROUND_RM: return floor(value);
    case ROUND_RP: return ceil(value);
    default: return nearbyint(value);
    }
}

static uint64_t to_integer(double value, Type from, Type to) {
    if (isnan(value)) return from == TYPE_F64 || bits_of(to) == 64 ? extended((uint64_t)1 << (bits_of(to) - 1), to) : 0;
    int value_bits = bits_of(to) - is_signed(to);
    if (value >= ldexp(1, value_bits)) return low_bits(value_bits);
    if (value <= -(double)sign_bit(to)) return -sign_bit(to);
    return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
}

static uint64_t order(double a, double b) {
    return a < b ? FLAG_LESS : a == b ? FLAG_EQUAL : a > b ? FLAG_GREATER : FLAG_UNORDERED;
}

#define A values[0][lane]
#define B values[1][lane]
#define C values[2][lane]
#define RESULT(expression)                        \
    EVERY_LANE(lane) result[lane] = (expression); \
    return

static void compare(const Instruction *instruction, double values[3][WARP_SIZE], uint64_t *restrict result) {
    const uint64_t flags = instruction->flags;
    EVERY_LANE(lane) result[lane] = flags >> order(A, B) & 1;
}

static void evaluate(const Instruction *instruction, double values[3][WARP_SIZE], double *restrict result) {
    const bool is_double = instruction->type == TYPE_F64;
    const Rounding rounding = instruction->rounding;
    /* A double has over twice the digits of any narrower format, so rounding a sum to nearest twice is harmless. */
    const bool is_plain = is_double || rounding == ROUND_RN;
    switch (instruction->opcode) {
    case OP_FADD: RESULT(is_plain ? A + B : narrow_sum(A, B, rounding));
    case OP_FSUB: RESULT(is_plain ? A - B : narrow_sum(A, -B, rounding));
    case OP_FMUL: RESULT(A * B);
    case OP_FMA: RESULT(is_double ? fma(A, B, C) : narrow_sum(A * B, C, rounding));
    /* div.approx multiplies by the reciprocal, which is zero for so large a divisor. */
    case OP_FDIV: RESULT(HAS(instruction, APPROX) && fabs(B) > 0x1p126 ? A * copysign(0, B) : A / B);
    case OP_FMIN: RESULT(lesser(A, B, HAS(instruction, NAN)));
    case OP_FMAX: RESULT(greater(A, B, HAS(instruction, NAN)));
    case OP_RCP: RESULT(1 / A);
    case OP_SQRT: RESULT(sqrt(A));
    case OP_RSQRT: RESULT(1 / sqrt(A));
    case OP_EX2: RESULT(exp2(A));
    case OP_LG2: RESULT(log2(A));
    case OP_SIN: RESULT(sin(A));
    case OP_COS: RESULT(cos(A));
    case OP_TANH: RESULT(tanh(A));
    case OP_ROUND: RESULT(integral(A, rounding));
    default: RESULT(A);
    }
}

static bool flushes(const Instruction *instruction, Type type) {
    /* In a conversion, .ftz concerns only the side that is a float32. */
    return HAS(instruction, FTZ) && (type == TYPE_F32 || instruction->type == instruction->source_type);
}

static const uint64_t *input_bits(const Instruction *instruction, const uint64_t *source, uint64_t *spare) {
    if (!flushes(instruction, instruction->source_type)) return source;
    memcpy(spare, source, sizeof(Lanes));
    flush_lanes(instruction->source_type, spare);
    /* rcp.approx.ftz.f64 and rsqrt.approx.ftz.f64 read and write only the upper 32 bits. */
    if (instruction->source_type == TYPE_F64) EVERY_LANE(lane) spare[lane] &= ~low_bits(32);
    return spare;
}

static double saturated(double value) { return value > 1 ? 1 : value > 0 ? value : 0; }

static void output_bits(const Instruction *instruction, double *values, uint64_t *result) {
    if (HAS(instruction, SAT)) EVERY_LANE(lane) values[lane] = saturated(values[lane]);
    if (HAS(instruction, RELU)) EVERY_LANE(lane) values[lane] = values[lane] <= 0 ? 0 : values[lane];
    encode_lanes(instruction->type, values, instruction->rounding, HAS(instruction, SATFINITE), result);
    if (!flushes(instruction, instruction->type)) return;
    flush_lanes(instruction->type, result);
    if (instruction->type == TYPE_F64) EVERY_LANE(lane) result[lane] &= ~low_bits(32);
}

static uint64_t from_integer(const Instruction *instruction, uint64_t value) {
    value = extended(value, instruction->source_type);
    bool negative = is_signed(instruction->source_type) && value >> 63;
    if (HAS(instruction, SAT)) value = value && !negative, negative = false;
    return encode_scaled(instruction->type, negative, negative ? -value : value, 0, instruction->rounding, false);
}

static void evaluate_rounded(const Instruction *instruction, double values[3][WARP_SIZE], uint64_t *result) {
    static const int host_rounding[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    const bool host_rounds = instruction->type == TYPE_F64 && instruction->rounding != ROUND_RN;
    /* Called through a volatile pointer, or the compiler may move the arithmetic past fesetround. */
    void (*volatile evaluate_here)(const Instruction *, double[3][WARP_SIZE], double *) = evaluate;
    double exact[WARP_SIZE];
    if (host_rounds) fesetround(host_rounding[instruction->rounding]);
    evaluate_here(instruction, values, exact);
    if (host_rounds) fesetround(FE_TONEAREST);
    output_bits(instruction, exact, result);
}

void compute_float(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *restrict result) {
    const Type type = instruction->type, from = instruction->source_type;
    Lanes spare;
    const uint64_t *a = input_bits(instruction, sources[0], spare), *b = sources[1];
    const uint64_t sign = (uint64_t)1 << (bits_of(type) - 1);
    switch (instruction->opcode) {
    case OP_FABS: EVERY_LANE(lane) result[lane] = a[lane] & ~sign; return;
    case OP_FNEG: EVERY_LANE(lane) result[lane] = a[lane] ^ sign; return;
    case OP_COPYSIGN: EVERY_LANE(lane) result[lane] = (a[lane] & sign) | (b[lane] & ~sign); return;
    case OP_INT_TO_FLOAT: EVERY_LANE(lane) result[lane] = from_integer(instruction, a[lane]); return;
    }
    double values[3][WARP_SIZE];
    decode_lanes(from, a, values[0]);
    for (int at = 1; at < 3 && instruction->sources[at] != REG_NONE; at++)
        decode_lanes(from, input_bits(instruction, sources[at], spare), values[at]);
    if (instruction->opcode == OP_FCOMPARE)
        compare(instruction, values, result);
    else if (instruction->opcode == OP_FLOAT_TO_INT)
        EVERY_LANE(lane) result[lane] = to_integer(integral(values[0][lane], instruction->rounding), from, type);
    else
        evaluate_rounded(instruction, values, result);
}

/* The value that an atomic leaves in memory, given the old value and one lane's operand. */
uint64_t combine_floats(Mode mode, Type type, bool flushes, uint64_t old, uint64_t value) {
    double a = decode_float(type, flushes ? flushed(type, old) : old);
    double b = decode_float(type, flushes ? flushed(type, value) : value);
    double sum = type == TYPE_F64 ? a + b : narrow_sum(a, b, ROUND_RN);
    double result = mode == MODE_ADD ? sum : mode == MODE_MIN ? lesser(a, b, false) : greater(a, b, false);
    uint64_t bits = encode_float(type, result, ROUND_RN, false);
    return flushes ? flushed(type, bits) : bits;
}
