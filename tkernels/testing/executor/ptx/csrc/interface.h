/* The types that Python and the interpreter share. native.py parses the enums and structs in this file, so they keep to
   a plain form. Enums count from 0, and a field is an int32_t, an int64_t, an array of either, a pointer, or an earlier
   struct. */
#pragma once
#include <stdint.h>

/* The opcodes are grouped by the file that carries them out. */
typedef enum {
    /* integer.c */
    OP_MOV, OP_SELECT, OP_ADD, OP_SUB, OP_MAD, OP_MUL_HIGH, OP_DIV, OP_REM, OP_ABS, OP_MIN, OP_MAX, OP_COMPARE,
    OP_AND, OP_OR, OP_XOR, OP_LOP3, OP_SHL, OP_SHR, OP_FUNNEL_LEFT, OP_FUNNEL_RIGHT, OP_POPC, OP_CLZ, OP_BREV, OP_BFIND,
    OP_BFE, OP_BFI, OP_PRMT, OP_CARRY, OP_BORROW, OP_RESIZE,
    /* floating.c */
    OP_FADD, OP_FSUB, OP_FMUL, OP_FMA, OP_FDIV, OP_FMIN, OP_FMAX, OP_FABS, OP_FNEG, OP_COPYSIGN, OP_FCOMPARE, OP_RCP,
    OP_SQRT, OP_RSQRT, OP_EX2, OP_LG2, OP_SIN, OP_COS, OP_TANH, OP_ROUND, OP_FLOAT_TO_FLOAT, OP_FLOAT_TO_INT,
    OP_INT_TO_FLOAT,
    /* memory.c */
    OP_LOAD, OP_STORE, OP_ATOMIC,
    /* asynchronous.c, bulk.c and products.c */
    OP_COPY, OP_EXPECT_BYTES, OP_TEST_PHASE, OP_BULK_LOAD, OP_BULK_STORE, OP_DESCRIBED_ROWS,
    /* The files above, and collectives.c. These first wait for all the lanes in `members`. */
    OP_LOAD_MATRIX, OP_STORE_MATRIX, OP_COMMIT, OP_WAIT, OP_PRODUCT,
    OP_MOVE_MATRIX, OP_SHUFFLE, OP_VOTE, OP_REDUX, OP_MATCH, OP_WARP_SYNC,
    /* warp.c */
    OP_PACK, OP_UNPACK, OP_ACTIVE_MASK, OP_CLOCK, OP_FENCE, OP_NOP, OP_PRINT, OP_BRANCH, OP_BARRIER, OP_EXIT, OP_ASSERT,
    OP_TRAP,
} Opcode;

typedef enum {
    TYPE_PRED, TYPE_U8, TYPE_U16, TYPE_U32, TYPE_U64, TYPE_S8, TYPE_S16, TYPE_S32, TYPE_S64,
    TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64, TYPE_TF32, TYPE_E4M3, TYPE_E5M2,
} Type;

typedef enum {
    MODE_NONE, MODE_ADD, MODE_MIN, MODE_MAX, MODE_AND, MODE_OR, MODE_XOR, MODE_INC, MODE_DEC, MODE_EXCH, MODE_CAS,
    MODE_UP, MODE_DOWN, MODE_BFLY, MODE_IDX, MODE_ALL, MODE_ANY, MODE_UNI, MODE_BALLOT,
} Mode;

/* In order: to nearest with ties to even, toward zero, down, up, and to nearest with ties away from zero. */
typedef enum { ROUND_RN, ROUND_RZ, ROUND_RM, ROUND_RP, ROUND_RNA } Rounding;

/* The kernel's parameters lie in constant memory. The parameters of the functions that it calls lie in local memory. */
typedef enum { SPACE_GENERIC, SPACE_GLOBAL, SPACE_SHARED, SPACE_LOCAL, SPACE_CONST } Space;

/* The numbers of the bits of `flags`. A comparison is true for each of LESS, EQUAL, GREATER and UNORDERED that is set.
   PACKED works on both 16-bit halves. STRONG marks a volatile or atomic access. CONTINUED marks all but the first of
   the steps into which one PTX instruction was split. ASYNC marks those of a wgmma, a bulk copy or an mbarrier.
   OBSERVED marks a strong access whose result some step reads, and WITHIN_PROGRAM one whose scope is `cta`. */
typedef enum {
    FLAG_LESS, FLAG_EQUAL, FLAG_GREATER, FLAG_UNORDERED, FLAG_PACKED, FLAG_FTZ, FLAG_SAT, FLAG_SATFINITE, FLAG_RELU,
    FLAG_NAN, FLAG_APPROX, FLAG_CLAMP, FLAG_SHIFTAMT, FLAG_TRANS, FLAG_STRONG, FLAG_ACQUIRE, FLAG_RELEASE,
    FLAG_GUARD_NEGATED, FLAG_CONTINUED, FLAG_ASYNC, FLAG_OBSERVED, FLAG_WITHIN_PROGRAM,
} Flag;

/* The first registers of every thread. As a guard, NONE means that there is none. As a target, it takes a result that
   nobody wants. */
typedef enum {
    REG_NONE, REG_CARRY, REG_TID_X, REG_LANEID, REG_WARPID, REG_CTAID_X, REG_CTAID_Y, REG_CTAID_Z,
    REG_NCTAID_X, REG_NCTAID_Y, REG_NCTAID_Z, REG_SMID, REG_NSMID, REG_FIRST_FREE,
} Register;

/* A generic address holds its space in its top byte, except that a global one is simply the host's address. */
typedef enum { WINDOW_SHIFT = 56 } Window;

/* The kind of asynchronous work that a commit or a wait refers to. */
typedef enum { QUEUE_COPIES, QUEUE_PRODUCTS, QUEUE_STORES, QUEUE_COUNT } QueueKind;

