/* The tensor cores. One step multiplies a warp's 16 rows of A by 8 columns of B.

   Lane 4 * i + j holds the j-th quarter of each block of row i and row i + 8 of A, and of column i of B. Of the sums it
   holds columns 2 * j and 2 * j + 1 of the same two rows. The sums are computed in doubles, and rounded once. */
#include <math.h>

#include "../machine.h"

enum { ROWS = 16, COLUMNS = 8, MAX_DEPTH = 32, CHUNK_BYTES = 16 };

static int per_register(Type type) { return type == TYPE_F64 ? 1 : 32 / bits_of(type); }

static double element(Type type, uint64_t bits, int at) {
    bits >>= at * bits_of(type);
    return is_float(type) ? decode_float(type, bits) : (int64_t)extended(bits, type);
}

static uint64_t rounded(const Instruction *instruction, double sum) {
    if (is_float(instruction->type)) return encode_float(instruction->type, sum, ROUND_RN, false);
    return (uint32_t)(int64_t)(HAS(instruction, SATFINITE) ? fmin(fmax(sum, INT32_MIN), INT32_MAX) : sum);
}

void multiply_matrices(Machine *machine, const Instruction *instruction) {
    const int32_t *sources = instruction->sources;
    const int factors = per_register(instruction->source_type), packed = per_register(instruction->type);
    double a[ROWS][MAX_DEPTH], b[MAX_DEPTH][COLUMNS], sums[ROWS][COLUMNS];
    for (int block = 0; block < instruction->count; block++) {
        const uint64_t *upper = operand(machine, sources[PRODUCT_A + 2 * block]);
        const uint64_t *lower = operand(machine, sources[PRODUCT_A + 2 * block + 1]);
        const uint64_t *right = operand(machine, sources[PRODUCT_B + block]);
        EVERY_LANE(lane) for (int at = 0; at < factors; at++) {
            int k = (4 * block + lane % 4) * factors + at;
            a[lane / 4][k] = element(instruction->source_type, upper[lane], at);
            a[lane / 4 + 8][k] = element(instruction->source_type, lower[lane], at);
            b[k][lane / 4] = element(instruction->second_type, right[lane], at);
        }
    }
#define SUM sums[lane / 4 + at / 2 * 8][lane % 4 * 2 + at % 2]
    const uint64_t *adds = operand(machine, sources[PRODUCT_ADDS]);
    for (int at = 0; at < 4; at++) {
        const uint64_t *before = operand(machine, sources[PRODUCT_SUMS + at / packed]);
        EVERY_LANE(lane) SUM = adds[lane] & 1 ? element(instruction->type, before[lane], at % packed) : 0;
    }
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < 4 * instruction->count * factors; k++)
            for (int column = 0; column < COLUMNS; column++)
                sums[row][column] = fma(a[row][k], b[k][column], sums[row][column]);
    for (int at = 0; at < 4; at++) {
        uint64_t *target = machine->warp->registers[instruction->targets[at / packed]];
        EVERY_LANE(lane) {
            uint64_t bits = rounded(instruction, SUM);
            target[lane] = at % packed ? target[lane] | bits << 16 : bits;
        }
    }
}

/* The address of a row of 16 bytes, according to a wgmma's descriptor.
   A tile is 8 rows of A or columns of B, and has two blocks of 8 such rows.
   They run along K, or if `is_transposed` across it. These are the "canonical layouts" of the PTX manual. */
static uint32_t described_row(uint64_t descriptor, bool is_transposed, int tile, int block, int row) {
    static const int chunks_by_swizzle[] = {1, 8, 4, 2};
    const int chunks = chunks_by_swizzle[descriptor >> 62], base = descriptor >> 49 & 7;
    const uint32_t start = descriptor & 0x3FFF, leading = descriptor >> 16 & 0x3FFF, stride = descriptor >> 32 & 0x3FFF;
    uint32_t chunk = start + row * chunks;
    if (chunks == 1)
        chunk += tile * stride + block * leading;
    else if (is_transposed)
        chunk += tile % chunks + tile / chunks * leading + block * stride;
    else
        chunk += tile * stride + block;
    return (chunk ^ ((chunk / 8 - base) & (chunks - 1))) * CHUNK_BYTES;
}

/* The addresses that ldmatrix needs for `count` tiles, from a descriptor and the number of the first tile. */
void describe_rows(Machine *machine, const Instruction *instruction) {
    const uint64_t *descriptor = operand(machine, instruction->sources[0]);
    const uint64_t *first = operand(machine, instruction->sources[1]);
    uint64_t *target = machine->warp->registers[instruction->targets[0]];
    EVERY_LANE(lane) {
        int tile = first[lane] + lane / 8 % instruction->count, block = lane / 8 / instruction->count;
        target[lane] = described_row(descriptor[lane], HAS(instruction, TRANS), tile, block, lane % 8);
    }
}
