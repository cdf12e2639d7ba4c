/* Tells the races that Triton makes on purpose from those that matter.

   Triton loads a scalar or a small block in every warp, and stores it from one. The other warps' copies of the load
   may see the value from before that store or from after it. Such a byte is *contested*. That is harmless if the other
   warps only discard what they load. So the first run gives them the old value, and a rerun from the same memory and
   seed gives them the new. The race matters if the two runs end differently. It also matters if the load is no copy,
   which the rerun tells by watching for the storing warp to make the same one.

   A new value may send a warp down another branch, to loads that contest further bytes. So reruns go in *rounds*: a
   contest shows its old value in the round that finds it, and its new value in later ones.

   Two races may cancel, as when a head and a tail both advance and only their difference is used. So the last reruns
   are *mixes*. Each load has a number, made of its warp, its cell and its side of the store. A mix shows the new value
   to the loads whose number has one bit set, or has it clear. So two loads with different numbers get each other's
   opposite in some mix. */
#include <stdlib.h>

#include "../machine.h"

/* After this many loads of a contested byte, lanes see what is really there, so that a loop that waits for it ends. */
enum { MAX_LOADS = 1 << 14 };

enum { MAX_MIX_BITS = 5 };

/* What has been overwritten in one page of global memory. */
struct Overwritten {
    bool is_contested;
    uint8_t old[PAGE_BYTES];     /* before the latest writes that nothing has ordered yet */
    uint8_t between[PAGE_BYTES]; /* another value that those writes have replaced, if any */
};

/* One byte, between two barriers of one program. */
struct Contest {
    const uint8_t *byte;
    int64_t program;
    uint32_t barriers;
    Mask writers;
    int32_t store_pc;
    uint16_t loads;
    uint8_t new, round;
    uint32_t cell; /* counts the contested cells between those barriers, from 0 */
};

/* Call this before bytes are written. `is_first` says that no unordered write came before. */
void record_write(Machine *machine, Overwritten **slot, const uint8_t *bytes, int count, bool is_first) {
    if (!*slot) *slot = allocated(machine, sizeof(Overwritten));
    uint8_t *old = (*slot)->old + in_page(bytes), *between = (*slot)->between + in_page(bytes);
    if (is_first)
        memcpy(old, bytes, count);
    else if (memcmp(bytes, old, count))
        memcpy(between, bytes, count);
}

static Contest *slot_of(Contest *table, size_t capacity, const Contest *key) {
    size_t at = ((uintptr_t)key->byte + key->program * 1000003 + key->barriers * 8191) * 0x9E3779B97F4A7C15 >> 32;
    for (;; at++) {
        Contest *slot = &table[at & (capacity - 1)];
        if (!slot->byte) return slot;
        if (slot->byte == key->byte && slot->program == key->program && slot->barriers == key->barriers) return slot;
    }
}

static Contest key_of(const Machine *machine, const uint8_t *byte) {
    const Program *program = machine->program;
    return (Contest){.byte = byte, .program = machine->launch->programs[program->serial - 1],
                     .barriers = program->barriers};
}

static void grow(Machine *machine, Contests *contests) {
    size_t capacity = contests->capacity ? 2 * contests->capacity : 256;
    Contest *table = allocated(machine, capacity * sizeof(Contest));
    for (size_t at = 0; at < contests->capacity; at++)
        if (contests->table[at].byte) *slot_of(table, capacity, &contests->table[at]) = contests->table[at];
    free(contests->table);
    contests->table = table;
    contests->capacity = capacity;
}

/* Keep one race for each pair of a store and a load, to describe it by. */
static void note_suspect(Launch *launch, const Fault *race) {
    for (int at = 0; at < launch->suspect_count; at++)
        if (launch->suspects[at].pc == race->pc && launch->suspects[at].other_pc == race->other_pc) return;
    if (launch->suspect_count < (int64_t)(sizeof launch->suspects / sizeof *launch->suspects))
        launch->suspects[launch->suspect_count++] = *race;
}

