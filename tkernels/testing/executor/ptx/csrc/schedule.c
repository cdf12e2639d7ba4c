/* The scheduler. It starts and ends programs, and chooses at random which warp runs next and for how long. */
#include <fenv.h>
#include <stdlib.h>

#include "machine.h"

enum { FIRST_RESIDENT = 8, GARBAGE_BYTES = 1 << 14, ALIGNMENT = 256 };

_Noreturn void fail(Machine *machine, Status status, int lane) {
    Launch *launch = machine->launch;
    if (status != STATUS_NO_MEMORY) {
        launch->fault.pc = machine->warp->pc;
        launch->fault.program = launch->programs[machine->program->serial - 1];
        launch->fault.thread = machine->warp->number * WARP_SIZE + lane;
    }
    machine->status = status;
    longjmp(machine->on_fault, 1);
}

_Noreturn void fail_access(Machine *machine, Status status, const Request *request, int lane) {
    Fault *fault = &machine->launch->fault;
    fault->space = request->space;
    fault->bytes = request->bytes;
    fault->address = request->space == SPACE_GLOBAL ? request->address[lane] : (uint32_t)request->address[lane];
    fail(machine, status, lane);
}

void *allocated(Machine *machine, size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) fail(machine, STATUS_NO_MEMORY, 0);
    return memory;
}

/* An array that has room for an element of `size` bytes at `index`. Indices fit in 32 bits. */
void *with_room(Machine *machine, void *array, size_t *capacity, size_t index, size_t size) {
    if (index < *capacity) return array;
    void *wider = index < UINT32_MAX / 2 ? realloc(array, (2 * index + 64) * size) : NULL;
    if (!wider) fail(machine, STATUS_NO_MEMORY, 0);
    *capacity = 2 * index + 64;
    return wider;
}

/* Whether any step of the kernel has a flag. */
bool has_flag(const Launch *launch, Flag flag) { return launch->all_flags >> flag & 1; }

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static void fill_with_garbage(Machine *machine, uint8_t *memory, size_t bytes) {
    if (!machine->garbage) {
        uint64_t *words = allocated(machine, 2 * GARBAGE_BYTES);
        for (size_t at = 0; at < 2 * GARBAGE_BYTES / sizeof *words; at++)
            words[at] = random_bits(&machine->garbage_random);
        machine->garbage = (uint8_t *)words;
    }
    for (size_t at = 0; at < bytes; at += GARBAGE_BYTES) {
        size_t length = bytes - at < GARBAGE_BYTES ? bytes - at : GARBAGE_BYTES;
        memcpy(memory + at, machine->garbage + random_below(&machine->garbage_random, GARBAGE_BYTES), length);
    }
}

static void start_warp(const Launch *launch, Warp *warp, int number, uint8_t *memory, int64_t place) {
    *warp = (Warp){.registers = (Lanes *)memory, .local = memory + launch->registers * sizeof(Lanes),
                   .number = number, .alive = ALL_LANES};
    EVERY_LANE(lane) {
        warp->registers[REG_CARRY][lane] = 0;
        warp->registers[REG_TID_X][lane] = number * WARP_SIZE + lane;
        warp->registers[REG_LANEID][lane] = lane;
        warp->registers[REG_WARPID][lane] = number;
        warp->registers[REG_SMID][lane] = place % launch->processors;
        warp->registers[REG_NSMID][lane] = launch->processors;
    }
    for (int axis = 0; axis < 3; place /= launch->grid[axis++]) {
        uint64_t size = launch->grid[axis], index = place % size;
        EVERY_LANE(lane) warp->registers[REG_CTAID_X + axis][lane] = index;
        EVERY_LANE(lane) warp->registers[REG_NCTAID_X + axis][lane] = size;
    }
}

/* Programs that have ended stay in `resident`, after the running ones, and their memory is reused. */
static void start_program(Machine *machine) {
    const Launch *launch = machine->launch;
    const int warps = launch->threads / WARP_SIZE;
    const size_t warp_bytes = aligned(launch->registers * sizeof(Lanes) + WARP_SIZE * launch->local_bytes);
    const size_t shared_bytes = aligned(launch->shared_bytes), bytes = shared_bytes + warps * warp_bytes;
    Program **slot = &machine->resident[machine->resident_count++];
    if (!*slot) {
        *slot = allocated(machine, sizeof(Program));
        (*slot)->memory = aligned_alloc(ALIGNMENT, bytes);
        if (!(*slot)->memory) fail(machine, STATUS_NO_MEMORY, 0);
    }
    Program *program = *slot;
    int64_t place = launch->programs[machine->started++];
    fill_with_garbage(machine, program->memory, bytes);
    program->shared = program->memory;
    program->serial = machine->started;
    program->runnable_warps = low_bits(warps);
    program->bulk_loads.count = 0;
    program->arrived = program->barriers = program->barrier_time = program->contested_cells = 0;
    program->events_searched = 0;
    program->last_event = program->last_release = program->last_fence = program->last_observation = 0;
    for (int at = 0; at < warps; at++) {
        start_warp(launch, &program->warps[at], at, program->memory + shared_bytes + at * warp_bytes, place);
        abandon_flight(program->warps[at].flight = &program->flights[at]);
    }
}

