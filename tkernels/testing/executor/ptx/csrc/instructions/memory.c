/* Loads, stores and atomics. No byte is touched before its address has been checked. */
#include "../machine.h"

/* A fixed size lets the compiler use one move, where a call of memcpy would take most of an access's time. */
static inline void copy(void *to, const void *from, int bytes) {
    switch (bytes) {
    case 1: memcpy(to, from, 1); break;
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 8: memcpy(to, from, 8); break;
    case 16: memcpy(to, from, 16); break;
    default: memcpy(to, from, bytes);
    }
}

static inline uint64_t read_bits(const uint8_t *from, int bytes) {
    uint8_t one;
    uint16_t two;
    uint32_t four;
    uint64_t eight;
    switch (bytes) {
    case 1: return memcpy(&one, from, 1), one;
    case 2: return memcpy(&two, from, 2), two;
    case 4: return memcpy(&four, from, 4), four;
    default: return memcpy(&eight, from, 8), eight;
    }
}

uint8_t *local_memory(const Machine *machine, int lane) {
    return machine->warp->local + lane * machine->launch->local_bytes;
}

static bool is_in_gap(const Region *region, int64_t offset) {
    for (const int64_t *dim = region->dims; dim < region->dims + 2 * region->dim_count; dim += 2) {
        int64_t index = offset / dim[0];
        offset -= (index < dim[1] ? index : dim[1] - 1) * dim[0];
    }
    return offset >= region->itemsize;
}

static inline bool holds(const Region *region, uint64_t address, int bytes) {
    if (address < (uint64_t)region->start || address >= (uint64_t)region->end) return false;
    if (address + bytes > (uint64_t)region->end) return false;
    for (int at = 0; region->dim_count && at < bytes; at += region->itemsize)
        if (is_in_gap(region, address + at - region->start)) return false;
    return true;
}

static Region *region_of(Machine *machine, uint64_t address, int bytes) {
    const Launch *launch = machine->launch;
    if (machine->last_region && holds(machine->last_region, address, bytes)) return machine->last_region;
    for (int64_t at = 0; at < launch->region_count; at++)
        if (holds(&launch->regions[at], address, bytes)) return machine->last_region = &launch->regions[at];
    int (*reach)(void) = launch->reach;
    machine->last_region = NULL;
    return reach && reach() ? region_of(machine, address, bytes) : NULL;
}

/* Touching a new line counts as progress. An endless loop soon runs out of new lines, and a long pass over a tensor
   does not. */
static void note_progress(Machine *machine, uint64_t address) {
    uint64_t line = address / 128 % TOUCHED_BITS;
    if (machine->touched[line / 8] >> line % 8 & 1) return;
    machine->touched[line / 8] |= 1 << line % 8;
    machine->progress_step = machine->launch->counts.instructions;
}

/* Most requests lie within one tensor that has no gaps, and so need one check and not 32. */
static Region *common_region(Machine *machine, const Request *request, const uint64_t *addresses, int count) {
    Region *region = region_of(machine, addresses[0], request->bytes);
    if (!region || region->dim_count) return NULL;
    int outside = 0;
    for (int at = 0; at < count; at++)
        outside += ((int64_t)addresses[at] < region->start) | ((int64_t)addresses[at] > region->end - request->bytes);
    return outside ? NULL : region;
}

static void locate_global(Machine *machine, Request *request) {
    Lanes counted;
    int count = collect(counted, request->address, request->lanes), at = 0;
    const Opcode opcode = request->instruction->opcode;
    const bool writes = opcode == OP_STORE || opcode == OP_ATOMIC || opcode == OP_BULK_STORE;
    Region *region = common_region(machine, request, counted, count);
    if (region) {
        region->is_written |= writes;
        while (at < count) counted[at++] += region->shift;
    } else {
        EACH_LANE(lane, request->lanes) {
            region = region_of(machine, request->address[lane], request->bytes);
            if (!region) fail_access(machine, STATUS_STRAY, request, lane);
            region->is_written |= writes;
            counted[at++] += region->shift;
        }
    }
    EVERY_LANE(lane) request->host[lane] = (uint8_t *)request->address[lane];
    note_progress(machine, counted[0]);
    note_progress(machine, counted[count - 1]);
    count_global(&machine->launch->counts, request, counted, count);
}

static void locate_on_chip(Machine *machine, Request *request) {
    Launch *launch = machine->launch;
    const bool is_shared = request->space == SPACE_SHARED, is_local = request->space == SPACE_LOCAL;
    const int64_t size = is_shared ? launch->shared_bytes : is_local ? launch->local_bytes : launch->constant_bytes;
    const uint8_t *base = is_shared  ? machine->program->shared
                          : is_local ? machine->warp->local
                                     : launch->constant_memory;
    const int64_t last = size - request->bytes, lane_step = is_local ? size : 0;
    Mask outside = 0;
    EVERY_LANE(lane) {
        int64_t offset = (uint32_t)request->address[lane];
        outside |= (Mask)(offset > last) << lane;
        request->host[lane] = (uint8_t *)((uintptr_t)base + lane * lane_step + offset);
    }
    EACH_LANE(lane, outside & request->lanes) fail_access(machine, STATUS_STRAY, request, lane);
    /* Neither a bulk copy nor a wgmma makes requests of a warp. The warps of a wgmma share one read of B. */
    if (is_shared && !HAS(request->instruction, ASYNC)) count_shared(&launch->counts, request);
}

