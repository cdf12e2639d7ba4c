/* The race detector. Each piece of memory has a shadow cell, which remembers its last write and two of its reads.

   Two accesses race if one changes the value, they are not both volatile or atomic, and nothing orders them. They are
   ordered within a warp, by a barrier within a program, and by a release and a later acquire. Time is a single counter,
   which advances at each barrier and release. Where it is too coarse to decide, the accesses count as ordered.
   One kind of race is often harmless, and contests.c judges it. */
#include <stdlib.h>

#include "machine.h"

enum { FIRST_CAPACITY = 256 };

typedef struct {
    uint32_t program; /* the program's serial, or 0 if there has been no access */
    Mask warps;
    uint32_t time;
    uint32_t pc : 29, is_strong : 1;
    uint32_t is_in_flight : 1; /* an asynchronous copy that has not been waited for */
    uint32_t is_silent : 1; /* a write of the value that was there already */
} Access;

typedef struct {
    Access write, reads[2];
} Cell;

/* A page's cells are as wide as the narrowest access to it so far. */
typedef struct {
    uint64_t number;
    Cell *cells;
    int cell_shift;
    History *history; /* NULL until the page is written, and for shared memory */
} Page;

struct Shadow {
    Page *pages; /* a hash table */
    size_t capacity, used;
    Page *last_page;
    uint32_t time;
    uint32_t release_time[]; /* the time of each program's latest release, indexed by its serial */
};

Shadow *shadow_create(int64_t programs) { return calloc(1, sizeof(Shadow) + (programs + 1) * sizeof(uint32_t)); }

/* Forget all accesses. The histories stay. */
void shadow_clear(Shadow *shadow, int64_t programs) {
    for (Page *page = shadow->pages; page < shadow->pages + shadow->capacity; page++)
        if (page->cells) memset(page->cells, 0, (PAGE_BYTES >> page->cell_shift) * sizeof(Cell));
    shadow->time = 0;
    memset(shadow->release_time, 0, (programs + 1) * sizeof(uint32_t));
}

void shadow_destroy(Shadow *shadow) {
    if (!shadow) return;
    for (size_t at = 0; at < shadow->capacity; at++) free(shadow->pages[at].cells);
    free(shadow->pages);
    free(shadow);
}

static Page *slot_of(Page *pages, size_t capacity, uint64_t number) {
    size_t at = number * 0x9E3779B97F4A7C15 >> 32;
    while (pages[at &= capacity - 1].cells && pages[at].number != number) at++;
    return &pages[at];
}

static void grow(Machine *machine, Shadow *shadow) {
    size_t capacity = shadow->capacity ? 2 * shadow->capacity : FIRST_CAPACITY;
    Page *pages = allocated(machine, capacity * sizeof(Page));
    for (size_t at = 0; at < shadow->capacity; at++)
        if (shadow->pages[at].cells) *slot_of(pages, capacity, shadow->pages[at].number) = shadow->pages[at];
    free(shadow->pages);
    shadow->pages = pages;
    shadow->capacity = capacity;
}

static void split_cells(Machine *machine, Page *page, int cell_shift) {
    Cell *cells = allocated(machine, (PAGE_BYTES >> cell_shift) * sizeof(Cell));
    for (int at = 0; page->cells && at < PAGE_BYTES >> cell_shift; at++)
        cells[at] = page->cells[at >> (page->cell_shift - cell_shift)];
    free(page->cells);
    page->cells = cells;
    page->cell_shift = cell_shift;
}

/* The first cell of a lane's access. An access is aligned, so it lies within one page, which becomes `last_page`. */
static Cell *cells_of(Machine *machine, const Request *request, int lane, int *cell_bytes) {
    Shadow *shadow = machine->shadow;
    uint64_t address = (uint64_t)request->host[lane], number = address / PAGE_BYTES;
    Page *page = shadow->last_page;
    if (!page || page->number != number) {
        if (2 * shadow->used >= shadow->capacity) grow(machine, shadow);
        page = shadow->last_page = slot_of(shadow->pages, shadow->capacity, number);
        page->number = number;
        shadow->used += !page->cells;
    }
    if (!page->cells || request->bytes < 1 << page->cell_shift)
        split_cells(machine, page, __builtin_ctz(request->bytes));
    *cell_bytes = 1 << page->cell_shift;
    return page->cells + (address % PAGE_BYTES >> page->cell_shift);
}

static Access access_of(const Machine *machine, const Request *request) {
    return (Access){machine->program->serial, (Mask)1 << machine->warp->number, machine->shadow->time,
                    request->instruction - machine->launch->code, HAS(request->instruction, STRONG), false, false};
}

