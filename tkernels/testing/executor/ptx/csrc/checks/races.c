/* The race detector. Each piece of memory has a cell of shadow.h, which remembers the accesses to it.

   Two accesses race if one changes the value, they are not both volatile or atomic, and nothing orders them. They are
   ordered within a warp, by a barrier within a program, and by a release and a later acquire. Between programs,
   ordering.c follows those from address to address. Between the warps of a program, only their times are compared.
   One kind of race is often harmless, and contests.c judges it. */
#include "shadow.h"

/* A longer list is dropped once an access has come after all of it, since checking it again and again is quadratic. */
enum { LONGEST_KEPT_LIST = 256 };

static inline Access access_of(const Machine *machine, const Request *request, bool is_write) {
    const Instruction *instruction = request->instruction;
    return (Access){.program = machine->program->serial, .warps = (Mask)1 << machine->warp->number,
                    .time = machine->shadow->time, .pc = instruction - machine->launch->code, .is_write = is_write,
                    .is_strong = HAS(instruction, STRONG), .is_observed = HAS(instruction, OBSERVED)};
}

/* Whether the current program made the access, and has passed no barrier since. */
static bool is_recent(const Machine *machine, const Access *access) {
    return access->program == machine->program->serial && access->time >= machine->program->barrier_time;
}

/* Whether an access needs no more thought, as far as the current program's own barriers and releases tell. */
static inline bool is_settled(const Machine *machine, const Request *request, const Access *access) {
    const Program *program = machine->program;
    /* Shared memory is private to a program. A cell that names another program is left over from one that has ended. */
    if (request->space == SPACE_SHARED) return !is_recent(machine, access);
    if (access->program != program->serial) return access->program == 0;
    if (!is_recent(machine, access)) return true;
    /* With no barrier, a warp releases and acquires only for itself. */
    if (access->time >= machine->warp->acquire_time) return false;
    for (Mask rest = access->warps & ~((Mask)1 << machine->warp->number); rest; rest &= rest - 1)
        if (access->time >= program->warps[__builtin_ctz(rest)].release_time) return false;
    return true;
}

static bool is_own(const Access *earlier, const Access *now) {
    return earlier->program == now->program && earlier->warps & now->warps;
}

static bool observes(const Machine *machine, const Access *access, const Access *earlier) {
    return access->program == machine->program->serial && access->is_observed && access->time > earlier->time;
}

/* Whether the current program has seen the cell's value since a strong access. Even a relaxed read orders that one
   access, as when the last program to count itself in sets the counter back. */
static bool has_seen(const Machine *machine, const Cell *cell, const Access *earlier) {
    if (observes(machine, &cell->write, earlier)) return true;
    if (observes(machine, &cell->reads[0], earlier) || observes(machine, &cell->reads[1], earlier)) return true;
    const Past *past = past_of(machine, cell);
    const Item *items = machine->shadow->items;
    for (int is_write = 0; past && is_write < 2; is_write++)
        for (uint32_t at = past->lists[true][is_write]; at; at = items[at].next)
            if (observes(machine, &items[at].access, earlier)) return true;
    return false;
}

static bool is_ordered_by_atomics(Machine *machine, const Cell *cell, const Access *earlier) {
    if (earlier->is_strong && observes(machine, &cell->write, earlier)) return true; /* It spares a search. */
    if (earlier->program != machine->program->serial && happens_before(machine, earlier)) {
        machine->launch->was_ordered_by_atomics = true;
        return true;
    }
    return earlier->is_strong && has_seen(machine, cell, earlier);
}

static inline bool conflicts(Machine *machine, const Request *request, const Cell *cell, const Access *earlier,
                             const Access *now) {
    if ((earlier->is_strong && now->is_strong) || is_settled(machine, request, earlier)) return false;
    return request->space == SPACE_SHARED || !is_ordered_by_atomics(machine, cell, earlier);
}

static _Noreturn void fail_race(Machine *machine, const Request *request, int lane, const Access *other, Mask warps) {
    Launch *launch = machine->launch;
    launch->fault.other_pc = other->pc;
    launch->fault.other_program = launch->programs[other->program - 1];
    launch->fault.other_warp = __builtin_ctz(warps);
    fail_access(machine, STATUS_RACE, request, lane);
}