static bool reads(const Instruction *instruction) {
    if (instruction->opcode == OP_BULK_STORE) return instruction->mode != MODE_NONE;
    return instruction->opcode != OP_STORE;
}

/* Check a request, count it, and find its bytes on the host. */
void locate(Machine *machine, Request *request) {
    (request->space == SPACE_GLOBAL ? locate_global : locate_on_chip)(machine, request);
    Mask misaligned = 0;
    EVERY_LANE(lane) misaligned |= (Mask)(((uint32_t)request->address[lane] & (request->bytes - 1)) != 0) << lane;
    EACH_LANE(lane, misaligned & request->lanes) fail_access(machine, STATUS_MISALIGNED, request, lane);
    if (request->space == SPACE_GLOBAL && machine->launch->checks_poison && reads(request->instruction))
        meet_poison(machine, request);
}

static bool may_race(const Machine *machine, const Request *request) {
    return machine->shadow && (request->space == SPACE_GLOBAL || request->space == SPACE_SHARED);
}

void note_reads(Machine *machine, Request *request) {
    if (may_race(machine, request)) EACH_LANE(lane, request->lanes) note_read(machine, request, lane);
}

void mark_written(const Launch *launch, const Request *request) {
    uint8_t ones[MAX_ACCESS_BYTES];
    memset(ones, 1, sizeof ones);
    for (int64_t at = 0; request->space == SPACE_GLOBAL && at < launch->output_count; at++) {
        const Output *output = &launch->outputs[at];
        EACH_LANE(lane, request->lanes) {
            int64_t address = request->address[lane];
            if (address >= output->start && address + request->bytes <= output->end)
                copy(output->written + (address - output->start), ones, request->bytes);
        }
    }
}

void write_lane(Machine *machine, const Request *request, int lane, const uint8_t *data) {
    if (may_race(machine, request)) note_write(machine, request, lane, data);
    if (request->space == SPACE_GLOBAL && may_be_rerun(machine->launch))
        remember_bytes(machine, request->host[lane], request->bytes);
    copy(request->host[lane], data, request->bytes);
}

static void write_lanes(Machine *machine, const Request *request, Data data) {
    EACH_LANE(lane, request->lanes) write_lane(machine, request, lane, data[lane]);
    mark_written(machine->launch, request);
    /* Lanes that store to the same address in shared memory hold copies of one value: see races.c. */
    if (!machine->shadow || request->space != SPACE_GLOBAL || HAS(request->instruction, STRONG)) return;
    EACH_LANE(lane, request->lanes)
        if (memcmp(request->host[lane], data[lane], request->bytes))
            fail_access(machine, STATUS_LANE_RACE, request, lane);
}

static inline void load_elements(Machine *machine, const Request *request, int bytes) {
    const Instruction *instruction = request->instruction;
    const uint64_t sign = sign_bit(instruction->type);
    for (int at = 0; at < instruction->count; at++) {
        uint64_t *target = machine->warp->registers[instruction->targets[at]];
        EACH_LANE(lane, request->lanes)
            target[lane] = (read_bits(request->host[lane] + at * bytes, bytes) ^ sign) - sign;
    }
}

static void load(Machine *machine, Request *request) {
    note_reads(machine, request);
    switch (element_bytes(request->instruction)) { /* The usual sizes get loops of their own. */
    case 4: load_elements(machine, request, 4); break;
    case 8: load_elements(machine, request, 8); break;
    default: load_elements(machine, request, element_bytes(request->instruction));
    }
}

static void store(Machine *machine, const Request *request) {
    const int bytes = element_bytes(request->instruction);
    Data data;
    for (int at = 0; at < request->instruction->count; at++) {
        const uint64_t *values = operand(machine, request->instruction->sources[at]);
        /* The bytes past an element's end are overwritten by the next, or never stored. */
        EVERY_LANE(lane) memcpy(data[lane] + at * bytes, &values[lane], sizeof *values);
    }
    write_lanes(machine, request, data);
}

