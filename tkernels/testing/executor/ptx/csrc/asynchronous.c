/* Work that a warp starts and later waits for: cp.async and wgmma. A GPU may do it at any time between the two.

   A copy reads at its start and writes at its wait. A product is worked out at its start, but until its wait its sums
   may not be used, and its operands in shared memory may not change. */
#include <stdlib.h>

#include "machine.h"

/* One access to shared memory that is in flight, with the bytes that it will write, or that it has read. */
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

void hold_operand(Machine *machine, const Request *request) {
    Pending *pending = enqueue(machine, &machine->warp->flight->queues[QUEUE_PRODUCTS], request);
    EACH_LANE(lane, request->lanes) memcpy(pending->data[lane], request->host[lane], sizeof pending->data[lane]);
}

static void release_operand(Machine *machine, Pending *pending) {
    Request *request = &pending->request;
    EACH_LANE(lane, request->lanes)
        if (memcmp(pending->data[lane], request->host[lane], sizeof pending->data[lane]))
            fail_access(machine, STATUS_IN_FLIGHT, request, lane);
    note_reads(machine, request);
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
        (instruction->count == QUEUE_COPIES ? finish_copy : release_operand)(machine, &queue->pending[done]);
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
    for (Queue *queue = flight->queues; queue < flight->queues + 2; queue++) {
        queue->count = 0;
        queue->finished = ++queue->committed;
    }
}

void free_flight(Flight *flight) {
    free(flight->queues[QUEUE_COPIES].pending);
    free(flight->queues[QUEUE_PRODUCTS].pending);
    free(flight->origins);
}
