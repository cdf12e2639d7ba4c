/* Tells the races that Triton makes on purpose from those that matter.

   Triton loads a scalar or a small block in every warp, and stores it from one. If that warp overwrites what it loaded,
   the other warps' copies of the load may see either value. Such a byte is *contested*. That is harmless if the other
   warps only discard what they load. So the first run gives them the old value, and a rerun from the same memory and
   seed gives them the new. The race matters if the two runs end differently. */
#include <stdlib.h>

#include "machine.h"

/* After this many loads of a contested byte, lanes see what is really there, so that a loop that waits for it ends. */
enum { MAX_LOADS = 1 << 14 };

/* What has been written to one page of global memory. */
struct History {
    History *next;
    uint8_t *page;
    bool is_contested, is_written[PAGE_BYTES];
    uint8_t initial[PAGE_BYTES], result[PAGE_BYTES]; /* before and after the first run */
    uint8_t old[PAGE_BYTES];                         /* before the latest writes that nothing has ordered yet */
};

/* One byte, between two barriers of one program. */
struct Contest {
    const uint8_t *byte;
    int64_t program;
    uint32_t barriers;
    Mask writers;
    int32_t store_pc;
    uint16_t loads;
    uint8_t new;
};

static size_t in_page(const uint8_t *byte) { return (uintptr_t)byte % PAGE_BYTES; }

/* Call this before bytes are written. `is_first` says that no unordered write came before. */
void record_write(Machine *machine, History **slot, uint8_t *bytes, int count, bool is_first) {
    if (!*slot) {
        *slot = allocated(machine, sizeof(History));
        (*slot)->page = bytes - in_page(bytes);
        (*slot)->next = machine->contests.histories;
        machine->contests.histories = *slot;
    }
    History *history = *slot;
    for (size_t at = in_page(bytes), end = at + count; at < end; at++) {
        if (!history->is_written[at]) history->initial[at] = history->result[at] = history->page[at];
        history->is_written[at] = true;
        if (is_first) history->old[at] = history->page[at];
    }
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

/* Keep one race for each store, to describe it by. */
static void note_suspect(Launch *launch, const Fault *race) {
    for (int at = 0; at < launch->suspect_count; at++)
        if (launch->suspects[at].pc == race->pc) return;
    if (launch->suspect_count < (int64_t)(sizeof launch->suspects / sizeof *launch->suspects))
        launch->suspects[launch->suspect_count++] = *race;
}

/* Note that the store of `race`, by `writers`, puts `new` where other warps load. */
void record_contest(Machine *machine, History *history, const Fault *race, Mask writers, const uint8_t *new) {
    Contests *contests = &machine->contests;
    if (contests->is_rerun) return;
    note_suspect(machine->launch, race);
    history->is_contested = true;
    for (int at = 0; at < race->bytes; at++) {
        if (2 * contests->used >= contests->capacity) grow(machine, contests);
        const Contest key = key_of(machine, (const uint8_t *)race->address + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte) *contest = key, contests->used++;
        contest->writers |= writers;
        contest->store_pc = race->pc;
        contest->new = new[at];
    }
}

/* Point a lane of a load at what it is to see, if some of its bytes are contested. */
void settle_contests(Machine *machine, const History *history, Request *request, int lane) {
    if (!history || !history->is_contested) return;
    Contests *contests = &machine->contests;
    const uint8_t *bytes = request->host[lane];
    uint8_t *seen = request->host[lane] = memcpy(contests->seen[lane], bytes, request->bytes);
    for (int at = 0; at < request->bytes; at++) {
        const Contest key = key_of(machine, bytes + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte || contest->writers >> machine->warp->number & 1 || contest->loads == MAX_LOADS) continue;
        contest->loads++;
        if (!contests->is_rerun)
            seen[at] = history->old[in_page(bytes + at)];
        else if (contests->store_pc < 0 || contests->store_pc == contest->store_pc)
            seen[at] = contest->new;
    }
}

/* Whether the current warp may perform its atomic now. A rerun keeps the first run's order of atomics, even if a
   harmless branch has shifted the turns. Otherwise a sum of floats, for one, would differ for no fault of the race. */
bool admits_atomic(Machine *machine) {
    Contests *contests = &machine->contests;
    const uint64_t warp = machine->launch->programs[machine->program->serial - 1] * MAX_WARPS + machine->warp->number;
    if (contests->is_rerun) {
        if (contests->next_atomic == contests->atomic_count) return true;
        if (contests->atomics[contests->next_atomic] != warp) return false;
        contests->next_atomic++;
        machine->progress_step = machine->launch->counts.instructions;
        return true;
    }
    if (contests->atomic_count == contests->atomic_capacity) {
        uint64_t *wider = realloc(contests->atomics, (2 * contests->atomic_capacity + 64) * sizeof *wider);
        if (!wider) fail(machine, STATUS_NO_MEMORY, 0);
        contests->atomics = wider;
        contests->atomic_capacity = 2 * contests->atomic_capacity + 64;
    }
    contests->atomics[contests->atomic_count++] = warp;
    return true;
}

/* Put global memory back as it was before the first run. */
void rewind_memory(Contests *contests, int64_t store_pc) {
    for (History *history = contests->histories; history; history = history->next)
        for (int at = 0; at < PAGE_BYTES; at++) {
            if (!history->is_written[at]) continue;
            if (!contests->is_rerun) history->result[at] = history->page[at];
            history->page[at] = history->initial[at];
        }
    for (size_t at = 0; at < contests->capacity; at++) contests->table[at].loads = 0;
    contests->next_atomic = 0;
    contests->is_rerun = true;
    contests->store_pc = store_pc;
}

int machine_restore(Machine *machine) {
    bool differed = false;
    for (History *history = machine->contests.histories; history; history = history->next)
        for (int at = 0; at < PAGE_BYTES; at++) {
            if (!history->is_written[at]) continue;
            differed |= history->page[at] != history->result[at];
            history->page[at] = history->result[at];
        }
    return differed;
}

void free_contests(Contests *contests) {
    for (History *history = contests->histories, *next; history; history = next) {
        next = history->next;
        free(history);
    }
    free(contests->table);
    free(contests->atomics);
}
