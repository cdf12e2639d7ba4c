/* Work that a warp starts and later waits for: copies and wgmma. A GPU may do it at any time between the two.

   A copy reads at its start and writes at its wait. A product is worked out at its start, but until its wait its sums
   may not be used, and its operands in shared memory may not change. A bulk store likewise writes at its start, and
   until its wait its source may not change and its target may not be used. The wait for a bulk load is a test of its
   mbarrier. */
#include <stdlib.h>

#include "../machine.h"

/* One access that is in flight. For shared memory, it has the bytes that it will write, or that it has read. */
struct Pending {
    Request request;
    uint32_t group;
    uint8_t data[WARP_SIZE][16];
};

/* The product whose sums a register holds. */
struct Origin {
    uint32_t group;
    int pc;
};

static Pending *enqueue(Machine *machine, Queue *queue, const Request *request) {
    if (queue->count == queue->capacity) {
        Pending *wider = realloc(queue->pending, (2 * queue->capacity + 8) * sizeof(Pending));
        if (!wider) fail(machine, STATUS_NO_MEMORY, 0);
        queue->pending = wider;
        queue->capacity = 2 * queue->capacity + 8;
    }
    Pending *pending = &queue->pending[queue->count++];
    *pending = (Pending){.request = *request, .group = queue->committed + 1};
    return pending;
}

/* A lane may read fewer bytes than it writes, as a masked lane does. It writes zeros for the rest. */
void start_copy(Machine *machine, const Instruction *instruction, Mask lanes) {
    const uint64_t *from = operand(machine, instruction->sources[0]), *to = operand(machine, instruction->address);
    const uint64_t *offset = operand(machine, instruction->sources[1]);
    const uint64_t *sizes = operand(machine, instruction->sources[2]);
    Request source = {.instruction = instruction, .space = SPACE_GLOBAL, .bytes = instruction->count};
    Request target = {.instruction = instruction, .space = SPACE_SHARED, .bytes = instruction->count, .lanes = lanes};
    EACH_LANE(lane, lanes) {
        source.address[lane] = from[lane] + offset[lane];
        source.lanes |= (Mask)((uint32_t)sizes[lane] > 0) << lane;
        target.address[lane] = to[lane] + instruction->offset;
    }
    if (source.lanes) locate(machine, &source);
    locate(machine, &target);
    note_reads(machine, &source);
    if (machine->shadow) EACH_LANE(lane, lanes) note_copy(machine, &target, lane, true);
    Pending *pending = enqueue(machine, &machine->warp->flight->queues[QUEUE_COPIES], &target);
    EACH_LANE(lane, source.lanes) {
        uint32_t size = sizes[lane];
        memcpy(pending->data[lane], source.host[lane], size < (uint32_t)source.bytes ? (int)size : source.bytes);
    }
}

static void finish_copy(Machine *machine, Pending *pending) {
    const Request *request = &pending->request;
    EACH_LANE(lane, request->lanes) {
        if (machine->shadow) note_copy(machine, request, lane, false);
        memcpy(request->host[lane], pending->data[lane], request->bytes);
    }
}

void hold_operand(Machine *machine, const Request *request, QueueKind kind) {
    Pending *pending = enqueue(machine, &machine->warp->flight->queues[kind], request);
    EACH_LANE(lane, request->lanes) memcpy(pending->data[lane], request->host[lane], sizeof pending->data[lane]);
}

static void release_operand(Machine *machine, Pending *pending) {
    Request *request = &pending->request;
    EACH_LANE(lane, request->lanes)
        if (memcmp(pending->data[lane], request->host[lane], sizeof pending->data[lane])) {
            machine->launch->fault.other_pc = request->instruction - machine->launch->code;
            fail_access(machine, STATUS_OVERWRITTEN, request, lane);
        }
    note_reads(machine, request);
}

void hold_target(Machine *machine, const Request *request) {
    if (machine->shadow) enqueue(machine, &machine->warp->flight->queues[QUEUE_STORES], request);
}

static void finish(Machine *machine, Pending *pending, QueueKind kind) {
    if (kind == QUEUE_COPIES)
        finish_copy(machine, pending);
    else if (pending->request.space == SPACE_GLOBAL)
        EACH_LANE(lane, pending->request.lanes) note_landing(machine, &pending->request, lane);
    else
        release_operand(machine, pending);
}

/* A warp that ends has not waited for these, but their sources must have lasted all the same. */
void finish_stores(Machine *machine) {
    Queue *queue = &machine->warp->flight->queues[QUEUE_STORES];
    for (size_t at = 0; at < queue->count; at++) finish(machine, &queue->pending[at], QUEUE_STORES);
    queue->count = 0;
}

void hold_bulk_load(Machine *machine, const Request *request, Data data, uint32_t mbarrier) {
    if (machine->shadow) EACH_LANE(lane, request->lanes) note_copy(machine, request, lane, true);
    Pending *pending = enqueue(machine, &machine->program->bulk_loads, request);
    pending->group = mbarrier;
    EACH_LANE(lane, request->lanes) memcpy(pending->data[lane], data[lane], request->bytes);
}