/* Whether the current program made the access, and has passed no barrier since. */
static bool is_recent(const Machine *machine, const Access *access) {
    return access->program == machine->program->serial && access->time >= machine->program->barrier_time;
}

/* Whether a barrier, or a release and an acquire, came between the access and now. */
static bool is_synchronised(const Machine *machine, const Request *request, const Access *access) {
    const Program *program = machine->program;
    /* Shared memory is private to a program. A cell that names another program is left over from one that has ended. */
    if (request->space == SPACE_SHARED) return !is_recent(machine, access);
    if (access->program == 0 || (access->program == program->serial && !is_recent(machine, access))) return true;
    if (access->program == program->serial) { /* With no barrier, a warp releases and acquires only for itself. */
        if (access->time >= machine->warp->acquire_time) return false;
        for (Mask rest = access->warps & ~((Mask)1 << machine->warp->number); rest; rest &= rest - 1)
            if (access->time >= program->warps[__builtin_ctz(rest)].release_time) return false;
        return true;
    }
    return access->time < program->acquire_time && access->time < machine->shadow->release_time[access->program];
}

static bool is_own(const Access *earlier, const Access *now) {
    return earlier->program == now->program && earlier->warps & now->warps;
}

static bool conflicts(const Machine *machine, const Request *request, const Access *earlier, const Access *now) {
    return !(earlier->is_strong && now->is_strong) && !is_synchronised(machine, request, earlier);
}

static _Noreturn void fail_race(Machine *machine, const Request *request, int lane, const Access *other, Mask warps) {
    Launch *launch = machine->launch;
    launch->fault.other_pc = other->pc;
    launch->fault.other_program = launch->programs[other->program - 1];
    launch->fault.other_warp = __builtin_ctz(warps);
    fail_access(machine, STATUS_RACE, request, lane);
}

/* Only a wait orders an access after an asynchronous copy. A barrier does not, and nor does being in the same warp. */
static void check_landed(Machine *machine, const Request *request, int lane, const Cell *cell) {
    if (!cell->write.is_in_flight || cell->write.program != machine->program->serial) return;
    machine->launch->fault.other_pc = cell->write.pc;
    fail_access(machine, STATUS_IN_FLIGHT, request, lane);
}

static void acquire(Machine *machine, const Request *request, const Cell *cell) {
    if (!HAS(request->instruction, ACQUIRE) || !cell->write.program) return;
    const uint32_t time = cell->write.time + 1;
    if (time > machine->program->acquire_time) machine->program->acquire_time = time;
    if (time > machine->warp->acquire_time) machine->warp->acquire_time = time;
}

/* Leave it to contests.c to judge a race between a store to a cell and other warps' copies of the writer's own load. */
static void contest(Machine *machine, const Cell *cell, const Access *store, const Access *load, const uint8_t *new) {
    const Page *page = machine->shadow->last_page;
    const int64_t program = machine->launch->programs[store->program - 1];
    const uint64_t address = page->number * PAGE_BYTES + ((cell - page->cells) << page->cell_shift);
    const Fault race = {.pc = store->pc, .program = program, .thread = __builtin_ctz(store->warps) * WARP_SIZE,
                        .space = SPACE_GLOBAL, .bytes = 1 << page->cell_shift, .address = address, .other_pc = load->pc,
                        .other_program = program, .other_warp = __builtin_ctz(load->warps & ~store->warps)};
    record_contest(machine, page->history, &race, store->warps, new ? new : (const uint8_t *)address);
}

static bool repeats_writers_load(const Machine *machine, const Request *request, const Cell *cell, const Access *now) {
    if (request->space != SPACE_GLOBAL || cell->write.program != now->program) return false;
    if (request->instruction->opcode == OP_ATOMIC) return false;
    for (const Access *read = cell->reads; read < cell->reads + 2; read++)
        if (is_recent(machine, read) && read->pc == now->pc && read->warps & cell->write.warps) return true;
    return false;
}

static void remember_read(const Machine *machine, const Request *request, Cell *cell, const Access *now) {
    for (Access *read = cell->reads; read < cell->reads + 2; read++)
        if (is_recent(machine, read) && read->pc == now->pc) {
            read->warps |= now->warps;
            read->time = now->time;
            return;
        }
    Access *first = &cell->reads[0], *second = &cell->reads[1];
    bool is_covered = is_synchronised(machine, request, first) || (is_own(first, now) && first->warps == now->warps);
    if (is_covered) {
        *first = *now;
    } else if (first->program == now->program && second->program != now->program &&
               !is_synchronised(machine, request, second)) { /* Keep the only trace of another program. */
        first->warps |= now->warps;
        first->time = now->time;
    } else {
        *second = *now;
    }
}