static uint64_t updated(const Machine *machine, const Request *request, int lane, int element, uint64_t old) {
    const Instruction *instruction = request->instruction;
    const Type type = instruction->type;
    const Mode mode = instruction->mode;
    uint64_t value = operand(machine, instruction->sources[element])[lane];
    if (mode == MODE_CAS)
        return ranked(old, type) == ranked(value, type) ? operand(machine, instruction->sources[1])[lane] : old;
    if (!is_float(type)) return combine_integers(mode, type, old, value);
    uint64_t low = combine_floats(mode, type, type == TYPE_F32 && request->space == SPACE_GLOBAL, old, value);
    if (!HAS(instruction, PACKED)) return low;
    return (uint16_t)low | combine_floats(mode, type, false, old >> 16, value >> 16) << 16;
}

/* Perform an atomic. The lanes take their turns in a random order. */
static void update(Machine *machine, const Request *request) {
    const Instruction *instruction = request->instruction;
    const int bytes = element_bytes(instruction);
    int order[WARP_SIZE], count = 0;
    EACH_LANE(lane, request->lanes) {
        int place = random_below(&machine->lane_random, ++count);
        order[count - 1] = place == count - 1 ? (int)lane : order[place];
        order[place] = lane;
    }
    for (int turn = 0; turn < count; turn++) {
        int lane = order[turn];
        uint64_t old[8];
        uint8_t data[MAX_ACCESS_BYTES];
        for (int at = 0; at < instruction->count; at++) {
            old[at] = read_bits(request->host[lane] + at * bytes, bytes);
            uint64_t new = updated(machine, request, lane, at, old[at]);
            memcpy(data + at * bytes, &new, bytes);
        }
        write_lane(machine, request, lane, data);
        for (int at = 0; at < instruction->count; at++)
            machine->warp->registers[instruction->targets[at]][lane] = old[at];
    }
    mark_written(machine->launch, request);
}

static void start_request(const Machine *machine, const Instruction *instruction, int bytes, Request *request) {
    const uint64_t *base = operand(machine, instruction->address);
    request->instruction = instruction;
    request->bytes = bytes;
    EVERY_LANE(lane) request->address[lane] = base[lane] + instruction->offset;
}

/* The lanes among these whose generic addresses lie in `space`. */
static Mask lanes_in(const Request *request, Mask lanes, Space space) {
    const uint64_t window = (uint64_t)space << WINDOW_SHIFT;
    Mask found = 0;
    EACH_LANE(lane, lanes) found |= (Mask)(request->address[lane] - window <= UINT32_MAX) << lane;
    return found;
}

static void perform(Machine *machine, Request *request, Space space, Mask lanes) {
    if (!lanes) return;
    const Opcode opcode = request->instruction->opcode;
    request->space = space;
    request->lanes = lanes;
    locate(machine, request);
    const bool is_timed = machine->shadow && HAS(request->instruction, STRONG);
    if (is_timed) start_strong(machine);
    if (opcode == OP_LOAD)
        load(machine, request);
    else
        (opcode == OP_STORE ? store : update)(machine, request);
    if (is_timed) end_strong(machine, request->instruction);
}

void access_memory(Machine *machine, const Instruction *instruction, Mask lanes) {
    Request request;
    start_request(machine, instruction, element_bytes(instruction) * instruction->count, &request);
    if (instruction->space != SPACE_GENERIC) {
        perform(machine, &request, instruction->space, lanes);
        return;
    }
    for (Space space = SPACE_SHARED; space <= SPACE_CONST; space++) {
        Mask here = lanes_in(&request, lanes, space);
        perform(machine, &request, space, here);
        lanes &= ~here;
    }
    perform(machine, &request, SPACE_GLOBAL, lanes);
}

/* ldmatrix and stmatrix. Lane 8 * matrix + row gives the address of a row of eight 16-bit elements. Each lane holds two
   neighbouring elements of a row in a register, or with .trans of a column. */
void access_matrices(Machine *machine, const Instruction *instruction) {
    const bool loads = instruction->opcode == OP_LOAD_MATRIX;
    Request request;
    Data rows;
    start_request(machine, instruction, 16, &request);
    request.space = SPACE_SHARED;
    request.lanes = low_bits(8 * instruction->count);
    locate(machine, &request);
    if (loads) note_reads(machine, &request);
    if (HAS(instruction, ASYNC)) hold_operand(machine, &request, QUEUE_PRODUCTS);
    for (int matrix = 0; matrix < instruction->count; matrix++) {
        uint64_t *target = machine->warp->registers[instruction->targets[matrix]];
        const uint64_t *source = operand(machine, instruction->sources[matrix]);
        EVERY_LANE(lane) for (int half = 0; half < 2; half++) {
            int across = lane / 4, along = lane % 4 * 2 + half;
            int row = 8 * matrix + (HAS(instruction, TRANS) ? along : across);
            int column = HAS(instruction, TRANS) ? across : along;
            if (loads)
                memcpy((uint8_t *)&target[lane] + 2 * half, request.host[row] + 2 * column, 2);
            else
                memcpy(rows[row] + 2 * column, (const uint8_t *)&source[lane] + 2 * half, 2);
        }
    }
    if (!loads) write_lanes(machine, &request, rows);
}
