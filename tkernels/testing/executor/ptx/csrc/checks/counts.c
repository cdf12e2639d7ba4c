/* Counts what a request, which is one warp's load, store or atomic, costs the memory system. */
#include "../machine.h"

enum { SECTOR_BYTES = 32, LINE_BYTES = 128, BANKS = 32, BANK_BYTES = 4, LINES_A_CYCLE = 4 };

/* Sort by counting the addresses below each one, which needs no branch. Most requests are in order already. */
static void sort(uint64_t *addresses, int count) {
    int descents = 0;
    for (int at = 1; at < count; at++) descents += addresses[at - 1] > addresses[at];
    if (!descents) return;
    int64_t keys[WARP_SIZE], ranks[WARP_SIZE] = {0};
    EVERY_LANE(at) keys[at] = at < count ? (int64_t)addresses[at] * WARP_SIZE + at : INT64_MAX;
    for (int other = 0; other < count; other++) EVERY_LANE(at) ranks[at] += keys[other] < keys[at];
    for (int at = 0; at < count; at++) addresses[ranks[at]] = (uint64_t)keys[at] / WARP_SIZE;
}

static int distinct(const uint64_t *sorted, int count, uint64_t unit) {
    int found = count > 0;
    for (int at = 1; at < count; at++) found += (sorted[at] ^ sorted[at - 1]) >= unit;
    return found;
}

/* The most distinct words in any one bank. Wide accesses are aligned, so their first words stand for them all. */
static int bank_conflicts(const uint64_t *sorted, int count) {
    if (count == 0 || sorted[count - 1] / BANK_BYTES - sorted[0] / BANK_BYTES < BANKS) return count > 0;
    uint8_t words[BANKS] = {0}, most = 0;
    for (int at = 0; at < count; at++)
        words[sorted[at] / BANK_BYTES % BANKS] += at == 0 || (sorted[at] ^ sorted[at - 1]) >= BANK_BYTES;
    for (int bank = 0; bank < BANKS; bank++) most = words[bank] > most ? words[bank] : most;
    return most;
}

void count_global(Counts *counts, const Request *request, uint64_t *addresses, int count) {
    sort(addresses, count);
    int sectors = distinct(addresses, count, SECTOR_BYTES), lines = distinct(addresses, count, LINE_BYTES);
    int cycles = (lines + LINES_A_CYCLE - 1) / LINES_A_CYCLE;
    if (request->instruction->opcode == OP_ATOMIC) { /* Atomics are done in L2, so L1's banks play no part. */
        counts->atomics += count;
        counts->atomic_sectors += sectors;
    } else {
        int conflicts = bank_conflicts(addresses, count);
        if (conflicts > cycles) cycles = conflicts;
    }
    counts->sectors += sectors;
    counts->lines += lines;
    counts->line_cycles += cycles;
}

static int wavefronts(const Request *request, Mask lanes) {
    Lanes addresses;
    int count = collect(addresses, request->address, request->lanes & lanes);
    for (int at = 0; at < count; at++) addresses[at] &= UINT32_MAX;
    sort(addresses, count);
    return bank_conflicts(addresses, count);
}

/* Accesses of 8 and 16 bytes are served a half and a quarter of the warp at a time, unless all fit in one go. */
void count_shared(Counts *counts, const Request *request) {
    int total = wavefronts(request, ALL_LANES);
    if (total > 1 && request->bytes > BANK_BYTES) {
        int group = BANKS * BANK_BYTES / request->bytes;
        total = 0;
        for (int first = 0; first < WARP_SIZE; first += group) total += wavefronts(request, low_bits(group) << first);
    }
    counts->wavefronts += total;
}
