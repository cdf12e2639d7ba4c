/* The state of one running launch. The unit of work is one instruction for the 32 lanes of one warp. */
#pragma once
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "interface.h"

enum { WARP_SIZE = 32, MAX_WARPS = 32, MAX_RESIDENT = 132, TOUCHED_BITS = 1 << 23 };
enum { MAX_ACCESS_BYTES = 32, PAGE_BYTES = 256 };

/* One register of a warp. Bits above an instruction's type are ignored when it is read. */
typedef uint64_t Lanes[WARP_SIZE];
typedef uint32_t Mask;

#define ALL_LANES UINT32_MAX
#define EVERY_LANE(lane) for (int lane = 0; lane < WARP_SIZE; lane++)
#define EACH_LANE(lane, mask) \
    for (Mask rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)
#define HAS(instruction, flag) ((instruction)->flags >> FLAG_##flag & 1)

typedef struct Pending Pending;
typedef struct Origin Origin;

/* Asynchronous work of one kind, oldest first. Its groups are numbered from 1. */
typedef struct {
    Pending *pending;
    size_t count, capacity;
    uint32_t committed, finished;
} Queue;

/* The asynchronous work that a warp has started and has not yet waited for. */
typedef struct {
    Queue queues[QUEUE_COUNT];
    Origin *origins; /* indexed by register */
} Flight;

typedef struct {
    Lanes *registers;
    Flight *flight;
    uint8_t *local;
    int number;
    Mask alive, at_barrier;
    Mask waiting; /* the lanes that wait for others, at an instruction such as a shuffle */
    Mask active;  /* the lanes at `pc`; the others are at `lane_pc` */
    int pc, lane_pc[WARP_SIZE];
    int rejoin_pc; /* the next instruction at which other lanes stand */
    uint32_t release_time, acquire_time; /* see races.c */
} Warp;

/* A Triton program, which CUDA calls a block. */
typedef struct {
    Warp warps[MAX_WARPS];
    Flight flights[MAX_WARPS];
    Queue bulk_loads; /* each has the address of its mbarrier in place of a group */
    uint8_t *memory, *shared;
    uint32_t serial; /* its place in Launch.programs, from 1 */
    Mask runnable_warps;
    int arrived, barrier_pc;
    uint32_t barriers; /* how many it has passed */
    uint32_t barrier_time; /* see races.c */
    uint32_t contested_cells; /* since the last barrier: see contests.c */
    uint32_t last_event, last_release, last_fence, last_observation; /* see ordering.c */
    size_t events_searched;
} Program;

typedef struct Shadow Shadow;
typedef struct WrittenPage WrittenPage;
typedef struct Overwritten Overwritten;
typedef struct Contest Contest;
typedef struct Event Event;

/* See ordering.c. */
typedef struct {
    bool is_needed; /* whether the kernel can acquire */
    Event *events;
    size_t count, capacity;
    uint32_t line_count;
    uint32_t *shortcuts; /* a hash table */
    size_t shortcut_count, shortcut_capacity;
    uint32_t searches, *queue;
    size_t queued, queue_capacity;
} Ordering;

/* See history.c. */
typedef struct {
    WrittenPage **pages; /* a hash table */
    size_t capacity, used;
    WrittenPage *last_page;
    uint64_t *atomics; /* the warp that performed each atomic of the first run */
    size_t atomic_count, atomic_capacity, next_atomic;
} History;

/* See contests.c. */
typedef struct {
    Contest *table; /* a hash table */
    size_t capacity, used;
    uint8_t seen[WARP_SIZE][MAX_ACCESS_BYTES];
} Contests;

struct Machine {
    Launch *launch;
    Program *resident[MAX_RESIDENT];
    int resident_count, resident_limit;
    int64_t started;
    Program *program; /* the program whose turn it is */
    Warp *warp;
    Region *last_region;
    Shadow *shadow; /* NULL unless races are checked */
    Ordering ordering;
    History history;
    Contests contests;
    uint8_t *garbage;
    uint64_t turn_random, lane_random, garbage_random; /* apart, so that a change of turns leaves the others alone */
    int64_t progress_step;               /* when a program last ended, or a new line of memory was touched */
    uint8_t touched[TOUCHED_BITS / 8];   /* one bit for each line of memory, wrapping around */
    Status status;
    jmp_buf on_fault;
};

