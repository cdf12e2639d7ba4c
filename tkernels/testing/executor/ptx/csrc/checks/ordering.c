/* Whether an access of one program happens before what another program does now.

   Releases and acquires are *events* in a graph. Each event lies on a *line*, where it follows the line's previous
   event. A program has a line, and so has each location that was released. An event that is no release also follows a
   *source* on another line: a location's event follows a release, and an acquire follows a location's event. An access
   happens before a program if that program's line leads back to a release that came after the access.

   A vector clock for each location would take memory in proportion to programs times locations. The graph grows only by
   a few events for each atomic, and it is searched only when two accesses would otherwise race. */
#include <stdlib.h>

#include "shadow.h"

/* Events are known by their numbers, and 0 stands for none. */
struct Event {
    uint32_t line; /* a program's line has the number of its serial */
    uint32_t previous, source, time;
    uint32_t warp, barrier_time; /* of a release: who made it, and when that program last passed a barrier */
    uint32_t search;             /* the latest search that came by */
};

void start_ordering(Ordering *ordering, const Launch *launch) {
    const bool may_acquire = has_flag(launch, FLAG_ACQUIRE) && has_flag(launch, FLAG_OBSERVED);
    *ordering = (Ordering){.is_needed = may_acquire, .line_count = launch->program_count};
}

void free_ordering(Ordering *ordering) {
    free(ordering->events);
    free(ordering->shortcuts);
    free(ordering->queue);
}

static uint32_t add_event(Machine *machine, Event event) {
    Ordering *ordering = &machine->ordering;
    ordering->events = with_room(machine, ordering->events, &ordering->capacity, ordering->count + 1, sizeof event);
    ordering->events[++ordering->count] = event;
    return ordering->count;
}

/* Shortcuts. For two lines, a hash table holds the event of the first that has the latest source on the second. */

static uint32_t source_line(const Ordering *ordering, uint32_t event) {
    return ordering->events[ordering->events[event].source].line;
}

static uint32_t *shortcut_slot(const Ordering *ordering, uint32_t line, uint32_t other_line) {
    uint64_t key = (uint64_t)line << 32 | other_line;
    for (size_t at = random_bits(&key);; at++) {
        uint32_t *slot = &ordering->shortcuts[at & (ordering->shortcut_capacity - 1)];
        if (!*slot || (ordering->events[*slot].line == line && source_line(ordering, *slot) == other_line)) return slot;
    }
}

static uint32_t shortcut(const Ordering *ordering, uint32_t line, uint32_t other_line) {
    return ordering->shortcuts ? *shortcut_slot(ordering, line, other_line) : 0;
}

static uint32_t *slot_for_event(const Ordering *ordering, uint32_t event) {
    return shortcut_slot(ordering, ordering->events[event].line, source_line(ordering, event));
}

static void grow_shortcuts(Machine *machine, Ordering *ordering) {
    uint32_t *old = ordering->shortcuts;
    const size_t old_capacity = ordering->shortcut_capacity, capacity = old ? 2 * old_capacity : 256;
    ordering->shortcuts = allocated(machine, capacity * sizeof *old);
    ordering->shortcut_capacity = capacity;
    for (size_t at = 0; at < old_capacity; at++)
        if (old[at]) *slot_for_event(ordering, old[at]) = old[at];
    free(old);
}

/* Add an event that has a source, and return it. Return 0 if its line follows that source already. */
static uint32_t add_link(Machine *machine, Event link) {
    Ordering *ordering = &machine->ordering;
    if (2 * ordering->shortcut_count >= ordering->shortcut_capacity) grow_shortcuts(machine, ordering);
    uint32_t *slot = shortcut_slot(ordering, link.line, ordering->events[link.source].line);
    if (*slot && ordering->events[*slot].source >= link.source) return 0;
    ordering->shortcut_count += !*slot;
    return *slot = add_event(machine, link);
}

/* Building the graph */

/* The line that ends at this event, or a new one if there is no event. */
static uint32_t line_of(Ordering *ordering, uint32_t last) {
    return last ? ordering->events[last].line : ++ordering->line_count;
}

/* Make a line, which ends at `*last`, follow a source from now on. */
static void follow(Machine *machine, uint32_t line, uint32_t *last, uint32_t source) {
    const Event link = {.line = line, .previous = *last, .source = source, .time = machine->shadow->time};
    const uint32_t added = add_link(machine, link);
    if (added) *last = added;
}

/* The release of the current instruction, which all its lanes share. */
static uint32_t current_release(Machine *machine) {
    Program *program = machine->program;
    const uint32_t time = machine->shadow->time;
    if (program->last_release && machine->ordering.events[program->last_release].time == time)
        return program->last_release;
    const Event release = {.line = program->serial, .previous = program->last_event, .time = time,
                           .warp = machine->warp->number, .barrier_time = program->barrier_time};
    return program->last_release = program->last_event = add_event(machine, release);
}

static bool has_observed(const Machine *machine, uint32_t released) {
    const Ordering *ordering = &machine->ordering;
    const uint32_t last = machine->program->last_observation;
    return last && shortcut(ordering, ordering->events[last].line, ordering->events[released].line);
}

