/* Shadow memory: what the race detector remembers of each piece of memory. */
#pragma once
#include "../machine.h"

typedef struct {
    uint32_t program; /* the program's serial, or 0 if there has been no access */
    Mask warps;
    uint32_t time;
    uint32_t pc : 27, is_write : 1, is_strong : 1;
    uint32_t is_observed : 1;  /* a strong access whose result the kernel uses */
    uint32_t is_in_flight : 1; /* an asynchronous copy that has not been waited for */
    uint32_t is_silent : 1;    /* a write of the value that was there already */
} Access;

/* The last write and two reads. With no atomics, that is enough: two programs that read cannot both be the writer. */
typedef struct {
    Access write, reads[2];
} Cell;

/* An item of a list of accesses. Items never change, so neighbouring cells share them. Item 0 ends every list. */
typedef struct {
    Access access;
    uint32_t next;
} Item;

/* What else a cell of global memory needs, if the kernel has strong accesses. */
typedef struct {
    uint32_t lists[2][2]; /* the accesses that the cell had no room for, by `is_strong` and `is_write` */
    uint32_t released;    /* the location's latest event: see ordering.c */
} Past;

/* A page's cells are as wide as the narrowest access to it so far. */
typedef struct {
    uint64_t number;
    Cell *cells;
    Past *pasts; /* NULL until a cell needs one */
    int cell_shift;
    Overwritten *overwritten; /* NULL until the page is written, and for shared memory */
} Page;

struct Shadow {
    Page *pages; /* a hash table */
    size_t capacity, used;
    Page *last_page;
    Item *items;
    size_t item_count, item_capacity;
    bool has_strong_accesses;
    uint32_t time; /* advances at each barrier and fence, and before and after each strong access */
};

/* shadow.c */
void turn_to_page(Machine *machine, uint64_t number, int bytes);
Past *make_past(Machine *machine, const Cell *cell);
void set_aside(Machine *machine, const Cell *cell, Access access);

/* ordering.c */
bool order_read(Machine *machine, const Instruction *instruction, uint32_t released);
void order_write(Machine *machine, const Instruction *instruction, const Cell *cell);
void order_fence(Machine *machine, const Instruction *instruction);
bool happens_before(Machine *machine, const Access *access);

/* The first cell of a lane's access. An access is aligned, so it lies within one page, which becomes `last_page`. */
static inline Cell *cells_of(Machine *machine, const Request *request, int lane, int *cell_bytes) {
    const uint64_t address = (uint64_t)request->host[lane], number = address / PAGE_BYTES;
    const Page *page = machine->shadow->last_page;
    if (!page || page->number != number || request->bytes < 1 << page->cell_shift) {
        turn_to_page(machine, number, request->bytes);
        page = machine->shadow->last_page;
    }
    *cell_bytes = 1 << page->cell_shift;
    return page->cells + (address % PAGE_BYTES >> page->cell_shift);
}

/* The past of a cell of `last_page`, or NULL if it has none. */
static inline Past *past_of(const Machine *machine, const Cell *cell) {
    const Page *page = machine->shadow->last_page;
    return page->pasts ? &page->pasts[cell - page->cells] : NULL;
}