/* Where a product's operands begin among its sources. The last says whether to add to the sums, or to start from 0. */
typedef enum { PRODUCT_A = 0, PRODUCT_B = 8, PRODUCT_SUMS = 12, PRODUCT_ADDS = 16 } ProductOperand;

/* Where a bulk copy's operands lie among its sources. The corner has a coordinate for each dimension. */
typedef enum { BULK_MBARRIER, BULK_MAP, BULK_CORNER } BulkOperand;

/* What a bulk copy knows of a tensor. The fields are those of `tensormap.replace`, so `rank` is one less than the
   number of dimensions. The innermost dimension comes first, and has no stride. The strides are in bytes. */
typedef struct {
    int64_t global_address, global_stride[4];
    int32_t global_dim[5], box_dim[5], element_stride[5], rank, elemtype, interleave_layout, swizzle_mode, fill_mode;
} TensorMap;

/* One step. An operand is the number of a register, or the bitwise complement of the number of a constant. */
typedef struct {
    int32_t opcode, flags, guard, type, source_type, second_type, mode, rounding, space;
    int32_t count; /* how many elements, matrices, blocks, bytes or dimensions; for a commit or a wait, a QueueKind */
    int32_t address, members;
    int32_t targets[8], sources[17];
    int64_t offset; /* added to an address; for a branch, its destination; for a wait, the groups left in flight */
} Instruction;

/* The bytes of one tensor. If it has gaps, `dims` holds a step in bytes and a size for each dimension, widest first. */
typedef struct {
    int64_t start, end, itemsize, dim_count;
    const int64_t *dims;
    int64_t shift; /* added to an address to align its allocation as a GPU would, for the counts */
    int64_t type;  /* the Type of an element, or of half of a complex one */
    int64_t is_bool, is_written;
} Region;

/* A tensor of which every byte must be written. */
typedef struct {
    int64_t start, end;
    uint8_t *written; /* one flag a byte */
} Output;

typedef struct {
    int64_t instructions, sectors, lines, line_cycles, wavefronts, shuffles, barriers, atomics, atomic_sectors;
} Counts;

typedef enum {
    STATUS_RUNNING, STATUS_DONE, STATUS_STRAY, STATUS_MISALIGNED, STATUS_RACE, STATUS_LANE_RACE, STATUS_DIVERGENT,
    STATUS_IN_FLIGHT, STATUS_UNFINISHED, STATUS_OVERWRITTEN, STATUS_BAD_MAP, STATUS_BAD_CORNER, STATUS_ASSERT,
    STATUS_TRAP, STATUS_LIVELOCK, STATUS_NO_MEMORY,
} Status;

/* Where a launch stopped. The `other_` fields locate the second party: the earlier access of a race, the unfinished
   asynchronous work, or the barrier at which other threads wait. */
typedef struct {
    int64_t pc, program, thread, space, bytes, address, other_pc, other_program, other_warp;
} Fault;

/* How a run differs from the first. rerunning.py explains each kind. */
typedef enum { RERUN_NONE, RERUN_LATE, RERUN_MIXED, RERUN_REVERSED, RERUN_FILLED } RerunKind;

/* What takes the place of poison. */
typedef enum { FILLING_ZERO, FILLING_POSITIVE, FILLING_NEGATIVE, FILLING_MINUS_ONE, FILLING_ASSORTED } Filling;

typedef struct {
    int64_t kind;
    int64_t round;   /* see contests.c */
    int64_t variant; /* if LATE, the store's pc, or -1 for all stores; if MIXED, the mix; if FILLED, a Filling */
    int64_t poisons; /* whether, once poison has been read, the results that differ are put down to that */
} Rerun;

typedef struct {
    const Instruction *code;
    int64_t all_flags; /* those of all the steps together */
    const uint64_t *constants; /* each repeated for 32 lanes */
    uint8_t *constant_memory;
    int64_t registers, threads, constant_bytes, shared_bytes, local_bytes, processors, grid[3];
    Region *regions;
    const Output *outputs;
    int64_t *programs; /* places in the flattened grid, in the order in which they start */
    int64_t region_count, output_count, program_count, seed, max_steps, checks_races, checks_poison;
    void *print; /* void (const char *format, const void *arguments), or NULL */
    void *reach; /* int (void), or NULL. It is called before an access counts as stray, and says if it added regions. */
    Rerun rerun;
    /* The interpreter writes the rest. */
    Counts counts;
    Fault fault;
    Fault suspects[32]; /* races that may be harmless, each with its store at `pc`: see contests.c */
    int64_t is_repeated[32]; /* for each, whether a rerun has seen the storing warp make the same load */
    int64_t suspect_count, needs_next_round, mix_count;
    int64_t was_ordered_by_atomics; /* whether only a release and an acquire kept two programs from racing */
    int64_t *first_atomics; /* for each of `programs`, the number of its first atomic among all of them, or 0 */
    int64_t has_read_poison, poison_pc;
    int64_t has_poisoned_bool; /* which does not show, since it reads as true */
} Launch;

typedef struct Machine Machine;

#pragma GCC visibility push(default)
Machine *machine_create(Launch *launch);
/* Run about `steps` warp instructions. While this returns STATUS_RUNNING it may be called again. */
Status machine_run(Machine *machine, int64_t steps);
/* Prepare the run that `Launch.rerun` describes. Those with a filling check no races, and must come last. */
void machine_rewind(Machine *machine);
/* After a rerun, put back the results of the first run. Return whether those of the rerun differed. Poison those
   that differed because of unwritten memory. */
int machine_restore(Machine *machine);
void machine_destroy(Machine *machine);
#pragma GCC visibility pop