/* Only a wait orders an access after an asynchronous copy. A barrier does not, and nor does being in the same warp. */
static inline void check_landed(Machine *machine, const Request *request, int lane, const Cell *cell) {
    const Access *copy = &cell->write;
    if (!copy->is_in_flight) return;
    /* Another program's copy is left over in shared memory. In global memory it is a race, unless it was released. */
    if (copy->program != machine->program->serial && (request->space == SPACE_SHARED || !happens_before(machine, copy)))
        return;
    if (copy->is_strong && HAS(request->instruction, STRONG)) return;
    machine->launch->fault.other_pc = copy->pc;
    fail_access(machine, STATUS_IN_FLIGHT, request, lane);
}

static void acquire(Machine *machine, const Request *request, const Cell *cell) {
    const Past *past = past_of(machine, cell);
    if (!order_read(machine, request->instruction, past ? past->released : 0) || !cell->write.program) return;
    const uint32_t time = cell->write.time + 1;
    if (time > machine->warp->acquire_time) machine->warp->acquire_time = time;
}

/* Whether contests.c can judge a race: it is one between a store and a load by two warps of one program. */
static bool may_contest(const Machine *machine, const Request *request, const Access *store, const Access *load) {
    return request->space == SPACE_GLOBAL && store->program == load->program &&
           machine->launch->code[load->pc].opcode != OP_ATOMIC;
}

static void contest(Machine *machine, const Cell *cell, const Access *store, const Access *load, const uint8_t *new) {
    const Page *page = machine->shadow->last_page;
    const int64_t program = machine->launch->programs[store->program - 1];
    const uint64_t address = page->number * PAGE_BYTES + ((cell - page->cells) << page->cell_shift);
    const Fault race = {.pc = store->pc, .program = program, .thread = __builtin_ctz(store->warps) * WARP_SIZE,
                        .space = SPACE_GLOBAL, .bytes = 1 << page->cell_shift, .address = address, .other_pc = load->pc,
                        .other_program = program, .other_warp = __builtin_ctz(load->warps & ~store->warps)};
    record_contest(machine, page->overwritten, &race, store->warps, new ? new : (const uint8_t *)address);
}

/* Remembering accesses */

/* With atomics, a later access may be ordered after some accesses and not others. So all of them must be kept. */
static bool keeps_all(const Machine *machine, const Request *request) {
    return machine->shadow->has_strong_accesses && request->space == SPACE_GLOBAL;
}

/* Whether all that races with the earlier access also races with this one, which can so take its place. */
static inline bool supersedes(const Machine *machine, const Request *request, const Access *now,
                              const Access *earlier) {
    if (earlier->program != now->program) return is_settled(machine, request, earlier);
    const bool is_alike = earlier->is_strong == now->is_strong && earlier->is_observed <= now->is_observed;
    if (!is_alike && request->space == SPACE_GLOBAL) return false;
    return earlier->warps == now->warps || is_settled(machine, request, earlier);
}

static void remember_read(Machine *machine, const Request *request, Cell *cell, const Access *now) {
    for (Access *read = cell->reads; read < cell->reads + 2; read++)
        if (is_recent(machine, read) && read->pc == now->pc) {
            read->warps |= now->warps;
            read->time = now->time;
            return;
        }
    Access *first = &cell->reads[0], *second = &cell->reads[1];
    if (supersedes(machine, request, now, first)) {
        *first = *now;
    } else if (keeps_all(machine, request)) {
        Access *place = first->program != now->program && second->program == now->program ? first : second;
        if (!supersedes(machine, request, now, place)) set_aside(machine, cell, *place);
        *place = *now;
    } else if (first->program == now->program && second->program != now->program &&
               !is_settled(machine, request, second)) { /* Keep the only trace of another program. */
        first->warps |= now->warps;
        first->time = now->time;
    } else {
        *second = *now;
    }
}

