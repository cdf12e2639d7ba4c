/* What a launch has done to global memory, so that it can be run again from the same start. See rerunning.py.

   The first run's results are the ones that last. A rerun only tells which of them could have been different. */
#include <stdlib.h>

#include "../machine.h"

/* What has been written to one page. */
struct WrittenPage {
    uint8_t *start;
    bool is_written[PAGE_BYTES];
    uint8_t initial[PAGE_BYTES], result[PAGE_BYTES]; /* before and after the first run */
};

static WrittenPage **slot_of(WrittenPage **pages, size_t capacity, const uint8_t *start) {
    size_t at = (uintptr_t)start / PAGE_BYTES * 0x9E3779B97F4A7C15 >> 32;
    while (pages[at &= capacity - 1] && pages[at]->start != start) at++;
    return &pages[at];
}

static void grow(Machine *machine, History *history) {
    const size_t capacity = history->capacity ? 2 * history->capacity : 256;
    WrittenPage **pages = allocated(machine, capacity * sizeof *pages);
    for (size_t at = 0; at < history->capacity; at++)
        if (history->pages[at]) *slot_of(pages, capacity, history->pages[at]->start) = history->pages[at];
    free(history->pages);
    history->pages = pages;
    history->capacity = capacity;
}

static WrittenPage *page_of(Machine *machine, uint8_t *byte) {
    History *history = &machine->history;
    uint8_t *start = byte - in_page(byte);
    if (history->last_page && history->last_page->start == start) return history->last_page;
    if (2 * history->used >= history->capacity) grow(machine, history);
    WrittenPage **slot = slot_of(history->pages, history->capacity, start);
    if (!*slot) {
        *slot = allocated(machine, sizeof(WrittenPage));
        (*slot)->start = start;
        history->used++;
    }
    return history->last_page = *slot;
}

/* Call this before bytes of global memory are written. They must lie within one page, as those of an access do. */
void remember_bytes(Machine *machine, uint8_t *bytes, int count) {
    WrittenPage *page = page_of(machine, bytes);
    for (size_t at = in_page(bytes), end = at + count; at < end; at++) {
        if (!page->is_written[at]) page->initial[at] = page->result[at] = page->start[at];
        page->is_written[at] = true;
    }
}

static void remember_atomic(Machine *machine, uint64_t warp) {
    History *history = &machine->history;
    history->atomics = with_room(machine, history->atomics, &history->atomic_capacity, history->atomic_count,
                                 sizeof *history->atomics);
    history->atomics[history->atomic_count++] = warp;
    int64_t *first = &machine->launch->first_atomics[machine->program->serial - 1];
    if (!*first) *first = history->atomic_count;
}

/* Whether the current warp may perform its atomic now. A rerun keeps the first run's order of atomics, even if another
   branch has shifted the turns. Otherwise a sum of floats, for one, would differ for no other cause. */
bool admits_atomic(Machine *machine) {
    History *history = &machine->history;
    const Launch *launch = machine->launch;
    const uint64_t warp = launch->programs[machine->program->serial - 1] * MAX_WARPS + machine->warp->number;
    if (launch->rerun.kind == RERUN_NONE) {
        remember_atomic(machine, warp);
        return true;
    }
    /* If nothing moves, the atomic whose turn it is has been skipped in this run. */
    if (launch->counts.instructions - machine->progress_step > launch->max_steps / 2)
        history->next_atomic = history->atomic_count;
    if (launch->rerun.kind == RERUN_REVERSED || history->next_atomic == history->atomic_count) return true;
    if (history->atomics[history->next_atomic] != warp) return false;
    history->next_atomic++;
    machine->progress_step = launch->counts.instructions;
    return true;
}

/* Put global memory back as it was before the first run. */
void rewind_memory(History *history) {
    for (size_t slot = 0; slot < history->capacity; slot++) {
        WrittenPage *page = history->pages[slot];
        for (int at = 0; page && at < PAGE_BYTES; at++) {
            if (!page->is_written[at]) continue;
            page->result[at] = page->start[at];
            page->start[at] = page->initial[at];
        }
    }
    history->next_atomic = 0;
}

/* Poison the whole element that a byte of the results belongs to. */
static void poison_result(Launch *launch, WrittenPage *page, int at) {
    const Region *region = widest_region(launch, page->start + at);
    if (!region) return;
    const int width = bits_of(region->type) / 8, first = at / width * width;
    bool was_poison = true;
    for (int each = first; each < first + width; each++) {
        was_poison &= page->result[each] == poison_byte(page->start + each);
        if (page->is_written[each]) page->result[each] = page->start[each] = poison_byte(page->start + each);
    }
    launch->has_poisoned_bool |= region->is_bool && !was_poison;
}

int machine_restore(Machine *machine) {
    Launch *launch = machine->launch;
    const bool poisons = launch->rerun.poisons && launch->has_read_poison;
    bool differed = false;
    for (size_t slot = 0; slot < machine->history.capacity; slot++) {
        WrittenPage *page = machine->history.pages[slot];
        for (int at = 0; page && at < PAGE_BYTES; at++) {
            if (!page->is_written[at] || page->start[at] == page->result[at]) continue;
            differed = true;
            if (poisons) poison_result(launch, page, at);
            page->start[at] = page->result[at];
        }
    }
    return differed;
}

void free_history(History *history) {
    for (size_t at = 0; at < history->capacity; at++) free(history->pages[at]);
    free(history->pages);
    free(history->atomics);
}