/* Note a strong read of a location whose latest event is `released`, and return whether it acquires.

   A read whose result is unused waits for nothing, so it could as well have come before the release. It acquires only
   if the program has seen the location by a relaxed read. Those go on a line of their own, for a fence to acquire. */
bool order_read(Machine *machine, const Instruction *instruction, uint32_t released) {
    Program *program = machine->program;
    const bool is_observed = HAS(instruction, OBSERVED);
    const bool acquires = HAS(instruction, ACQUIRE) && (is_observed || (released && has_observed(machine, released)));
    if (!released) return acquires;
    if (acquires && !HAS(instruction, WITHIN_PROGRAM))
        follow(machine, program->serial, &program->last_event, released);
    else if (is_observed)
        follow(machine, line_of(&machine->ordering, program->last_observation), &program->last_observation, released);
    return acquires;
}

/* Note a strong write that changes a cell. If it is no release itself, it passes on the program's latest fence. */
void order_write(Machine *machine, const Instruction *instruction, const Cell *cell) {
    if (!machine->ordering.is_needed) return;
    const bool releases = HAS(instruction, RELEASE) && !HAS(instruction, WITHIN_PROGRAM);
    const uint32_t release = releases ? current_release(machine) : machine->program->last_fence;
    if (!release) return;
    uint32_t *released = &make_past(machine, cell)->released;
    follow(machine, line_of(&machine->ordering, *released), released, release);
}

void order_fence(Machine *machine, const Instruction *instruction) {
    Program *program = machine->program;
    if (!machine->ordering.is_needed || HAS(instruction, WITHIN_PROGRAM)) return;
    if (program->last_observation) follow(machine, program->serial, &program->last_event, program->last_observation);
    program->last_fence = current_release(machine);
}

/* Searching the graph */

/* Whether an event is a release that publishes the access. It publishes another warp's write only after a barrier.
   Reads need none, since Triton repeats a scalar load in warps that then discard it. */
static bool publishes(const Event *event, const Access *access) {
    if (event->source || event->line != access->program || event->time < access->time) return false;
    return !access->is_write || access->time < event->barrier_time || access->warps >> event->warp & 1;
}

static void start_search(Machine *machine, Ordering *ordering) {
    ordering->queue = with_room(machine, ordering->queue, &ordering->queue_capacity, ordering->count, sizeof(uint32_t));
    ordering->queued = 0;
    ordering->searches++;
}

/* Queue an event, unless the search has seen it or it is too early to matter. */
static void visit(Ordering *ordering, uint32_t event, uint32_t earliest) {
    if (!event || ordering->events[event].time < earliest) return;
    if (ordering->events[event].search == ordering->searches) return;
    ordering->events[event].search = ordering->searches;
    ordering->queue[ordering->queued++] = event;
}

/* A release that publishes the access and that the current program follows, or 0. The search is breadth first. */
static uint32_t find_release(Machine *machine, const Access *access) {
    Ordering *ordering = &machine->ordering;
    start_search(machine, ordering);
    visit(ordering, machine->program->last_event, access->time);
    for (size_t at = 0; at < ordering->queued; at++) {
        const Event *event = &ordering->events[ordering->queue[at]];
        if (publishes(event, access)) return ordering->queue[at];
        const uint32_t link = shortcut(ordering, event->line, access->program);
        if (link && ordering->events[link].time <= event->time)
            visit(ordering, ordering->events[link].source, access->time);
        visit(ordering, event->source, access->time);
        visit(ordering, event->previous, access->time);
    }
    return 0;
}

/* Add a shortcut to a release that the current program is known to follow. */
static void remember_release(Machine *machine, uint32_t release) {
    const Program *program = machine->program;
    const uint32_t since = machine->ordering.events[program->last_event].time;
    add_link(machine, (Event){.line = program->serial, .source = release, .time = since});
}

static void remember_all_releases(Machine *machine) {
    Ordering *ordering = &machine->ordering;
    start_search(machine, ordering);
    visit(ordering, machine->program->last_event, 0);
    for (size_t at = 0; at < ordering->queued; at++) {
        const Event event = ordering->events[ordering->queue[at]];
        if (!event.source) remember_release(machine, ordering->queue[at]);
        visit(ordering, event.source, 0);
        visit(ordering, event.previous, 0);
    }
}

/* Whether another program's access happens before what the current program does now. */
bool happens_before(Machine *machine, const Access *access) {
    Ordering *ordering = &machine->ordering;
    Program *program = machine->program;
    if (!program->last_event) return false;
    const uint32_t link = shortcut(ordering, program->serial, access->program);
    if (link && publishes(&ordering->events[ordering->events[link].source], access)) return true;

    const uint32_t release = find_release(machine, access);
    if (!release) return false;
    remember_release(machine, release);
    /* Many long searches would take quadratic time. Once they have cost as much as one pass over the graph, make it. */
    program->events_searched += ordering->queued;
    if (program->events_searched > ordering->count) {
        remember_all_releases(machine);
        program->events_searched = 0;
    }
    return true;
}
