/* Finds reads of *poison*, which is what unwritten memory holds: see allocator.c, and `poison` in agreement.py.

   On a GPU such memory may hold any value, whereas poison is one NaN, which a maximum or a comparison would drop. So a
   launch that reads it is run again with numbers in its place. history.c poisons each result that then differs. */
#include <float.h>

#include "../machine.h"

enum { POISON_HALF = 0x7FFD, WORD_BYTES = 4 };

uint8_t poison_byte(const uint8_t *place) { return POISON_HALF >> (uintptr_t)place % 2 * 8 & 0xFF; }

static bool is_poison(const uint8_t *bytes, int count) {
    for (int at = 0; at < count; at++)
        if (bytes[at] != poison_byte(bytes + at)) return false;
    return true;
}

/* Of the tensors that hold a byte, the one with the widest elements. The others are taken for raw views of it. */
const Region *widest_region(const Launch *launch, const uint8_t *byte) {
    const Region *widest = NULL;
    for (const Region *region = launch->regions; region < launch->regions + launch->region_count; region++) {
        if ((int64_t)byte < region->start || (int64_t)byte >= region->end) continue;
        if (!widest || bits_of(region->type) > bits_of(widest->type)) widest = region;
    }
    return widest;
}

/* How many bytes together tell poison. A narrow integer or a float8 may well have the same bits by itself. */
static int telling_bytes(Type type) {
    const int width = bits_of(type) / 8;
    return width >= WORD_BYTES || (width == 2 && is_float(type)) ? width : WORD_BYTES;
}

/* The extremes show through what is monotonic. Assorted small numbers are for the rest, such as a sine or `==`. */
static double float_filling(Filling filling, uint64_t *random) {
    switch (filling) {
    case FILLING_ZERO: return 0;
    case FILLING_POSITIVE: return DBL_MAX;
    case FILLING_NEGATIVE: return -DBL_MAX;
    case FILLING_MINUS_ONE: return -1;
    default: return random_below(random, 129) / 16.0 - 4;
    }
}

static uint64_t integer_filling(Filling filling, Type type, uint64_t *random) {
    switch (filling) {
    case FILLING_ZERO: return 0;
    case FILLING_POSITIVE: return 1; /* Poison itself is a large integer. */
    case FILLING_NEGATIVE: return (uint64_t)1 << (bits_of(type) - 1);
    case FILLING_MINUS_ONE: return UINT64_MAX;
    default: return random_below(random, 16);
    }
}

static void fill(Machine *machine, const Region *region, uint8_t *bytes, int count) {
    const Filling filling = machine->launch->rerun.variant;
    const Type type = region->type;
    const int width = bits_of(type) / 8;
    for (uint8_t *element = bytes; element < bytes + count; element += width) {
        if ((int64_t)element < region->start || (int64_t)element >= region->end) continue;
        uint64_t random = machine->launch->seed + ((int64_t)element - region->start);
        const uint64_t bits = is_float(type) ? encode_float(type, float_filling(filling, &random), ROUND_RN, true)
                                             : integer_filling(filling, type, &random);
        remember_bytes(machine, element, width);
        memcpy(element, &bits, width);
    }
}

static void examine(Machine *machine, uint8_t *byte) {
    Launch *launch = machine->launch;
    const Region *region = widest_region(launch, byte);
    if (!region) return;
    const int count = telling_bytes(region->type);
    uint8_t *first = byte - (uintptr_t)byte % count;
    if (!is_poison(first, count)) return;
    if (launch->rerun.kind == RERUN_FILLED) {
        fill(machine, region, first, count);
    } else if (!launch->has_read_poison) {
        launch->has_read_poison = true;
        launch->poison_pc = machine->warp->pc;
    }
}

/* Call this before global memory is read. The first run notes poison, and a rerun with a filling replaces it. */
void meet_poison(Machine *machine, const Request *request) {
    const Launch *launch = machine->launch;
    if (launch->has_read_poison && launch->rerun.kind != RERUN_FILLED) return;
    EACH_LANE(lane, request->lanes) {
        uint8_t *start = request->host[lane];
        for (uint8_t *byte = start; byte < start + request->bytes; byte += 2) {
            uint16_t half;
            memcpy(&half, byte - (uintptr_t)byte % 2, sizeof half);
            if (half == POISON_HALF) examine(machine, byte);
        }
    }
}
