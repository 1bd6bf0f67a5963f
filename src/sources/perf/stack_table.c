#include "sources/perf/stack_table.h"

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "base/map.h"
#include "base/units.h"

#define CHUNK_SIZE (32 * KYMO_KIB)
#define MAX_NAME_SIZE ((size_t)4096)

/* Memory that is handed out in pieces and never moves. */
struct chunk {
    struct chunk *previous;
    alignas(void *) uint8_t bytes[];
};

struct module {
    struct kymo_stack_module public;
    struct kymo_map by_place, by_function; /* frames */
};

struct kymo_stack_table {
    atomic_uint references;
    struct kymo_stack_table_identity identity;
    struct chunk *chunk;
    size_t room, bytes, bytes_taken;
    uint32_t last_module, last_frame, last_stack;

    /* Only adding needs these, so they go when the table is replaced. */
    struct kymo_map modules; /* by the binary's serial */
    struct kymo_map stacks;  /* by hash; equal hashes take consecutive keys */
    size_t places;
    bool has_jit;
    struct kymo_buffer name;
};

/* Stand-ins for frames that have no binary. No real one has their serials. */
static const struct kymo_binary unmapped = { KYMO_BINARY_MISSING, 0, "[unknown]", { 0 } };
static const struct kymo_binary markers = { KYMO_BINARY_MISSING, UINT64_MAX, "[kymo]", { 0 } };

struct kymo_stack_table *kymo_stack_table_create(void)
{
    static atomic_uint_fast64_t last_serial;
    struct kymo_stack_table *table = calloc(1, sizeof(*table));
    if (table) {
        table->references = 1;
        table->identity.lineage = table->identity.serial = ++last_serial;
    }
    return table;
}

struct kymo_stack_table_identity kymo_stack_table_identity(const struct kymo_stack_table *table)
{
    return table->identity;
}

struct kymo_stack_table *kymo_stack_table_ref(struct kymo_stack_table *table)
{
    atomic_fetch_add_explicit(&table->references, 1, memory_order_relaxed);
    return table;
}

static void drop_indexes(struct kymo_stack_table *table)
{
    KYMO_MAP_FOREACH(entry, &table->modules) {
        struct module *module = entry->pointer;
        kymo_map_deinit(&module->by_place);
        kymo_map_deinit(&module->by_function);
    }
    kymo_map_deinit(&table->modules);
    kymo_map_deinit(&table->stacks);
    kymo_buffer_deinit(&table->name);
}

void kymo_stack_table_unref(struct kymo_stack_table *table)
{
    /* Pairs with itself: the last holder sees every other holder's reads finished. */
    if (!table || atomic_fetch_sub_explicit(&table->references, 1, memory_order_acq_rel) != 1)
        return;
    drop_indexes(table);
    for (struct chunk *chunk = table->chunk, *previous; chunk; chunk = previous) {
        previous = chunk->previous;
        free(chunk);
    }
    free(table);
}

static void *allocate(struct kymo_stack_table *table, size_t size)
{
    size = (size + sizeof(void *) - 1) / sizeof(void *) * sizeof(void *);
    assert(size <= CHUNK_SIZE);
    if (size > table->room) {
        struct chunk *chunk = malloc(sizeof(*chunk) + CHUNK_SIZE);
        if (!chunk)
            return NULL;
        chunk->previous = table->chunk;
        table->chunk = chunk;
        table->bytes += table->room;
        table->room = CHUNK_SIZE;
    }
    table->room -= size;
    table->bytes += size;
    return table->chunk->bytes + table->room;
}

static const char *copy_text(struct kymo_stack_table *table, const char *text)
{
    size_t size = strnlen(text, MAX_NAME_SIZE);
    char *copy = allocate(table, size + 1);
    if (copy)
        *(char *)mempcpy(copy, text, size) = '\0';
    return copy;
}

static struct module *find_module(struct kymo_stack_table *table, const struct kymo_binary *binary)
{
    struct module *module = kymo_map_get(&table->modules, binary->serial);
    if (module)
        return module;
    const char *path = copy_text(table, binary->path);
    module = path ? allocate(table, sizeof(*module)) : NULL;
    if (!module)
        return NULL;
    *module =
        (struct module){ .public = { ++table->last_module, binary->kind, binary->build_id, path } };
    table->has_jit |= binary->kind == KYMO_BINARY_JIT;
    return kymo_map_put(&table->modules, binary->serial, module) ? module : NULL;
}

