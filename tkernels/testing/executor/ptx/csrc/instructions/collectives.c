/* Instructions through which the lanes of a warp exchange values. */
#include "../machine.h"

static void shuffle(Machine *machine, const Instruction *instruction, Mask lanes) {
    const uint64_t *values = operand(machine, instruction->sources[0]);
    const uint64_t *amounts = operand(machine, instruction->sources[1]);
    const uint64_t *limits = operand(machine, instruction->sources[2]);
    Lanes result, in_range;
    EVERY_LANE(lane) {
        int amount = amounts[lane] & 31, segment = limits[lane] >> 8 & 31, first = lane & segment;
        int limit = first | (limits[lane] & 31 & ~segment);
        int from = instruction->mode == MODE_UP     ? lane - amount
                   : instruction->mode == MODE_DOWN ? lane + amount
                   : instruction->mode == MODE_BFLY ? lane ^ amount
                                                    : first | (amount & ~segment);
        in_range[lane] = instruction->mode == MODE_UP ? from >= limit : from <= limit;
        result[lane] = values[in_range[lane] ? from : lane];
    }
    set_register(machine, instruction->targets[0], lanes, result);
    set_register(machine, instruction->targets[1], lanes, in_range);
}

/* The result of a vote, a reduction or a match, for a lane whose own value is `own`. */
static uint64_t agreed(const Instruction *instruction, const uint64_t *values, Mask group, uint64_t own) {
    const Type type = instruction->type;
    if (group == 0) return 0;
    if (instruction->opcode == OP_REDUX) {
        uint64_t total = values[__builtin_ctz(group)];
        EACH_LANE(lane, group & (group - 1)) total = combine_integers(instruction->mode, type, total, values[lane]);
        return total;
    }
    Mask equal = 0;
    uint64_t wanted = instruction->opcode == OP_MATCH ? extended(own, type) : 1;
    EACH_LANE(lane, group) equal |= (Mask)(extended(values[lane], type) == wanted) << lane;
    switch (instruction->mode) {
    case MODE_ALL: return equal == group;
    case MODE_ANY: return equal != 0;
    case MODE_UNI: return equal == group || equal == 0;
    default: return equal;
    }
}

/* Lane 4 * row + column / 2 holds the 16-bit element at (row, column) of an 8 x 8 matrix. */
static uint64_t transposed(const uint64_t *values, int lane) {
    int column = lane / 4, row = lane % 4 * 2, shift = column % 2 * 16;
    return (uint16_t)(values[4 * row + column / 2] >> shift) | values[4 * row + 4 + column / 2] >> shift << 16;
}

void run_collective(Machine *machine, const Instruction *instruction, Mask lanes) {
    const uint64_t *values = operand(machine, instruction->sources[0]);
    const uint64_t *members = operand(machine, instruction->members);
    Lanes result;
    machine->launch->counts.shuffles += instruction->opcode == OP_SHUFFLE || instruction->opcode == OP_REDUX;
    switch (instruction->opcode) {
    case OP_WARP_SYNC: return;
    case OP_SHUFFLE: shuffle(machine, instruction, lanes); return;
    case OP_MOVE_MATRIX: EVERY_LANE(lane) result[lane] = transposed(values, lane); break;
    default:
        EVERY_LANE(lane) {
            bool repeats = lane && instruction->opcode != OP_MATCH && members[lane] == members[lane - 1];
            Mask group = members[lane] & lanes;
            result[lane] = repeats ? result[lane - 1] : agreed(instruction, values, group, values[lane]);
        }
    }
    set_register(machine, instruction->targets[0], lanes, result);
}
