/* Runs one warp for a turn. This file dispatches the steps, and handles branches and barriers itself.

   When lanes diverge at a branch, those at the lowest instruction go first, so that they meet again as soon as they
   can. Lanes that reach a barrier or a shuffle wait there while the others go on. */
#include <limits.h>

#include "machine.h"

static void park(Warp *warp, Mask lanes, int pc) {
    EACH_LANE(lane, lanes) warp->lane_pc[lane] = pc;
    warp->active &= ~lanes;
}

/* Choose the lanes that run next. Return false if there are none. */
static bool choose_lanes(Machine *machine, Warp *warp) {
    park(warp, warp->active, warp->pc);
    Mask present = warp->alive & ~warp->at_barrier, runnable = present & ~warp->waiting;
    if (!runnable && warp->waiting) {
        int lane = __builtin_ctz(warp->waiting);
        warp->pc = machine->launch->fault.other_pc = warp->lane_pc[lane];
        fail(machine, STATUS_DIVERGENT, lane);
    }
    if (!runnable) return false;
    warp->pc = warp->rejoin_pc = INT_MAX;
    EACH_LANE(lane, runnable) if (warp->lane_pc[lane] < warp->pc) warp->pc = warp->lane_pc[lane];
    EACH_LANE(lane, present) {
        int pc = warp->lane_pc[lane];
        warp->active |= (Mask)(pc == warp->pc) << lane;
        if (pc > warp->pc && pc < warp->rejoin_pc) warp->rejoin_pc = pc;
    }
    warp->waiting &= ~warp->active;
    return true;
}

static Mask guarded_lanes(const Machine *machine, const Instruction *instruction) {
    if (instruction->guard == REG_NONE) return machine->warp->active;
    const uint64_t *guard = operand(machine, instruction->guard);
    Mask set = 0;
    EVERY_LANE(lane) set |= (Mask)(guard[lane] & 1) << lane;
    return machine->warp->active & (HAS(instruction, GUARD_NEGATED) ? ~set : set);
}

static void compute_all(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *result) {
    (instruction->opcode < OP_FADD ? compute_integer : compute_float)(instruction, sources, result);
}

static void add_upper_halves(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *result) {
    Lanes halves[3], upper;
    for (int at = 0; at < 3; at++) EVERY_LANE(lane) halves[at][lane] = sources[at][lane] >> 16;
    compute_all(instruction, (const uint64_t *[]){halves[0], halves[1], halves[2], sources[3]}, upper);
    EVERY_LANE(lane) result[lane] = (uint16_t)result[lane] | upper[lane] << 16;
}

static void compute(Machine *machine, const Instruction *instruction, Mask lanes) {
    const uint64_t *sources[4];
    uint64_t *target = machine->warp->registers[instruction->targets[0]];
    bool is_direct = lanes == ALL_LANES;
    for (int at = 0; at < 4; at++) is_direct &= target != (sources[at] = operand(machine, instruction->sources[at]));
    Lanes result;
    compute_all(instruction, sources, is_direct ? target : result);
    if (HAS(instruction, PACKED)) add_upper_halves(instruction, sources, is_direct ? target : result);
    if (!is_direct) set_register(machine, instruction->targets[0], lanes, result);
}

static void pack(Machine *machine, const Instruction *instruction, Mask lanes) {
    const int bits = bits_of(instruction->type);
    Lanes whole = {0};
    for (int at = 0; at < instruction->count; at++) {
        const uint64_t *part = operand(machine, instruction->sources[at]);
        EVERY_LANE(lane) whole[lane] |= (part[lane] & low_bits(bits)) << at * bits;
    }
    set_register(machine, instruction->targets[0], lanes, whole);
}

static void unpack(Machine *machine, const Instruction *instruction, Mask lanes) {
    Lanes rest;
    memcpy(rest, operand(machine, instruction->sources[0]), sizeof rest);
    for (int at = 0; at < instruction->count; at++) {
        set_register(machine, instruction->targets[at], lanes, rest);
        EVERY_LANE(lane) rest[lane] >>= bits_of(instruction->type);
    }
}

static void print(Machine *machine, const Instruction *instruction, Mask lanes) {
    void (*callback)(uint64_t, const void *) = machine->launch->print;
    if (!callback) return;
    const uint64_t *format = operand(machine, instruction->sources[0]);
    const uint64_t *arguments = operand(machine, instruction->sources[1]);
    EACH_LANE(lane, lanes) callback(format[lane], local_memory(machine, lane) + (uint32_t)arguments[lane]);
}

/* Whether all the members of an instruction such as a shuffle have reached it. If not, those that have will wait. */
static bool has_gathered(Machine *machine, const Instruction *instruction, Mask lanes) {
    Warp *warp = machine->warp;
    if (warp->active == warp->alive) return true;
    const uint64_t *members = operand(machine, instruction->members);
    Mask needed = 0;
    EACH_LANE(lane, lanes) needed |= members[lane];
    if (!(needed & warp->alive & ~warp->active)) return true;
    warp->waiting |= warp->active;
    park(warp, warp->active, warp->pc);
    return false;
}

