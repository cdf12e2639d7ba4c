/* Integer and bit instructions. Each is computed for all 32 lanes, and the caller keeps the results that it wants. */
#include "../machine.h"

static uint64_t high_product(uint64_t a, uint64_t b, Type type) {
    a = extended(a, type), b = extended(b, type);
    if (bits_of(type) < 64) return a * b >> bits_of(type);
    uint64_t high = (unsigned __int128)a * b >> 64;
    return is_signed(type) ? high - (a >> 63 ? b : 0) - (b >> 63 ? a : 0) : high;
}

/* PTX leaves division by zero unspecified, and masked lanes often do it, so it is no fault. */
static uint64_t quotient(uint64_t a, uint64_t b, Type type) {
    a = extended(a, type), b = extended(b, type);
    if (b == 0) return UINT64_MAX;
    if (!is_signed(type)) return a / b;
    return b == UINT64_MAX ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

static uint64_t shifted_right(uint64_t value, uint32_t amount, Type type) {
    value = extended(value, type);
    uint64_t fill = -(value >> 63 & is_signed(type));
    return ((value ^ fill) >> (amount & (uint64_t)63) & -(uint64_t)(amount < 64)) ^ fill;
}

static uint64_t joined(uint64_t low, uint64_t high) { return high << 32 | (uint32_t)low; }

static uint32_t funnel_amount(const Instruction *instruction, uint32_t amount) {
    return HAS(instruction, CLAMP) ? (amount < 32 ? amount : 32) : amount & 31;
}

static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

static uint64_t reversed(uint64_t value, int bits) {
    uint64_t result = 0;
    for (int bit = 0; bit < bits; bit++) result = result << 1 | (value >> bit & 1);
    return result;
}

static uint64_t highest_bit(const Instruction *instruction, uint64_t value) {
    value = extended(value, instruction->type);
    int length = bit_length(is_signed(instruction->type) && value >> 63 ? ~value : value);
    return length && HAS(instruction, SHIFTAMT) ? bits_of(instruction->type) - length : length - 1;
}

static uint64_t extracted(uint64_t value, uint8_t start, uint8_t length, Type type) {
    if (length == 0) return 0;
    uint64_t field = shifted_right(value, start, type) & low_bits(length);
    return is_signed(type) && length < 64 && field >> (length - 1) ? field | ~low_bits(length) : field;
}

static uint64_t inserted(uint64_t field, uint64_t value, uint8_t start, uint8_t length) {
    if (start >= 64) return value;
    uint64_t place = low_bits(length) << start;
    return (value & ~place) | (field << start & place);
}

static uint64_t permuted(uint64_t bytes, uint64_t selectors) {
    uint64_t result = 0;
    for (int at = 0; at < 4; at++, selectors >>= 4) {
        uint64_t byte = bytes >> 8 * (selectors & 7) & 0xFF;
        result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << 8 * at;
    }
    return result;
}

static uint64_t looked_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

static uint64_t saturated(uint64_t value, Type from, Type to) {
    value = extended(value, from);
    uint64_t largest = low_bits(bits_of(to) - is_signed(to));
    int64_t smallest = -sign_bit(to);
    if (is_signed(from) && value >> 63) return (int64_t)value < smallest ? (uint64_t)smallest : value;
    return value < largest ? value : largest;
}

static uint64_t order(uint64_t a, uint64_t b) { return FLAG_LESS + (uint64_t)(a >= b) + (a > b); }

#define RESULT(expression)                                                              \
    EVERY_LANE(lane) {                                                                  \
        uint64_t a = as[lane], b = bs[lane], c = cs[lane], d = ds[lane];                \
        (void)a, (void)b, (void)c, (void)d;                                             \
        result[lane] = (expression);                                                    \
    }                                                                                   \
    return

void compute_integer(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *restrict result) {
    const uint64_t *as = sources[0], *bs = sources[1], *cs = sources[2], *ds = sources[3];
    const Type type = instruction->type, from = instruction->source_type;
    const int bits = bits_of(type);
    const uint64_t mask = low_bits(bits), flags = instruction->flags;
    switch (instruction->opcode) {
    case OP_MOV: RESULT(a);
    case OP_SELECT: RESULT(b ^ ((a ^ b) & -(c & 1)));
    case OP_ADD: RESULT(a + b);
    case OP_SUB: RESULT(a - b);
    case OP_MAD: RESULT(extended(a, type) * extended(b, type) + c); /* serves both .lo and .wide */
    case OP_MUL_HIGH: RESULT(high_product(a, b, type) + c);
    case OP_DIV: RESULT(quotient(a, b, type));
    case OP_REM: RESULT(a - quotient(a, b, type) * b);
    case OP_ABS: RESULT(a & sign_bit(type) ? -a : a);
    case OP_MIN: RESULT(ranked(a, type) < ranked(b, type) ? a : b);
    case OP_MAX: RESULT(ranked(a, type) > ranked(b, type) ? a : b);
    case OP_COMPARE: RESULT(flags >> order(ranked(a, type), ranked(b, type)) & 1);
    case OP_AND: RESULT(a & b);
    case OP_OR: RESULT(a | b);
    case OP_XOR: RESULT(a ^ b);
    case OP_LOP3: RESULT(looked_up(a, b, c, d));
    case OP_SHL: RESULT(a << (b & 63) & -(uint64_t)((b & UINT32_MAX) < 64));
    case OP_SHR: RESULT(shifted_right(a, b, type));
    case OP_FUNNEL_LEFT: RESULT(joined(a, b) << funnel_amount(instruction, c) >> 32);
    case OP_FUNNEL_RIGHT: RESULT(joined(a, b) >> funnel_amount(instruction, c));
    case OP_POPC: RESULT(__builtin_popcountll(a & mask));
    case OP_CLZ: RESULT(bits - bit_length(a & mask));
    case OP_BREV: RESULT(reversed(a, bits));
    case OP_BFIND: RESULT(highest_bit(instruction, a));
    case OP_BFE: RESULT(extracted(a, b, c, type));
    case OP_BFI: RESULT(inserted(a, b, c, d));
    case OP_PRMT: RESULT(permuted(joined(a, b), c));
    case OP_CARRY: RESULT((unsigned __int128)(a & mask) + (b & mask) + c > mask);
    case OP_BORROW: RESULT((a & mask) < (unsigned __int128)(b & mask) + c);
    case OP_RESIZE:
        if (HAS(instruction, SAT)) { RESULT(saturated(a, from, type)); }
        RESULT(extended(extended(a, from), type));
    }
}

/* Combine the old value of an atomic or a reduction with one lane's operand. */
uint64_t combine_integers(Mode mode, Type type, uint64_t old, uint64_t value) {
    switch (mode) {
    case MODE_ADD: return old + value;
    case MODE_MIN: return ranked(old, type) < ranked(value, type) ? old : value;
    case MODE_MAX: return ranked(old, type) > ranked(value, type) ? old : value;
    case MODE_AND: return old & value;
    case MODE_OR: return old | value;
    case MODE_XOR: return old ^ value;
    case MODE_INC: return ranked(old, type) >= ranked(value, type) ? 0 : old + 1;
    case MODE_DEC: return ranked(old, type) == 0 || ranked(old, type) > ranked(value, type) ? value : old - 1;
    default: return value;
    }
}
