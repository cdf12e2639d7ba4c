/* The storage of shadow memory. races.c decides what goes into it. */
#include "shadow.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 256, ITEMS_TO_SHARE = 4 };

Shadow *shadow_create(const Launch *launch) {
    Shadow *shadow = calloc(1, sizeof(Shadow));
    if (shadow) shadow->has_strong_accesses = has_flag(launch, FLAG_STRONG);
    return shadow;
}

/* Forget all accesses. What contests.c keeps of each page stays. */
void shadow_clear(Shadow *shadow) {
    for (Page *page = shadow->pages; page < shadow->pages + shadow->capacity; page++) {
        if (page->cells) memset(page->cells, 0, (PAGE_BYTES >> page->cell_shift) * sizeof(Cell));
        if (page->pasts) memset(page->pasts, 0, (PAGE_BYTES >> page->cell_shift) * sizeof(Past));
    }
    shadow->time = shadow->item_count = 0;
}

void shadow_destroy(Shadow *shadow) {
    if (!shadow) return;
    for (Page *page = shadow->pages; page < shadow->pages + shadow->capacity; page++) {
        free(page->cells);
        free(page->pasts);
        free(page->overwritten);
    }
    free(shadow->pages);
    free(shadow->items);
    free(shadow);
}

static Page *slot_of(Page *pages, size_t capacity, uint64_t number) {
    size_t at = number * 0x9E3779B97F4A7C15 >> 32;
    while (pages[at &= capacity - 1].cells && pages[at].number != number) at++;
    return &pages[at];
}

static void grow(Machine *machine, Shadow *shadow) {
    size_t capacity = shadow->capacity ? 2 * shadow->capacity : FIRST_CAPACITY;
    Page *pages = allocated(machine, capacity * sizeof(Page));
    for (size_t at = 0; at < shadow->capacity; at++)
        if (shadow->pages[at].cells) *slot_of(pages, capacity, shadow->pages[at].number) = shadow->pages[at];
    free(shadow->pages);
    shadow->pages = pages;
    shadow->capacity = capacity;
}

/* Replace a page's array of cells or of pasts with one for narrower cells. */
static void *split(Machine *machine, const Page *page, char *wide, size_t size, int cell_shift) {
    char *narrow = allocated(machine, (PAGE_BYTES >> cell_shift) * size);
    for (int at = 0; wide && at < PAGE_BYTES >> cell_shift; at++)
        memcpy(narrow + at * size, wide + (at >> (page->cell_shift - cell_shift)) * size, size);
    free(wide);
    return narrow;
}

/* Make a page `last_page`, with cells of at most this many bytes. */
void turn_to_page(Machine *machine, uint64_t number, int bytes) {
    Shadow *shadow = machine->shadow;
    if (2 * shadow->used >= shadow->capacity) grow(machine, shadow);
    Page *page = shadow->last_page = slot_of(shadow->pages, shadow->capacity, number);
    if (page->cells && bytes >= 1 << page->cell_shift) return;
    const int cell_shift = __builtin_ctz(bytes);
    page->number = number;
    shadow->used += !page->cells;
    page->cells = split(machine, page, (char *)page->cells, sizeof(Cell), cell_shift);
    if (page->pasts) page->pasts = split(machine, page, (char *)page->pasts, sizeof(Past), cell_shift);
    page->cell_shift = cell_shift;
}

Past *make_past(Machine *machine, const Cell *cell) {
    Page *page = machine->shadow->last_page;
    if (!page->pasts) page->pasts = allocated(machine, (PAGE_BYTES >> page->cell_shift) * sizeof(Past));
    return past_of(machine, cell);
}

/* The number of an item with these contents. The lanes of a warp mostly ask for the same one in turn. */
static uint32_t item_for(Machine *machine, const Item *item) {
    Shadow *shadow = machine->shadow;
    for (size_t at = shadow->item_count; at > 0 && at + ITEMS_TO_SHARE > shadow->item_count; at--)
        if (!memcmp(&shadow->items[at], item, sizeof *item)) return at;
    shadow->items = with_room(machine, shadow->items, &shadow->item_capacity, shadow->item_count + 1, sizeof *item);
    shadow->items[++shadow->item_count] = *item;
    return shadow->item_count;
}

/* Keep an access that is about to lose its place in a cell. */
void set_aside(Machine *machine, const Cell *cell, Access access) {
    uint32_t *list = &make_past(machine, cell)->lists[access.is_strong][access.is_write];
    *list = item_for(machine, &(Item){access, *list});
}
