/* Poisons what torch's CPU allocator hands out, by giving that C++ object a copy of its table of virtual methods in
   which two are replaced. allocator_internals.py first checks that the table is laid out as `Methods` is.

   A small allocation is filled. A large one maps a single poisoned file many times, privately, so a page takes memory
   only once it is written. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POISON = 0x7FFD7FFD, LARGE_BYTES = 64 << 20, MAX_LARGE = 1024 };
/* A tile is one mapping of the file. A process may have only so many mappings, so tiles grow with the allocation. */
enum { TILE_UNIT_BYTES = 4 << 20, MAX_TILES = 256 };

/* c10::DataPtr. It starts with the address. The order of the deleter and its argument depends on the C++ library. */
typedef struct {
    uintptr_t words[3], device;
} DataPtr;

typedef void (*Deleter)(void *data);

/* The methods of c10::Allocator. */
typedef struct {
    void *destructors[2];
    DataPtr (*allocate)(void *self, size_t bytes);
    void *is_simple_data_ptr;
    Deleter (*raw_deleter)(void *self);
    void *others[8]; /* `copy_data`, and room for more */
} Methods;

/* An object points at its methods, and its type is recorded just before them. */
typedef struct {
    void *type[2];
    Methods methods;
} Table;

typedef struct {
    _Atomic(void *) start; /* NULL if the entry is free */
    size_t bytes;
} Large;

static Table table;
static const Methods *real;
static Deleter real_deleter;
static Large large[MAX_LARGE];
static atomic_bool is_on;

static void fill(void *memory, size_t bytes) {
    uint32_t *words = memory;
    for (size_t at = 0; at < bytes / 4; at++) words[at] = POISON;
    for (size_t at = bytes / 4 * 4; at < bytes; at++) ((uint8_t *)memory)[at] = (uint8_t)(POISON >> at % 4 * 8);
}

/* The descriptor of a poisoned file in memory, or -1. */
static int poisoned_file(size_t bytes) {
    const int file = memfd_create("tkernels-poison", MFD_CLOEXEC);
    if (file < 0) return -1;
    void *contents = ftruncate(file, bytes) ? MAP_FAILED : mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, file, 0);
    if (contents == MAP_FAILED) {
        close(file);
        return -1;
    }
    fill(contents, bytes);
    munmap(contents, bytes);
    return file;
}

static bool cover_with_tiles(char *start, size_t bytes) {
    const size_t tile_bytes = (bytes / MAX_TILES / TILE_UNIT_BYTES + 1) * TILE_UNIT_BYTES;
    const int file = poisoned_file(tile_bytes), flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (file < 0) return false;
    bool is_mapped = true;
    for (size_t at = 0; is_mapped && at < bytes; at += tile_bytes) {
        const size_t length = bytes - at < tile_bytes ? bytes - at : tile_bytes;
        is_mapped = mmap(start + at, length, PROT_READ | PROT_WRITE, flags, file, 0) != MAP_FAILED;
    }
    close(file);
    return is_mapped;
}

static bool add_large(void *start, size_t bytes) {
    for (Large *entry = large; entry < large + MAX_LARGE; entry++) {
        void *none = NULL;
        if (!atomic_compare_exchange_strong(&entry->start, &none, start)) continue;
        entry->bytes = bytes;
        return true;
    }
    return false;
}

/* Poisoned memory that takes no room yet, or NULL. */
static void *map_large(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (cover_with_tiles(start, bytes) && add_large(start, bytes)) return start;
    munmap(start, bytes);
    return NULL;
}

/* Free memory of either kind. Only that which starts at a page can be large. */
static void release(void *data) {
    const bool may_be_large = data && (uintptr_t)data % 4096 == 0;
    for (Large *entry = large; may_be_large && entry < large + MAX_LARGE; entry++) {
        if (entry->start != data) continue;
        const size_t bytes = entry->bytes;
        entry->start = NULL;
        munmap(data, bytes);
        return;
    }
    real_deleter(data);
}

/* A DataPtr that owns a large allocation. It is modelled on one of torch's own. */
static DataPtr pointer_to_large(void *self, void *start) {
    DataPtr pointer = real->allocate(self, 1);
    const uintptr_t model = pointer.words[0];
    for (uintptr_t *word = pointer.words; word < pointer.words + 3; word++)
        *word = *word == model ? (uintptr_t)start : (uintptr_t)release;
    real_deleter((void *)model);
    return pointer;
}

static DataPtr allocate(void *self, size_t bytes) {
    if (!is_on) return real->allocate(self, bytes);
    void *start = bytes >= LARGE_BYTES ? map_large(bytes) : NULL;
    if (start) return pointer_to_large(self, start);
    const DataPtr pointer = real->allocate(self, bytes);
    fill((void *)pointer.words[0], bytes);
    return pointer;
}

static Deleter raw_deleter(void *self) {
    (void)self;
    return release;
}

#pragma GCC visibility push(default)

/* This is never undone, because large allocations outlive the poisoning. */
void take_over(const Methods **allocator) {
    if (real) return;
    real = *allocator;
    real_deleter = real->raw_deleter(allocator);
    table = *(const Table *)((void *const *)real - 2);
    table.methods.allocate = allocate;
    table.methods.raw_deleter = raw_deleter;
    *allocator = &table.methods;
}

/* Turn the poisoning on or off, and return whether it was on. */
bool set_poisoning(bool on) { return atomic_exchange(&is_on, on); }

#pragma GCC visibility pop