static void end_program(Machine *machine, int slot) {
    Program *program = machine->resident[slot];
    if (program->arrived) { /* The other threads ended without reaching the barrier. */
        for (machine->warp = program->warps; !machine->warp->at_barrier;) machine->warp++;
        machine->warp->pc = machine->launch->fault.other_pc = program->barrier_pc;
        fail(machine, STATUS_DIVERGENT, __builtin_ctz(machine->warp->at_barrier));
    }
    machine->resident[slot] = machine->resident[--machine->resident_count];
    machine->resident[machine->resident_count] = program;
    machine->progress_step = machine->launch->counts.instructions;
}

static int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* The resident programs may be waiting for one that has not started. So before a stall counts as a livelock, the rest
   start as they do on a GPU in practice: in order, and as many at once as an H100 has multiprocessors. */
static void check_progress(Machine *machine) {
    Launch *launch = machine->launch;
    int64_t stalled = launch->counts.instructions - machine->progress_step;
    if (stalled > launch->max_steps) fail(machine, STATUS_LIVELOCK, __builtin_ctz(machine->warp->alive));
    if (stalled > launch->max_steps / 16 && machine->resident_limit < MAX_RESIDENT) {
        int64_t waiting = launch->program_count - machine->started;
        qsort(launch->programs + machine->started, waiting, sizeof(int64_t), ascending);
        machine->resident_limit = MAX_RESIDENT;
    }
}

static void take_turn(Machine *machine) {
    uint64_t *random = &machine->turn_random;
    int slot = random_below(random, machine->resident_count);
    Program *program = machine->program = machine->resident[slot];
    Mask warps = program->runnable_warps;
    for (int skipped = random_below(random, __builtin_popcount(warps)); skipped; skipped--) warps &= warps - 1;
    machine->warp = &program->warps[__builtin_ctz(warps)];
    check_progress(machine);
    /* Short turns interleave warps finely, and long ones let a warp get far ahead. */
    int longest = 4 << random_below(random, 8);
    run_warp(machine, 1 + random_below(random, longest));
    if (!program->runnable_warps) end_program(machine, slot);
}

static void take_turns(Machine *machine, int64_t steps) {
    const Launch *launch = machine->launch;
    for (int64_t end = launch->counts.instructions + steps; launch->counts.instructions < end; take_turn(machine)) {
        while (machine->resident_count < machine->resident_limit && machine->started < launch->program_count)
            start_program(machine);
        if (machine->resident_count == 0) {
            machine->status = STATUS_DONE;
            return;
        }
    }
}

Status machine_run(Machine *machine, int64_t steps) {
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV); /* The caller may flush subnormals, as torch.set_flush_denormal does. */
    if (!setjmp(machine->on_fault)) take_turns(machine, steps);
    fesetenv(&callers);
    return machine->status;
}

static void start_machine(Machine *machine, Launch *launch) {
    launch->counts = (Counts){0};
    machine->launch = launch;
    uint64_t seed = launch->seed;
    machine->turn_random = random_bits(&seed);
    machine->lane_random = random_bits(&seed);
    machine->garbage_random = random_bits(&seed);
    machine->resident_limit = launch->rerun.kind == RERUN_REVERSED ? 1 : FIRST_RESIDENT;
    start_ordering(&machine->ordering, launch);
}

Machine *machine_create(Launch *launch) {
    Machine *machine = calloc(1, sizeof(Machine));
    if (!machine) return NULL;
    start_machine(machine, launch);
    if (launch->checks_races && !(machine->shadow = shadow_create(launch))) {
        free(machine);
        return NULL;
    }
    return machine;
}

static void free_programs(Machine *machine) {
    for (int at = 0; at < MAX_RESIDENT && machine->resident[at]; at++) {
        for (int warp = 0; warp < MAX_WARPS; warp++) free_flight(&machine->resident[at]->flights[warp]);
        free(machine->resident[at]->bulk_loads.pending);
        free(machine->resident[at]->memory);
        free(machine->resident[at]);
    }
    free(machine->garbage);
}

void machine_rewind(Machine *machine) {
    Launch *launch = machine->launch;
    Shadow *shadow = machine->shadow;
    History history = machine->history;
    Contests contests = machine->contests;
    free_programs(machine);
    free_ordering(&machine->ordering);
    if (launch->rerun.kind == RERUN_FILLED) {
        shadow_destroy(shadow);
        shadow = NULL;
    } else {
        shadow_clear(shadow);
    }
    rewind_memory(&history);
    rewind_contests(&contests);
    launch->needs_next_round = false;
    memset(machine, 0, sizeof *machine);
    machine->shadow = shadow;
    machine->history = history;
    machine->contests = contests;
    start_machine(machine, launch);
}

void machine_destroy(Machine *machine) {
    free_programs(machine);
    shadow_destroy(machine->shadow);
    free_ordering(&machine->ordering);
    free_history(&machine->history);
    free(machine->contests.table);
    free(machine);
}