/* Raise the count of mixes, so that there are two for each bit of the numbers of a cell's loads. */
static void count_mixes(Launch *launch, uint32_t cell) {
    const uint32_t used_bits = (launch->threads / WARP_SIZE - 1) | (2 * cell + 1);
    const int bits = 32 - __builtin_clz(used_bits), count = 2 * (bits < MAX_MIX_BITS ? bits : MAX_MIX_BITS);
    if (count > launch->mix_count) launch->mix_count = count;
}

/* Note that the store of `race`, by `writers`, puts `new` where other warps load. */
void record_contest(Machine *machine, Overwritten *page, const Fault *race, Mask writers, const uint8_t *new) {
    Contests *contests = &machine->contests;
    Launch *launch = machine->launch;
    if (launch->rerun.kind == RERUN_NONE) note_suspect(launch, race);
    page->is_contested = true;
    /* If a store puts the old value back, the one to try is the value that it replaces. */
    const size_t place = in_page((const uint8_t *)race->address);
    if (!memcmp(new, page->old + place, race->bytes)) new = page->between + place;
    const uint32_t cell = machine->program->contested_cells;
    for (int at = 0; at < race->bytes; at++) {
        if (2 * contests->used >= contests->capacity) grow(machine, contests);
        const Contest key = key_of(machine, (const uint8_t *)race->address + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte) {
            *contest = key;
            contest->round = launch->rerun.round;
            contest->cell = cell;
            machine->program->contested_cells = cell + 1;
            count_mixes(launch, cell);
            contests->used++;
        }
        if (contest->round < launch->rerun.round) continue;
        launch->needs_next_round = true;
        contest->writers |= writers;
        contest->store_pc = race->pc;
        contest->new = new[at];
    }
}

/* Note the suspects whose storing warp is the current one, and is making their load. */
static void note_repeats(Machine *machine, const Request *request, const uint8_t *bytes) {
    Launch *launch = machine->launch;
    for (int at = 0; at < launch->suspect_count; at++) {
        const Fault *race = &launch->suspects[at];
        if (race->other_pc != request->instruction - launch->code) continue;
        if (race->program != launch->programs[machine->program->serial - 1]) continue;
        if (race->thread / WARP_SIZE != machine->warp->number) continue;
        if ((uint64_t)race->address - (uint64_t)bytes < (uint64_t)request->bytes) launch->is_repeated[at] = true;
    }
}

static bool shows_new(const Machine *machine, const Contest *contest) {
    const Rerun *rerun = &machine->launch->rerun;
    if (contest->round >= rerun->round) return false;
    if (rerun->kind == RERUN_LATE) return contest->round || rerun->variant < 0 || rerun->variant == contest->store_pc;
    if (rerun->kind != RERUN_MIXED) return false;
    const uint32_t number = machine->warp->number ^ (2 * contest->cell + (machine->warp->pc > contest->store_pc));
    return (number >> rerun->variant / 2 ^ rerun->variant) & 1;
}

/* Point a lane of a load at what it is to see, if some of its bytes are contested. `is_late` says that the load comes
   after the store. */
void settle_contests(Machine *machine, const Overwritten *page, Request *request, int lane, bool is_late) {
    if (!page || !page->is_contested) return;
    Contests *contests = &machine->contests;
    const uint8_t *bytes = request->host[lane];
    note_repeats(machine, request, bytes);
    uint8_t *seen = request->host[lane] = memcpy(contests->seen[lane], bytes, request->bytes);
    /* An element may span several cells. Its first contested byte decides for it, so that it is never torn. */
    const int width = element_bytes(request->instruction);
    const Contest *deciding = NULL;
    for (int at = 0; at < request->bytes; at++) {
        if (at % width == 0) deciding = NULL;
        const Contest key = key_of(machine, bytes + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte || contest->writers >> machine->warp->number & 1 || contest->loads == MAX_LOADS) continue;
        contest->loads++;
        if (!deciding) deciding = contest;
        if (shows_new(machine, deciding))
            seen[at] = contest->new;
        else if (is_late)
            seen[at] = page->old[in_page(bytes + at)];
    }
}

void rewind_contests(Contests *contests) {
    for (size_t at = 0; at < contests->capacity; at++) contests->table[at].loads = 0;
}