/* Return whether the read comes after a store that it is in contest with. */
static bool read_cell(Machine *machine, const Request *request, int lane, Cell *cell, const Access *now) {
    const Access *write = &cell->write;
    const bool races = conflicts(machine, request, write, now) && !write->is_silent && !is_own(write, now);
    if (races) {
        if (!repeats_writers_load(machine, request, cell, now)) fail_race(machine, request, lane, write, write->warps);
        contest(machine, cell, write, now, NULL);
    }
    remember_read(machine, request, cell, now);
    return races;
}

/* Call this before the lane's bytes are read, since it may point the lane at others. */
void note_read(Machine *machine, Request *request, int lane) {
    const Access now = access_of(machine, request);
    bool is_late = false;
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        check_landed(machine, request, lane, cell);
        acquire(machine, request, cell);
        is_late |= read_cell(machine, request, lane, cell, &now);
    }
    if (is_late || machine->contests.is_rerun)
        settle_contests(machine, machine->shadow->last_page->history, request, lane);
}

static void check_change(Machine *machine, const Request *request, int lane, const Cell *cell, const Access *now,
                         const uint8_t *new) {
    if (conflicts(machine, request, &cell->write, now) && !is_own(&cell->write, now))
        fail_race(machine, request, lane, &cell->write, cell->write.warps);
    for (const Access *read = cell->reads; read < cell->reads + 2; read++) {
        Mask others = is_own(read, now) ? read->warps & ~now->warps : read->warps;
        if (!others || !conflicts(machine, request, read, now)) continue;
        if (!is_own(read, now) || request->space != SPACE_GLOBAL) fail_race(machine, request, lane, read, others);
        contest(machine, cell, now, read, new);
    }
}

/* Triton lays out shared memory itself. Threads write to the same address in one store only if they hold copies of the
   same value, so that is no race. The copies may still differ in their bits: in a sum of products, each lane fuses its
   own product, and so it rounds in its own way. */
static bool is_copy_of_last_write(const Machine *machine, const Request *request, const Cell *cell, const Access *now) {
    return request->space == SPACE_SHARED && !now->is_strong && is_recent(machine, &cell->write) &&
           cell->write.pc == now->pc;
}

/* Call this before `data` is stored. */
void note_write(Machine *machine, const Request *request, int lane, const uint8_t *data) {
    Access now = access_of(machine, request);
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        check_landed(machine, request, lane, cell);
        acquire(machine, request, cell);
        now.is_silent = is_copy_of_last_write(machine, request, cell, &now) ||
                        !memcmp(request->host[lane] + at, data + at, cell_bytes);
        if (request->space == SPACE_GLOBAL)
            record_write(machine, &machine->shadow->last_page->history, request->host[lane] + at, cell_bytes,
                         !is_recent(machine, &cell->write) || is_synchronised(machine, request, &cell->write));
        if (!now.is_silent) check_change(machine, request, lane, cell, &now, data + at);
        if (now.is_silent && is_recent(machine, &cell->write) && cell->write.is_strong == now.is_strong) {
            cell->write.warps |= now.warps;
            cell->write.time = now.time;
        } else if (!now.is_silent || !now.is_strong || HAS(request->instruction, RELEASE)) {
            cell->write = now;
        } else { /* An atomic that changes nothing is only a read. */
            read_cell(machine, request, lane, cell, &now);
        }
    }
}

/* An asynchronous copy must come after earlier accesses when it starts, and counts as a write when it is waited for. */
void note_copy(Machine *machine, const Request *request, int lane, bool starts) {
    Access now = access_of(machine, request);
    now.is_in_flight = starts;
    if (!starts && request->instruction->opcode == OP_BULK_LOAD) now.warps = ~(Mask)0; /* Any warp may wait for it. */
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        if (starts && !is_copy_of_last_write(machine, request, cell, &now)) {
            check_landed(machine, request, lane, cell);
            check_change(machine, request, lane, cell, &now, NULL);
        }
        cell->write = now;
    }
}

void note_release(Machine *machine) {
    machine->warp->release_time = machine->shadow->release_time[machine->program->serial] = ++machine->shadow->time;
}

void note_fence(Machine *machine) {
    note_release(machine);
    machine->warp->acquire_time = machine->program->acquire_time = machine->shadow->time;
}

void note_barrier(Machine *machine) { machine->program->barrier_time = ++machine->shadow->time; }
