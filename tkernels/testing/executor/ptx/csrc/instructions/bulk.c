/* sm_90's bulk copies, which move a *box* of a tensor between global and shared memory, as a tensor map describes.

   The part of a box that lies outside the map's sizes is filled in by a load, and dropped by a store. The rest is
   checked as any access is, so a map that claims more than its tensor holds is found. */
#include "../machine.h"

enum { CHUNK_BYTES = 16, MAX_RANK = 5, NAN_HALF = 0x7FF7 };

/* The types of elements, as `tensormap.replace` numbers them. */
static const Type TYPES[] = {TYPE_U8,  TYPE_U16, TYPE_U32, TYPE_S32,  TYPE_U64,  TYPE_S64, TYPE_F16,
                             TYPE_F32, TYPE_F32, TYPE_F64, TYPE_BF16, TYPE_TF32, TYPE_TF32};

typedef struct {
    const Instruction *instruction;
    TensorMap map;
    Type type;
    int element_bytes, chunks_per_row, chunks;
    int32_t corner[MAX_RANK];
    uint32_t shared;
} Box;

/* Up to 32 chunks of a box, which are moved as if each lane took one. */
typedef struct {
    Request shared;
    Data data;
    Lanes global;
    int first[WARP_SIZE], end[WARP_SIZE]; /* the bytes of each chunk that lie within the map's sizes */
} Batch;

static void read_map(Machine *machine, const Instruction *instruction, uint64_t address, TensorMap *map) {
    const bool is_parameter = address >> WINDOW_SHIFT == SPACE_CONST;
    Request request = {.instruction = instruction, .space = is_parameter ? SPACE_CONST : SPACE_GLOBAL,
                       .lanes = low_bits(sizeof *map / 8), .bytes = 8};
    EACH_LANE(lane, request.lanes) request.address[lane] = address + 8 * lane;
    const Counts counts = machine->launch->counts; /* A GPU caches maps apart. */
    locate(machine, &request);
    machine->launch->counts = counts;
    note_reads(machine, &request);
    EACH_LANE(lane, request.lanes) memcpy((uint8_t *)map + 8 * lane, request.host[lane], 8);
}

static bool is_valid(const TensorMap *map, int rank) {
    if (map->rank != rank - 1 || (uint32_t)map->elemtype >= sizeof TYPES / sizeof *TYPES) return false;
    if (map->interleave_layout || (uint32_t)map->swizzle_mode > 3 || map->global_address % CHUNK_BYTES) return false;
    int64_t bytes = bits_of(TYPES[map->elemtype]) / 8;
    const int64_t row_bytes = bytes * map->box_dim[0];
    if (row_bytes % CHUNK_BYTES || (map->swizzle_mode && row_bytes != CHUNK_BYTES << map->swizzle_mode)) return false;
    for (int dim = 0; dim < rank; dim++) {
        if (map->box_dim[dim] < 1 || map->box_dim[dim] > 256 || map->element_stride[dim] != 1) return false;
        if (dim && map->global_stride[dim - 1] % CHUNK_BYTES) return false;
        bytes *= map->box_dim[dim];
    }
    return bytes <= INT32_MAX;
}

static void read_box(Machine *machine, const Instruction *instruction, int lane, Box *box) {
    const TensorMap *map = &box->map;
    box->instruction = instruction;
    read_map(machine, instruction, operand(machine, instruction->sources[BULK_MAP])[lane], &box->map);
    if (!is_valid(map, instruction->count)) fail(machine, STATUS_BAD_MAP, lane);
    box->type = TYPES[map->elemtype];
    box->element_bytes = bits_of(box->type) / 8;
    box->chunks = box->chunks_per_row = map->box_dim[0] * box->element_bytes / CHUNK_BYTES;
    for (int dim = 0; dim < instruction->count; dim++) {
        box->corner[dim] = operand(machine, instruction->sources[BULK_CORNER + dim])[lane];
        if (dim) box->chunks *= map->box_dim[dim];
    }
    box->shared = operand(machine, instruction->address)[lane] + instruction->offset;
    if ((int64_t)box->corner[0] * box->element_bytes % CHUNK_BYTES) fail(machine, STATUS_BAD_CORNER, lane);
}

static int clamped(int64_t bytes) { return bytes < 0 ? 0 : bytes > CHUNK_BYTES ? CHUNK_BYTES : bytes; }

static void place_chunk(const Box *box, int chunk, Batch *batch, int lane) {
    const TensorMap *map = &box->map;
    const uint32_t unswizzled = box->shared / CHUNK_BYTES + chunk;
    batch->shared.address[lane] = (unswizzled ^ (unswizzled / 8 & low_bits(map->swizzle_mode))) * CHUNK_BYTES;

    const int64_t along = (int64_t)box->corner[0] * box->element_bytes + chunk % box->chunks_per_row * CHUNK_BYTES;
    batch->global[lane] = (uint64_t)map->global_address + along;
    batch->first[lane] = clamped(-along);
    batch->end[lane] = clamped((int64_t)(uint32_t)map->global_dim[0] * box->element_bytes - along);
    for (int dim = 1, rest = chunk / box->chunks_per_row; dim <= map->rank; rest /= map->box_dim[dim++]) {
        const int64_t index = (int64_t)box->corner[dim] + rest % map->box_dim[dim];
        if (index < 0 || index >= (uint32_t)map->global_dim[dim]) batch->end[lane] = 0;
        batch->global[lane] += (uint64_t)index * map->global_stride[dim - 1];
    }
}

