/* Tells the races that Triton makes on purpose from those that matter.

   Triton loads a scalar or a small block in every warp, and stores it from one. The other warps' copies of the load
   may see the value from before that store or from after it. Such a byte is *contested*. That is harmless if the other
   warps only discard what they load. So the first run gives them the old value, and a rerun from the same memory and
   seed gives them the new. The race matters if the two runs end differently. It also matters if the load is no copy,
   which the rerun tells by watching for the storing warp to make the same one.

   A new value may send a warp down another branch, to loads that contest further bytes. So reruns go in *rounds*: a
   contest shows its old value in the round that finds it, and its new value in later ones. */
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
    uint8_t between[PAGE_BYTES];                     /* another value that those writes have replaced, if any */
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
    const size_t place = in_page(bytes);
    if (!is_first && memcmp(bytes, history->old + place, count)) memcpy(history->between + place, bytes, count);
    for (size_t at = place; at < place + count; at++) {
        const uint8_t value = bytes[at - place];
        if (!history->is_written[at]) history->initial[at] = history->result[at] = value;
        history->is_written[at] = true;
        if (is_first) history->old[at] = value;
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

/* Keep one race for each pair of a store and a load, to describe it by. */
static void note_suspect(Launch *launch, const Fault *race) {
    for (int at = 0; at < launch->suspect_count; at++)
        if (launch->suspects[at].pc == race->pc && launch->suspects[at].other_pc == race->other_pc) return;
    if (launch->suspect_count < (int64_t)(sizeof launch->suspects / sizeof *launch->suspects))
        launch->suspects[launch->suspect_count++] = *race;
}

/* Note that the store of `race`, by `writers`, puts `new` where other warps load. */
void record_contest(Machine *machine, History *history, const Fault *race, Mask writers, const uint8_t *new) {
    Contests *contests = &machine->contests;
    if (!contests->round) note_suspect(machine->launch, race);
    history->is_contested = true;
    /* If a store puts the old value back, the one to try is the value that it replaces. */
    const size_t place = in_page((const uint8_t *)race->address);
    if (!memcmp(new, history->old + place, race->bytes)) new = history->between + place;
    for (int at = 0; at < race->bytes; at++) {
        if (2 * contests->used >= contests->capacity) grow(machine, contests);
        const Contest key = key_of(machine, (const uint8_t *)race->address + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte) {
            *contest = key;
            contest->round = contests->round;
            contests->used++;
        }
        if (contest->round < contests->round) continue;
        machine->launch->needs_next_round = true;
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

static bool shows_new(const Contests *contests, const Contest *contest) {
    if (contest->round >= contests->round) return false;
    return contest->round || contests->store_pc < 0 || contests->store_pc == contest->store_pc;
}

/* Point a lane of a load at what it is to see, if some of its bytes are contested. `is_late` says that the load comes
   after the store. */
void settle_contests(Machine *machine, const History *history, Request *request, int lane, bool is_late) {
    if (!history || !history->is_contested) return;
    Contests *contests = &machine->contests;
    const uint8_t *bytes = request->host[lane];
    note_repeats(machine, request, bytes);
    uint8_t *seen = request->host[lane] = memcpy(contests->seen[lane], bytes, request->bytes);
    for (int at = 0; at < request->bytes; at++) {
        const Contest key = key_of(machine, bytes + at);
        Contest *contest = slot_of(contests->table, contests->capacity, &key);
        if (!contest->byte || contest->writers >> machine->warp->number & 1 || contest->loads == MAX_LOADS) continue;
        contest->loads++;
        if (shows_new(contests, contest))
            seen[at] = contest->new;
        else if (is_late)
            seen[at] = history->old[in_page(bytes + at)];
    }
}

/* Whether the current warp may perform its atomic now. A rerun keeps the first run's order of atomics, even if a
   harmless branch has shifted the turns. Otherwise a sum of floats, for one, would differ for no fault of the race. */
bool admits_atomic(Machine *machine) {
    Contests *contests = &machine->contests;
    const uint64_t warp = machine->launch->programs[machine->program->serial - 1] * MAX_WARPS + machine->warp->number;
    if (contests->round) {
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
void rewind_memory(Contests *contests, int64_t store_pc, int round) {
    for (History *history = contests->histories; history; history = history->next)
        for (int at = 0; at < PAGE_BYTES; at++) {
            if (!history->is_written[at]) continue;
            if (!contests->round) history->result[at] = history->page[at];
            history->page[at] = history->initial[at];
        }
    for (size_t at = 0; at < contests->capacity; at++) contests->table[at].loads = 0;
    contests->next_atomic = 0;
    contests->round = round;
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