/* A plain write that changes a cell has come after all other programs' accesses, so it can stand for them. */
static void forget_earlier(const Machine *machine, Cell *cell) {
    Past *past = past_of(machine, cell);
    if (past) memset(past->lists, 0, sizeof past->lists);
    for (Access *read = cell->reads; read < cell->reads + 2; read++)
        if (read->program != machine->program->serial) *read = (Access){0};
}

static void remember_write(Machine *machine, const Request *request, Cell *cell, const Access *now) {
    if (keeps_all(machine, request)) {
        if (!now->is_strong && !now->is_silent)
            forget_earlier(machine, cell);
        else if ((now->is_strong || cell->write.is_strong) && !supersedes(machine, request, now, &cell->write))
            set_aside(machine, cell, cell->write);
        if (now->is_strong) order_write(machine, request->instruction, cell);
    }
    cell->write = *now;
}

/* Checking accesses */

static inline bool misses_write(Machine *machine, const Request *request, const Cell *cell, const Access *write,
                                const Access *now) {
    if (is_own(write, now) || (write->is_silent && !now->is_write)) return false;
    return conflicts(machine, request, cell, write, now);
}

/* Check a write against an earlier read. */
static inline void check_overwrite(Machine *machine, const Request *request, int lane, const Cell *cell,
                                   const Access *read, const Access *now, const uint8_t *new) {
    const Mask others = is_own(read, now) ? read->warps & ~now->warps : read->warps;
    if (!others || !conflicts(machine, request, cell, read, now)) return;
    if (!may_contest(machine, request, now, read)) fail_race(machine, request, lane, read, others);
    contest(machine, cell, now, read, new);
}

static void check_list(Machine *machine, const Request *request, int lane, const Cell *cell, uint32_t *list,
                       const Access *now, const uint8_t *new) {
    int length = 0;
    for (uint32_t at = *list; at; at = machine->shadow->items[at].next, length++) {
        const Access *earlier = &machine->shadow->items[at].access;
        if (!earlier->is_write)
            check_overwrite(machine, request, lane, cell, earlier, now, new);
        else if (misses_write(machine, request, cell, earlier, now))
            fail_race(machine, request, lane, earlier, earlier->warps);
    }
    if (length > LONGEST_KEPT_LIST) *list = 0;
}

/* Check an access against those that were set aside, and that are of a kind that it can race with. */
static void check_past(Machine *machine, const Request *request, int lane, const Cell *cell, const Access *now,
                       const uint8_t *new) {
    Past *past = past_of(machine, cell);
    for (int is_strong = 0; is_strong <= !now->is_strong; is_strong++)
        for (int is_write = !now->is_write; is_write < 2; is_write++)
            check_list(machine, request, lane, cell, &past->lists[is_strong][is_write], now, new);
}

/* Return whether the read comes after a store that it is in contest with. */
static inline bool read_cell(Machine *machine, const Request *request, int lane, Cell *cell, const Access *now) {
    const Access *write = &cell->write;
    const bool races = misses_write(machine, request, cell, write, now);
    if (races) {
        if (!may_contest(machine, request, write, now)) fail_race(machine, request, lane, write, write->warps);
        contest(machine, cell, write, now, NULL);
    }
    if (past_of(machine, cell)) check_past(machine, request, lane, cell, now, NULL);
    remember_read(machine, request, cell, now);
    return races;
}

/* Call this before the lane's bytes are read, since it may point the lane at others. */
void note_read(Machine *machine, Request *request, int lane) {
    const Access now = access_of(machine, request, false);
    bool is_late = false;
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        check_landed(machine, request, lane, cell);
        if (now.is_strong) acquire(machine, request, cell);
        is_late |= read_cell(machine, request, lane, cell, &now);
    }
    if (is_late || machine->launch->rerun.kind != RERUN_NONE)
        settle_contests(machine, machine->shadow->last_page->overwritten, request, lane, is_late);
}

static void check_change(Machine *machine, const Request *request, int lane, const Cell *cell, const Access *now,
                         const uint8_t *new) {
    if (misses_write(machine, request, cell, &cell->write, now))
        fail_race(machine, request, lane, &cell->write, cell->write.warps);
    for (const Access *read = cell->reads; read < cell->reads + 2; read++)
        check_overwrite(machine, request, lane, cell, read, now, new);
    if (past_of(machine, cell)) check_past(machine, request, lane, cell, now, new);
}

