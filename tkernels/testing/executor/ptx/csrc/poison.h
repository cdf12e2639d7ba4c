/* What unwritten memory holds: see allocator.c and `poison` in agreement.py.

   As a float it is a NaN, but it stands for any value that a GPU's memory may hold. So unlike other NaNs it keeps its
   identity through arithmetic and conversions, and a maximum or a minimum does not drop it. The host's arithmetic hands
   on a NaN's payload. Only the upper 16 bits tell it, since a bfloat16 has no more. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define POISON_16 0x7FEDu
#define POISON_32 0x7FEDBEEFu
#define POISON_64 0x7FFDB7DDE0000000u /* POISON_32, converted */
#define INTEGER_POISON_32 0xA5A5A5A5u

static inline bool is_poison(double value) {
    union { double value; uint64_t bits; } each = {value};
    return (each.bits & INT64_MAX) >> 45 == POISON_64 >> 45;
}

static inline bool is_poison_word(uint32_t bits) { return bits == POISON_32 || bits == INTEGER_POISON_32; }