static void branch(Warp *warp, const Instruction *instruction, Mask lanes) {
    if (lanes == warp->active && warp->active == warp->alive)
        warp->pc = instruction->offset - 1;
    else
        park(warp, lanes, instruction->offset);
}

/* Every thread of a program must wait at the very same barrier. */
static void arrive(Machine *machine, Mask lanes) {
    Program *program = machine->program;
    Warp *warp = machine->warp;
    if (program->arrived && program->barrier_pc != warp->pc) {
        machine->launch->fault.other_pc = program->barrier_pc;
        fail(machine, STATUS_DIVERGENT, __builtin_ctz(lanes));
    }
    program->barrier_pc = warp->pc;
    program->arrived += __builtin_popcount(lanes);
    warp->at_barrier |= lanes;
    park(warp, lanes, warp->pc + 1);
    machine->launch->counts.barriers += warp->at_barrier == ALL_LANES;
    if (program->arrived < machine->launch->threads) return;
    int warps = program->arrived / WARP_SIZE;
    for (int at = 0; at < warps; at++) program->warps[at].at_barrier = 0;
    program->runnable_warps = low_bits(warps);
    program->arrived = 0;
    program->barriers++;
    program->contested_cells = 0;
    if (machine->shadow) note_barrier(machine);
}

static void perform_together(Machine *machine, const Instruction *instruction, Mask lanes) {
    switch (instruction->opcode) {
    case OP_LOAD_MATRIX: case OP_STORE_MATRIX: access_matrices(machine, instruction); break;
    case OP_COMMIT: commit_group(machine, instruction); break;
    case OP_WAIT: wait_for_groups(machine, instruction); break;
    case OP_PRODUCT: multiply_matrices(machine, instruction); break;
    default: run_collective(machine, instruction, lanes);
    }
}

static void perform(Machine *machine, const Instruction *instruction, Mask lanes) {
    Warp *warp = machine->warp;
    const Opcode opcode = instruction->opcode;
    if (warp->flight->queues[QUEUE_PRODUCTS].count) watch_sums(machine, instruction);
    if (opcode < OP_LOAD) {
        compute(machine, instruction, lanes);
        return;
    }
    switch (opcode) {
    case OP_LOAD: case OP_STORE: case OP_ATOMIC: access_memory(machine, instruction, lanes); break;
    case OP_COPY: start_copy(machine, instruction, lanes); break;
    case OP_EXPECT_BYTES: case OP_TEST_PHASE: use_mbarrier(machine, instruction, lanes); break;
    case OP_BULK_LOAD: case OP_BULK_STORE: EACH_LANE(lane, lanes) start_bulk_copy(machine, instruction, lane); break;
    case OP_DESCRIBED_ROWS: describe_rows(machine, instruction); break;
    case OP_PACK: pack(machine, instruction, lanes); break;
    case OP_UNPACK: unpack(machine, instruction, lanes); break;
    case OP_ACTIVE_MASK: EACH_LANE(lane, lanes) warp->registers[instruction->targets[0]][lane] = lanes; break;
    case OP_CLOCK:
        EACH_LANE(lane, lanes) warp->registers[instruction->targets[0]][lane] = machine->launch->counts.instructions;
        break;
    case OP_FENCE: if (machine->shadow) note_fence(machine, instruction); break;
    case OP_NOP: break;
    case OP_PRINT: print(machine, instruction, lanes); break;
    case OP_BRANCH: branch(warp, instruction, lanes); break;
    case OP_BARRIER: arrive(machine, lanes); break;
    case OP_EXIT:
        warp->alive &= ~lanes, warp->active &= ~lanes;
        if (!warp->alive) finish_stores(machine);
        break;
    case OP_ASSERT:
        machine->launch->fault.address = operand(machine, instruction->sources[0])[__builtin_ctz(lanes)];
        fail(machine, STATUS_ASSERT, __builtin_ctz(lanes));
    case OP_TRAP: fail(machine, STATUS_TRAP, __builtin_ctz(lanes));
    default: if (has_gathered(machine, instruction, lanes)) perform_together(machine, instruction, lanes);
    }
}

static bool is_atomic(const Instruction *instruction) {
    return instruction->opcode == OP_ATOMIC || (instruction->opcode == OP_BULK_STORE && instruction->mode != MODE_NONE);
}

void run_warp(Machine *machine, int steps) {
    Warp *warp = machine->warp;
    Launch *launch = machine->launch;
    for (bool has_parted = !warp->active;; steps--) {
        if ((has_parted || warp->pc >= warp->rejoin_pc) && !choose_lanes(machine, warp)) {
            machine->program->runnable_warps &= ~((Mask)1 << warp->number);
            return;
        }
        if (steps == 0) return;
        const Instruction *instruction = &launch->code[warp->pc];
        Mask active = warp->active, lanes = guarded_lanes(machine, instruction);
        launch->counts.instructions += !HAS(instruction, CONTINUED);
        if (lanes && is_atomic(instruction) && may_be_rerun(launch) && !admits_atomic(machine)) return;
        if (lanes) perform(machine, instruction, lanes);
        has_parted = warp->active != active;
        warp->pc++;
    }
}
