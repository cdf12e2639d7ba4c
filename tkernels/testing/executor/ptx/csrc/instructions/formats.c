/* Converts the bits of each float format to and from a double, which holds every value of every format exactly. */
#include <math.h>

#include "../machine.h"

typedef struct {
    int exponent_bits, fraction_bits;
    int unused_bits; /* below the fraction */
    bool has_infinity;
} Format;

static const Format formats[] = {
    [TYPE_F16] = {5, 10, 0, true},   [TYPE_BF16] = {8, 7, 0, true},   [TYPE_F32] = {8, 23, 0, true},
    [TYPE_F64] = {11, 52, 0, true},  [TYPE_TF32] = {8, 10, 13, true}, [TYPE_E4M3] = {4, 3, 0, false},
    [TYPE_E5M2] = {5, 2, 0, true},
};

typedef union { double value; uint64_t bits; } Double;
typedef union { float value; uint32_t bits; } Single;

static int least_exponent(Format format) { return 2 - (1 << (format.exponent_bits - 1)); }

static uint64_t largest_finite(Format format) {
    if (!format.has_infinity) return low_bits(format.exponent_bits + format.fraction_bits) - 1;
    return (low_bits(format.exponent_bits) << format.fraction_bits) - 1;
}

double decode_float(Type type, uint64_t bits) {
    if (type == TYPE_F64) return (Double){.bits = bits}.value;
    if (type == TYPE_F32) return (Single){.bits = bits}.value;
    Format format = formats[type];
    uint64_t magnitude = (bits & low_bits(bits_of(type) - 1)) >> format.unused_bits, largest = largest_finite(format);
    double sign = bits >> (bits_of(type) - 1) & 1 ? -1 : 1;
    if (magnitude > largest) return format.has_infinity && magnitude == largest + 1 ? sign * INFINITY : NAN;
    int above_least = magnitude >> format.fraction_bits ? (magnitude >> format.fraction_bits) - 1 : 0;
    uint64_t digits = magnitude - ((uint64_t)above_least << format.fraction_bits);
    int exponent = least_exponent(format) + above_least - format.fraction_bits;
    return sign * (int64_t)digits * (Double){.bits = (uint64_t)(exponent + 1023) << 52}.value;
}

/* Whether to round away from zero. `rest` is the part that was cut off, as a fraction of 2^64. */
static bool rounds_away(Rounding rounding, bool negative, uint64_t kept, uint64_t rest) {
    const uint64_t half = (uint64_t)1 << 63;
    switch (rounding) {
    case ROUND_RN: return rest > half || (rest == half && kept & 1);
    case ROUND_RNA: return rest >= half;
    case ROUND_RM: return rest && negative;
    case ROUND_RP: return rest && !negative;
    default: return false;
    }
}

static uint64_t with_sign(Type type, bool negative, uint64_t magnitude) {
    return (uint64_t)negative << (bits_of(type) - 1) | magnitude << formats[type].unused_bits;
}

/* Encode digits * 2^exponent, with a single rounding. */
uint64_t encode_scaled(Type type, bool negative, uint64_t digits, int exponent, Rounding rounding, bool stays_finite) {
    if (digits == 0) return with_sign(type, negative, 0);
    Format format = formats[type];
    int least = least_exponent(format), top = exponent + 63 - __builtin_clzll(digits);
    if (top < least) top = least;
    int cut = top - format.fraction_bits - exponent;
    uint64_t kept = cut <= 0 ? digits << -cut : cut < 64 ? digits >> cut : 0;
    uint64_t rest = cut <= 0 ? 0 : cut <= 64 ? digits << (64 - cut) : 1;
    /* The leading one of `kept`, and any carry out of it, add to the exponent's field. */
    uint64_t magnitude = ((uint64_t)(top - least) << format.fraction_bits) + kept;
    magnitude += rounds_away(rounding, negative, kept, rest);
    if (magnitude > largest_finite(format))
        magnitude = largest_finite(format) + (!stays_finite && rounds_away(rounding, negative, 0, UINT64_MAX));
    return with_sign(type, negative, magnitude);
}

static uint32_t encode_single(float value) {
    uint32_t bits = (Single){.value = value}.bits;
    int32_t magnitude = bits & INT32_MAX;
    return magnitude <= 0x7F800000 ? bits : INT32_MAX;
}

uint64_t encode_float(Type type, double value, Rounding rounding, bool stays_finite) {
    uint64_t bits = (Double){.value = value}.bits;
    if (type == TYPE_F64) return bits;
    if (isnan(value)) return low_bits(bits_of(type) - 1); /* PTX's canonical NaN */
    if (isinf(value)) return with_sign(type, value < 0, largest_finite(formats[type]) + !stays_finite);
    int field = bits >> 52 & 0x7FF;
    uint64_t digits = (bits & low_bits(52)) | (uint64_t)(field > 0) << 52;
    return encode_scaled(type, bits >> 63, digits, (field ? field : 1) - 1075, rounding, stays_finite);
}

/* A subnormal becomes a zero of the same sign. */
uint64_t flushed(Type type, uint64_t bits) {
    uint64_t magnitude = bits & low_bits(bits_of(type) - 1);
    return magnitude >> formats[type].unused_bits >> formats[type].fraction_bits ? bits : bits ^ magnitude;
}

/* The functions below convert a whole register. A separate case for float32, the usual type, lets the compiler
   vectorise it. */

void decode_lanes(Type type, const uint64_t *bits, double *restrict values) {
    if (type == TYPE_F32)
        EVERY_LANE(lane) values[lane] = (Single){.bits = bits[lane]}.value;
    else
        EVERY_LANE(lane) values[lane] = decode_float(type, bits[lane]);
}

void encode_lanes(Type type, const double *values, Rounding rounding, bool stays_finite, uint64_t *restrict bits) {
    if (type == TYPE_F32 && rounding == ROUND_RN)
        EVERY_LANE(lane) bits[lane] = encode_single(values[lane]);
    else
        EVERY_LANE(lane) bits[lane] = encode_float(type, values[lane], rounding, stays_finite);
}

void flush_lanes(Type type, uint64_t *bits) { EVERY_LANE(lane) bits[lane] = flushed(type, bits[lane]); }