/* The 8 bytes of an mbarrier. A phase ends when no arrivals and no bytes are missing. */
typedef struct {
    uint16_t arrivals, missing_arrivals;
    signed missing_bytes : 31;
    unsigned parity : 1;
} Mbarrier;

static void end_phase_if_complete(Mbarrier *mbarrier) {
    if (mbarrier->missing_arrivals || mbarrier->missing_bytes) return;
    mbarrier->missing_arrivals = mbarrier->arrivals;
    mbarrier->parity ^= 1;
}

/* Finish just as many of an mbarrier's loads as its phase needs. If it expects too few bytes, some stay in flight. */
static void finish_bulk_loads(Machine *machine, Mbarrier *mbarrier, uint32_t address) {
    Queue *queue = &machine->program->bulk_loads;
    size_t kept = 0;
    for (Pending *pending = queue->pending; pending < queue->pending + queue->count; pending++) {
        if (pending->group == address && !mbarrier->missing_arrivals) {
            finish_copy(machine, pending);
            mbarrier->missing_bytes -= __builtin_popcount(pending->request.lanes) * pending->request.bytes;
            end_phase_if_complete(mbarrier);
        } else if (&queue->pending[kept++] != pending) {
            queue->pending[kept - 1] = *pending;
        }
    }
    queue->count = kept;
}

/* Arrive and announce bytes, or test whether the phase of some parity has ended. Either must come after the `init`. */
void use_mbarrier(Machine *machine, const Instruction *instruction, Mask lanes) {
    const uint64_t *base = operand(machine, instruction->address), *values = operand(machine, instruction->sources[0]);
    Request request = {.instruction = instruction, .space = SPACE_SHARED, .lanes = lanes, .bytes = sizeof(Mbarrier)};
    EACH_LANE(lane, lanes) request.address[lane] = base[lane] + instruction->offset;
    locate(machine, &request);
    note_reads(machine, &request);
    EACH_LANE(lane, lanes) {
        Mbarrier mbarrier;
        memcpy(&mbarrier, request.host[lane], sizeof mbarrier);
        if (instruction->opcode == OP_EXPECT_BYTES) {
            mbarrier.missing_bytes += (uint32_t)values[lane];
            mbarrier.missing_arrivals--;
            end_phase_if_complete(&mbarrier);
        } else {
            const unsigned parity = values[lane] & 1;
            if (mbarrier.parity == parity) finish_bulk_loads(machine, &mbarrier, request.address[lane]);
            machine->warp->registers[instruction->targets[0]][lane] = mbarrier.parity != parity;
        }
        memcpy(request.host[lane], &mbarrier, sizeof mbarrier);
    }
}

void commit_group(Machine *machine, const Instruction *instruction) {
    machine->warp->flight->queues[instruction->count].committed++;
}

/* Finish all but the latest `offset` of the committed groups. */
void wait_for_groups(Machine *machine, const Instruction *instruction) {
    Queue *queue = &machine->warp->flight->queues[instruction->count];
    if (queue->committed - queue->finished > instruction->offset)
        queue->finished = queue->committed - instruction->offset;
    size_t done = 0;
    for (; done < queue->count && queue->pending[done].group <= queue->finished; done++)
        finish(machine, &queue->pending[done], instruction->count);
    if (done) memmove(queue->pending, queue->pending + done, (queue->count -= done) * sizeof(Pending));
}

/* Call this before each step while products are in flight. Their sums may be added to by further products. They may be
   moved too, because LLVM moves the values that a loop carries, and ptxas gives both ends one register. */
void watch_sums(Machine *machine, const Instruction *instruction) {
    Flight *flight = machine->warp->flight;
    const Queue *queue = &flight->queues[QUEUE_PRODUCTS];
    const Opcode opcode = instruction->opcode;
    const bool moves = opcode == OP_MOV || opcode == OP_SELECT || opcode == OP_PACK || opcode == OP_UNPACK;
    const bool adds = opcode == OP_PRODUCT && HAS(instruction, ASYNC);
    if (!flight->origins) flight->origins = allocated(machine, machine->launch->registers * sizeof(Origin));
    Origin origin = adds ? (Origin){queue->committed + 1, machine->warp->pc} : (Origin){0};
    for (int at = 0; at < (adds ? PRODUCT_SUMS : PRODUCT_ADDS); at++) {
        int32_t source = instruction->sources[at];
        if (source <= REG_NONE || flight->origins[source].group <= queue->finished) continue;
        origin = flight->origins[source];
        if (moves) continue;
        machine->launch->fault.other_pc = origin.pc;
        fail(machine, STATUS_UNFINISHED, 0);
    }
    for (int at = 0; at < 8; at++) flight->origins[instruction->targets[at]] = origin;
}

/* Reset a flight for the next program. The numbers of the groups keep rising, so that no origin needs clearing. */
void abandon_flight(Flight *flight) {
    for (Queue *queue = flight->queues; queue < flight->queues + QUEUE_COUNT; queue++) {
        queue->count = 0;
        queue->finished = ++queue->committed;
    }
}

void free_flight(Flight *flight) {
    for (int kind = 0; kind < QUEUE_COUNT; kind++) free(flight->queues[kind].pending);
    free(flight->origins);
}