static void fill(const Box *box, uint8_t *chunk) {
    const uint16_t half = box->map.fill_mode ? NAN_HALF : 0;
    for (int at = 0; at < CHUNK_BYTES; at += 2) memcpy(chunk + at, &half, 2);
}

/* To nearest, with ties to even. Infinities and NaNs stay as they are. */
static void round_to_tf32(uint8_t *chunk) {
    uint32_t words[CHUNK_BYTES / 4];
    memcpy(words, chunk, CHUNK_BYTES);
    for (uint32_t *word = words; word < words + CHUNK_BYTES / 4; word++)
        if ((*word >> 23 & 0xFF) != 0xFF) *word = (*word + 0xFFF + (*word >> 13 & 1)) & ~0x1FFFu;
    memcpy(chunk, words, CHUNK_BYTES);
}

/* Combine a lane's data with what is in memory, as a reduction does. */
static void reduce(const Box *box, const uint8_t *memory, uint8_t *data, int bytes) {
    const Mode mode = box->instruction->mode;
    const Type type = box->type == TYPE_TF32 ? TYPE_F32 : box->type;
    for (int at = 0; at < bytes; at += box->element_bytes) {
        uint64_t old = 0, value = 0;
        memcpy(&old, memory + at, box->element_bytes);
        memcpy(&value, data + at, box->element_bytes);
        value = is_float(type) ? combine_floats(mode, type, false, old, value)
                               : combine_integers(mode, type, old, value);
        memcpy(data + at, &value, box->element_bytes);
    }
}

/* Move `bytes` bytes, from `offset` on, between global memory and the data of some of a batch's chunks. */
static void move_part(Machine *machine, const Box *box, Batch *batch, Mask lanes, int offset, int bytes) {
    if (!lanes) return;
    Request request = {.instruction = box->instruction, .space = SPACE_GLOBAL, .lanes = lanes, .bytes = bytes};
    EACH_LANE(lane, lanes) request.address[lane] = batch->global[lane] + offset;
    locate(machine, &request);
    if (box->instruction->opcode == OP_BULK_LOAD) {
        note_reads(machine, &request);
        EACH_LANE(lane, lanes) memcpy(batch->data[lane] + offset, request.host[lane], bytes);
        return;
    }
    EACH_LANE(lane, lanes) {
        uint8_t *data = batch->data[lane] + offset;
        if (box->instruction->mode != MODE_NONE) reduce(box, request.host[lane], data, bytes);
        write_lane(machine, &request, lane, data);
    }
    hold_target(machine, &request);
    mark_written(machine->launch, &request);
}

/* Whole chunks move at once, and those at an edge move by elements. */
static void move_global(Machine *machine, const Box *box, Batch *batch) {
    Mask whole = 0;
    EACH_LANE(lane, batch->shared.lanes) whole |= (Mask)(batch->end[lane] - batch->first[lane] == CHUNK_BYTES) << lane;
    move_part(machine, box, batch, whole, 0, CHUNK_BYTES);
    for (int offset = 0; offset < CHUNK_BYTES; offset += box->element_bytes) {
        Mask inside = 0;
        EACH_LANE(lane, batch->shared.lanes & ~whole)
            inside |= (Mask)(batch->first[lane] <= offset && offset < batch->end[lane]) << lane;
        move_part(machine, box, batch, inside, offset, box->element_bytes);
    }
}

static void load_batch(Machine *machine, const Box *box, Batch *batch, uint32_t mbarrier) {
    EACH_LANE(lane, batch->shared.lanes) fill(box, batch->data[lane]);
    move_global(machine, box, batch);
    if (box->type == TYPE_TF32) EACH_LANE(lane, batch->shared.lanes) round_to_tf32(batch->data[lane]);
    hold_bulk_load(machine, &batch->shared, batch->data, mbarrier);
}

static void store_batch(Machine *machine, const Box *box, Batch *batch) {
    note_reads(machine, &batch->shared);
    hold_operand(machine, &batch->shared, QUEUE_STORES);
    EACH_LANE(lane, batch->shared.lanes) memcpy(batch->data[lane], batch->shared.host[lane], CHUNK_BYTES);
    move_global(machine, box, batch);
}

void start_bulk_copy(Machine *machine, const Instruction *instruction, int issuer) {
    Box box;
    Batch batch;
    read_box(machine, instruction, issuer, &box);
    for (int start = 0; start < box.chunks; start += WARP_SIZE) {
        const int count = box.chunks - start < WARP_SIZE ? box.chunks - start : WARP_SIZE;
        batch.shared = (Request){.instruction = instruction, .space = SPACE_SHARED, .lanes = low_bits(count),
                                 .bytes = CHUNK_BYTES};
        for (int lane = 0; lane < count; lane++) place_chunk(&box, start + lane, &batch, lane);
        locate(machine, &batch.shared);
        if (instruction->opcode == OP_BULK_LOAD)
            load_batch(machine, &box, &batch, operand(machine, instruction->sources[BULK_MBARRIER])[issuer]);
        else
            store_batch(machine, &box, &batch);
    }
}