/* Triton lays out shared memory itself. Threads write to the same address in one store only if they hold copies of the
   same value, so that is no race. The copies may still differ in their bits: in a sum of products, each lane fuses its
   own product, and so it rounds in its own way. */
static bool is_copy_of_last_write(const Machine *machine, const Request *request, const Cell *cell, const Access *now) {
    return request->space == SPACE_SHARED && !now->is_strong && is_recent(machine, &cell->write) &&
           cell->write.pc == now->pc;
}

/* A store of the value that an atomic has just summed up changes nothing, but it would in the other order. */
static bool overwrites_sum(const Machine *machine, const Request *request, const Cell *cell, const Access *now) {
    return cell->write.is_strong && !now->is_strong && request->space == SPACE_GLOBAL &&
           machine->launch->code[cell->write.pc].mode == MODE_ADD;
}

static void write_cell(Machine *machine, const Request *request, int lane, Cell *cell, Access now, const uint8_t *new) {
    if (!now.is_silent || overwrites_sum(machine, request, cell, &now)) {
        check_change(machine, request, lane, cell, &now, new);
        now.is_in_flight = request->instruction->opcode == OP_BULK_STORE;
        remember_write(machine, request, cell, &now);
    } else if (now.is_strong) { /* An atomic that changes nothing is only a read. Nobody can wait for its release. */
        now.is_write = now.is_silent = false;
        read_cell(machine, request, lane, cell, &now);
    } else if (is_recent(machine, &cell->write) && !cell->write.is_strong) {
        cell->write.warps |= now.warps;
        cell->write.time = now.time;
    } else {
        remember_write(machine, request, cell, &now);
    }
}

/* Call this before `data` is stored. */
void note_write(Machine *machine, const Request *request, int lane, const uint8_t *data) {
    Access now = access_of(machine, request, true);
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        now.is_silent = is_copy_of_last_write(machine, request, cell, &now) ||
                        !memcmp(request->host[lane] + at, data + at, cell_bytes);
        /* Programs may store the same values to a bulk store's target, as to any other. */
        if (!now.is_silent || request->space == SPACE_SHARED) check_landed(machine, request, lane, cell);
        if (now.is_strong) acquire(machine, request, cell);
        if (request->space == SPACE_GLOBAL)
            record_write(machine, &machine->shadow->last_page->overwritten, request->host[lane] + at, cell_bytes,
                         !is_recent(machine, &cell->write) || is_settled(machine, request, &cell->write));
        write_cell(machine, request, lane, cell, now, data + at);
    }
}

/* Call this at the wait for a bulk store. Only a barrier or a release that comes after the wait publishes it. */
void note_landing(Machine *machine, const Request *request, int lane) {
    const Access now = access_of(machine, request, true);
    int cell_bytes;
    Cell *cell = cells_of(machine, request, lane, &cell_bytes);
    for (int at = 0; at < request->bytes; at += cell_bytes, cell++) {
        if (!cell->write.is_in_flight || !is_own(&cell->write, &now)) continue;
        cell->write.is_in_flight = false;
        cell->write.time = now.time;
    }
}

/* An asynchronous copy must come after earlier accesses when it starts, and counts as a write when it is waited for. */
void note_copy(Machine *machine, const Request *request, int lane, bool starts) {
    Access now = access_of(machine, request, true);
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

/* A strong access or a fence has a time of its own. These two calls go around it. */
void start_strong(Machine *machine) { machine->shadow->time++; }

void end_strong(Machine *machine, const Instruction *instruction) {
    machine->shadow->time++;
    if (HAS(instruction, RELEASE)) machine->warp->release_time = machine->shadow->time;
}

void note_fence(Machine *machine, const Instruction *instruction) {
    start_strong(machine);
    order_fence(machine, instruction);
    end_strong(machine, instruction);
    machine->warp->acquire_time = machine->shadow->time;
}

void note_barrier(Machine *machine) { machine->program->barrier_time = ++machine->shadow->time; }