/* The accesses that the lanes of a warp make to one space in one instruction. */
typedef struct {
    const Instruction *instruction;
    Space space;
    Mask lanes;
    int bytes;
    Lanes address;
    uint8_t *host[WARP_SIZE]; /* where the bytes lie on the host; set only for the lanes that take part */
} Request;

typedef uint8_t Data[WARP_SIZE][MAX_ACCESS_BYTES + sizeof(uint64_t)];

static inline size_t in_page(const uint8_t *byte) { return (uintptr_t)byte % PAGE_BYTES; }
static inline bool may_be_rerun(const Launch *launch) { return launch->checks_races || launch->checks_poison; }

static inline uint64_t random_bits(uint64_t *state) { /* SplitMix64 */
    uint64_t bits = *state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

static inline uint32_t random_below(uint64_t *state, uint32_t limit) {
    return (random_bits(state) >> 32) * limit >> 32;
}

static inline int bits_of(Type type) {
    static const uint8_t bits[] = {1, 8, 16, 32, 64, 8, 16, 32, 64, 16, 16, 32, 64, 32, 8, 8};
    return bits[type];
}

static inline int element_bytes(const Instruction *instruction) {
    return bits_of(instruction->type) / 8 << HAS(instruction, PACKED);
}

static inline bool is_signed(Type type) { return type >= TYPE_S8 && type <= TYPE_S64; }
static inline bool is_float(Type type) { return type >= TYPE_F16; }
static inline uint64_t low_bits(int count) { return count >= 64 ? UINT64_MAX : ((uint64_t)1 << count) - 1; }
static inline uint64_t sign_bit(Type type) { return (uint64_t)is_signed(type) << (bits_of(type) - 1); }

/* The low bits of a register as a number of this type, extended to 64 bits. */
static inline uint64_t extended(uint64_t value, Type type) {
    return ((value & low_bits(bits_of(type))) ^ sign_bit(type)) - sign_bit(type);
}

/* Map a value so that comparing the results as unsigned numbers gives the order of its type. */
static inline uint64_t ranked(uint64_t value, Type type) { return (value & low_bits(bits_of(type))) ^ sign_bit(type); }

static inline const uint64_t *operand(const Machine *machine, int32_t number) {
    return number >= 0 ? machine->warp->registers[number] : machine->launch->constants + WARP_SIZE * (size_t)~number;
}

static inline void set_register(Machine *machine, int32_t number, Mask lanes, const uint64_t *restrict values) {
    uint64_t *target = machine->warp->registers[number];
    if (lanes == ALL_LANES)
        EVERY_LANE(lane) target[lane] = values[lane];
    else
        EACH_LANE(lane, lanes) target[lane] = values[lane];
}

/* Put the values of these lanes side by side, and return how many there are. */
static inline int collect(uint64_t *collected, const uint64_t *values, Mask lanes) {
    if (lanes == ALL_LANES)
        memcpy(collected, values, sizeof(Lanes));
    else
        EACH_LANE(lane, lanes) *collected++ = values[lane];
    return __builtin_popcount(lanes);
}

/* schedule.c */
_Noreturn void fail(Machine *machine, Status status, int lane);
_Noreturn void fail_access(Machine *machine, Status status, const Request *request, int lane);
void *allocated(Machine *machine, size_t bytes);
void *with_room(Machine *machine, void *array, size_t *capacity, size_t index, size_t size);
bool has_flag(const Launch *launch, Flag flag);

/* warp.c */
void run_warp(Machine *machine, int steps);

/* integer.c, floating.c */
void compute_integer(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *restrict result);
void compute_float(const Instruction *instruction, const uint64_t *const sources[4], uint64_t *restrict result);
uint64_t combine_integers(Mode mode, Type type, uint64_t old, uint64_t value);
uint64_t combine_floats(Mode mode, Type type, bool flushes, uint64_t old, uint64_t value);

/* formats.c */
double decode_float(Type type, uint64_t bits);
uint64_t encode_float(Type type, double value, Rounding rounding, bool stays_finite);
uint64_t encode_scaled(Type type, bool negative, uint64_t digits, int exponent, Rounding rounding, bool stays_finite);
uint64_t flushed(Type type, uint64_t bits);
void decode_lanes(Type type, const uint64_t *bits, double *restrict values);
void encode_lanes(Type type, const double *values, Rounding rounding, bool stays_finite, uint64_t *restrict bits);
void flush_lanes(Type type, uint64_t *bits);

/* collectives.c */
void run_collective(Machine *machine, const Instruction *instruction, Mask lanes);

/* memory.c */
void locate(Machine *machine, Request *request);
void note_reads(Machine *machine, Request *request);
void write_lane(Machine *machine, const Request *request, int lane, const uint8_t *data);
void mark_written(const Launch *launch, const Request *request);
void access_memory(Machine *machine, const Instruction *instruction, Mask lanes);
void access_matrices(Machine *machine, const Instruction *instruction);
uint8_t *local_memory(const Machine *machine, int lane);

/* asynchronous.c */
void start_copy(Machine *machine, const Instruction *instruction, Mask lanes);
void hold_operand(Machine *machine, const Request *request, QueueKind kind);
void hold_target(Machine *machine, const Request *request);
void hold_bulk_load(Machine *machine, const Request *request, Data data, uint32_t mbarrier);
void use_mbarrier(Machine *machine, const Instruction *instruction, Mask lanes);
void finish_stores(Machine *machine);
void commit_group(Machine *machine, const Instruction *instruction);
void wait_for_groups(Machine *machine, const Instruction *instruction);
void watch_sums(Machine *machine, const Instruction *instruction);
void abandon_flight(Flight *flight);
void free_flight(Flight *flight);

/* bulk.c */
void start_bulk_copy(Machine *machine, const Instruction *instruction, int issuer);

/* products.c */
void multiply_matrices(Machine *machine, const Instruction *instruction);
void describe_rows(Machine *machine, const Instruction *instruction);

/* counts.c */
void count_global(Counts *counts, const Request *request, uint64_t *addresses, int count);
void count_shared(Counts *counts, const Request *request);

/* shadow.c */
Shadow *shadow_create(const Launch *launch);
void shadow_clear(Shadow *shadow);
void shadow_destroy(Shadow *shadow);

/* ordering.c */
void start_ordering(Ordering *ordering, const Launch *launch);
void free_ordering(Ordering *ordering);

/* races.c */
void note_read(Machine *machine, Request *request, int lane);
void note_write(Machine *machine, const Request *request, int lane, const uint8_t *data);
void note_copy(Machine *machine, const Request *request, int lane, bool starts);
void note_landing(Machine *machine, const Request *request, int lane);
void start_strong(Machine *machine);
void end_strong(Machine *machine, const Instruction *instruction);
void note_fence(Machine *machine, const Instruction *instruction);
void note_barrier(Machine *machine);

/* history.c */
void remember_bytes(Machine *machine, uint8_t *bytes, int count);
bool admits_atomic(Machine *machine);
void rewind_memory(History *history);
void free_history(History *history);

/* contests.c */
void record_write(Machine *machine, Overwritten **slot, const uint8_t *bytes, int count, bool is_first);
void record_contest(Machine *machine, Overwritten *page, const Fault *race, Mask writers, const uint8_t *new);
void settle_contests(Machine *machine, const Overwritten *page, Request *request, int lane, bool is_late);
void rewind_contests(Contests *contests);

/* poison.c */
uint8_t poison_byte(const uint8_t *place);
const Region *widest_region(const Launch *launch, const uint8_t *byte);
void meet_poison(Machine *machine, const Request *request);