static struct kymo_stack_frame *find_function(struct kymo_stack_table *table, struct module *module,
                                              uint64_t address, const char *name)
{
    struct kymo_stack_frame *frame = kymo_map_get(&module->by_function, address);
    /* A JIT puts new functions where old ones were. */
    if (frame && (name && frame->name ? strncmp(name, frame->name, MAX_NAME_SIZE) == 0
                                      : name == frame->name))
        return frame;
    const char *copy = name ? copy_text(table, name) : NULL;
    frame = name && !copy ? NULL : allocate(table, sizeof(*frame));
    if (!frame)
        return NULL;
    *frame = (struct kymo_stack_frame){ ++table->last_frame, &module->public, address, copy };
    return kymo_map_put(&module->by_function, address, frame) ? frame : NULL;
}

static const struct kymo_stack_frame *name_place(struct kymo_stack_table *table,
                                                 struct module *module, struct kymo_frame place)
{
    uint64_t start = 0;
    bool named =
        place.binary && kymo_binary_symbol(place.binary, place.address, &table->name, &start);
    struct kymo_stack_frame *frame =
        named ? find_function(table, module, start, kymo_buffer_text(&table->name))
              : find_function(table, module, place.address, NULL);
    table->places += frame && kymo_map_put(&module->by_place, place.address, frame);
    return frame;
}

static const struct kymo_stack_frame *find_marker(struct kymo_stack_table *table,
                                                  enum kymo_stack_end end)
{
    struct module *module = find_module(table, &markers);
    const char *name = end == KYMO_STACK_CUT ? KYMO_STACK_CUT_NAME : KYMO_STACK_BROKEN_NAME;
    return module ? find_function(table, module, end, name) : NULL;
}

static const struct kymo_stack *find_stack(struct kymo_stack_table *table,
                                           const struct kymo_stack_frame **frames, uint32_t depth)
{
    size_t size = depth * sizeof(void *);
    uint64_t key = kymo_hash_bytes(frames, size);
    struct kymo_stack *stack;
    for (; (stack = kymo_map_get(&table->stacks, key)); key++)
        if (stack->depth == depth && memcmp(stack->frames, frames, size) == 0)
            return stack;
    stack = allocate(table, sizeof(*stack) + size);
    if (!stack)
        return NULL;
    stack->id = ++table->last_stack;
    stack->depth = depth;
    memcpy(stack->frames, frames, size);
    return kymo_map_put(&table->stacks, key, stack) ? stack : NULL;
}

const struct kymo_stack *kymo_stack_table_add(struct kymo_stack_table *table,
                                              const struct kymo_frame *frames, size_t count,
                                              enum kymo_stack_end end)
{
    assert(count < KYMO_STACK_MAX_DEPTH);
    const struct kymo_stack_frame *named[KYMO_STACK_MAX_DEPTH];
    uint32_t depth = 0;
    if (end != KYMO_STACK_COMPLETE && !(named[depth++] = find_marker(table, end)))
        return NULL;

    struct module *module = NULL;
    for (size_t i = count; i-- > 0;) {
        if (!module || frames[i].binary != frames[i + 1].binary)
            module = find_module(table, frames[i].binary ? frames[i].binary : &unmapped);
        if (!module)
            return NULL;
        const struct kymo_stack_frame *frame = kymo_map_get(&module->by_place, frames[i].address);
        if (!frame && !(frame = name_place(table, module, frames[i])))
            return NULL;
        named[depth++] = frame;
    }
    return find_stack(table, named, depth);
}

size_t kymo_stack_table_take_growth(struct kymo_stack_table *table)
{
    size_t growth = table->bytes - table->bytes_taken;
    table->bytes_taken = table->bytes;
    return growth;
}

static void forget_jit_places(struct kymo_stack_table *table)
{
    KYMO_MAP_FOREACH(entry, &table->modules) {
        struct module *module = entry->pointer;
        if (module->public.kind == KYMO_BINARY_JIT) {
            table->places -= module->by_place.count;
            kymo_map_deinit(&module->by_place);
        }
    }
}

bool kymo_stack_table_exceeds(const struct kymo_stack_table *table, size_t limit)
{
    /* A map is between a quarter and half full. */
    size_t entries = table->places + table->last_frame + table->last_stack;
    return table->bytes + entries * 3 * sizeof(struct kymo_map_entry) > limit;
}

void kymo_stack_table_renew(struct kymo_stack_table **table, size_t limit)
{
    struct kymo_stack_table *old = *table;
    struct kymo_stack_table *fresh =
        kymo_stack_table_exceeds(old, limit) ? kymo_stack_table_create() : NULL;
    if (!fresh) {
        if (old->has_jit)
            forget_jit_places(old);
        return;
    }
    fresh->identity.lineage = old->identity.lineage;
    drop_indexes(old);
    kymo_stack_table_unref(old);
    *table = fresh;
}
