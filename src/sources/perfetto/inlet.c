#include "sources/perfetto/inlet.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include "base/array.h"

enum {
    PAGE_BYTES_MIN = 4 << 10,
    PAGE_BYTES_MAX = 32 << 10,
    FRAGMENT_BITS = 10,
};

struct chunk_header {
    _Atomic uint32_t id;
    _Atomic uint16_t writer;
    _Atomic uint16_t fragments_and_flags;
};

_Static_assert(sizeof(struct chunk_header) == 8, "the layout is shared");

bool kymo_inlet_shape_is_valid(size_t size, size_t page_size)
{
    return page_size >= PAGE_BYTES_MIN && page_size <= PAGE_BYTES_MAX &&
           !(page_size & (page_size - 1)) && size && size <= KYMO_INLET_BYTES_MAX &&
           size % page_size == 0;
}

bool kymo_inlet_map(struct kymo_inlet *inlet, int *fd, size_t page_size)
{
    size_t size = kymo_pages_file_size(*fd);
    /* Reading a hole in a file of huge pages can raise SIGBUS. */
    struct statfs system;
    if (!kymo_inlet_shape_is_valid(size, page_size) || fstatfs(*fd, &system) < 0 ||
        system.f_type != TMPFS_MAGIC || !kymo_foreign_map(&inlet->memory, *fd, size))
        return false;
    *fd = -1;
    return kymo_pages_init(&inlet->pages, inlet->memory.start, size, page_size);
}

void kymo_inlet_deinit(struct kymo_inlet *inlet)
{
    if (inlet->pages.start)
        close(inlet->memory.fd);
    kymo_foreign_unmap(&inlet->memory);
    kymo_map_deinit(&inlet->routes);
    kymo_map_deinit(&inlet->assemblers);
}

bool kymo_inlet_open_route(struct kymo_inlet *inlet, uint32_t buffer, struct kymo_route *route)
{
    route->holdings = &inlet->holdings;
    return kymo_map_put(&inlet->routes, buffer, route);
}

static bool finish_if_on(struct kymo_map_entry *entry, void *route)
{
    struct kymo_assembler *assembler = entry->pointer;
    if (assembler->route != route)
        return false;
    kymo_assembler_finish(assembler);
    free(assembler);
    return true;
}

void kymo_inlet_close_route(struct kymo_inlet *inlet, uint32_t buffer)
{
    kymo_map_remove_if(&inlet->assemblers, finish_if_on, kymo_map_remove(&inlet->routes, buffer));
}

void kymo_inlet_remove_writer(struct kymo_inlet *inlet, uint32_t writer)
{
    KYMO_AUTO_FREE struct kymo_assembler *assembler = kymo_map_remove(&inlet->assemblers, writer);
    if (assembler)
        kymo_assembler_finish(assembler);
}

/* A writer's first commit may overtake its registration, so either one makes it known. */
static struct kymo_assembler *assembler_for(struct kymo_inlet *inlet, uint32_t writer,
                                            struct kymo_route *route)
{
    struct kymo_assembler *known = kymo_map_get(&inlet->assemblers, writer);
    if (known)
        return known->route == route ? known : NULL;
    if (!writer || inlet->assemblers.count >= KYMO_INLET_WRITERS_MAX)
        return NULL;
    KYMO_AUTO_FREE struct kymo_assembler *assembler = malloc(sizeof(*assembler));
    if (!assembler || !kymo_map_put(&inlet->assemblers, writer, assembler))
        return NULL;
    kymo_assembler_init(assembler, route);
    return KYMO_TAKE_PTR(assembler);
}

void kymo_inlet_add_writer(struct kymo_inlet *inlet, uint32_t writer, uint32_t buffer)
{
    struct kymo_route *route = kymo_map_get(&inlet->routes, buffer);
    if (route)
        assembler_for(inlet, writer, route);
}

/* The payload is not to be read before settle(). A header that is a hole names no writer. */
static struct kymo_chunk_view view_of(struct kymo_inlet *inlet, const struct kymo_chunk *chunk,
                                      bool is_complete)
{
    struct chunk_header *header = (void *)chunk->bytes;
    /* The two halves may lie in different system pages. */
    if (!kymo_foreign_is_filled(&inlet->memory, &header->writer, sizeof(uint32_t)))
        return (struct kymo_chunk_view){ 0 };
    /* Pairs with the SDK's release: the rest of the header, and all fragments but the last. */
    uint16_t word = atomic_load_explicit(&header->fragments_and_flags, memory_order_acquire);
    bool has_id = kymo_foreign_is_filled(&inlet->memory, &header->id, sizeof(header->id));
    return (struct kymo_chunk_view){
        .id = has_id ? atomic_load_explicit(&header->id, memory_order_relaxed) : 0,
        .writer = atomic_load_explicit(&header->writer, memory_order_relaxed),
        .fragments = word & ((1U << FRAGMENT_BITS) - 1),
        .flags = (uint8_t)(word >> FRAGMENT_BITS),
        .is_complete = is_complete,
        .payload = kymo_cursor_over(header + 1, chunk->size - sizeof(*header)),
    };
}

/* The unwritten end of a chunk may be a hole. */
static const struct kymo_chunk_view *settle(struct kymo_inlet *inlet, struct kymo_chunk_view *view,
                                            uint8_t spare[PAGE_BYTES_MAX])
{
    size_t size = kymo_cursor_left(&view->payload);
    view->payload =
        kymo_cursor_over(kymo_foreign_read(&inlet->memory, view->payload.at, size, spare), size);
    return view;
}

static bool move_chunk(struct kymo_inlet *inlet, const Kymo__Pb__Commit__Move *move,
                       struct kymo_route *route)
{
    if (move->page >= inlet->pages.count ||
        !kymo_foreign_page_is_used(&inlet->memory, &inlet->pages, move->page))
        return false;
    uint32_t word = kymo_page_word(&inlet->pages, move->page);
    if (move->chunk >= kymo_word_chunks(word))
        return false;
    struct kymo_chunk chunk = kymo_page_chunk(&inlet->pages, move->page, word, move->chunk);
    if (!kymo_moved(kymo_chunk_begin_read(&inlet->pages, &chunk)))
        return false;

    uint8_t spare[PAGE_BYTES_MAX];
    struct kymo_chunk_view view = view_of(inlet, &chunk, true);
    struct kymo_assembler *assembler = route ? assembler_for(inlet, view.writer, route) : NULL;
    if (assembler)
        kymo_assembler_commit(assembler, settle(inlet, &view, spare));
    else if (route)
        kymo_route_lose(route, view.fragments);
    return kymo_moved(kymo_chunk_end_read(&inlet->pages, &chunk)) && assembler;
}

static void patch_chunk(struct kymo_inlet *inlet, const Kymo__Pb__Commit__Patches *patches)
{
    struct kymo_assembler *assembler = kymo_map_get(&inlet->assemblers, patches->writer);
    if (!assembler)
        return;
    bool applied = true;
    for (size_t i = 0; i < patches->n_patches; i++) {
        const Kymo__Pb__Commit__Patch *patch = patches->patches[i];
        bool done = kymo_assembler_patch(assembler, patches->chunk_id, patch->offset,
                                         kymo_cursor_over(patch->data.data, patch->data.len));
        assembler->route->stats->patches += done;
        assembler->route->stats->patches_failed += !done;
        applied &= done;
    }
    if (!patches->has_more || !applied)
        kymo_assembler_patched(assembler, patches->chunk_id, applied);
}

void kymo_inlet_commit(struct kymo_inlet *inlet, const Kymo__Pb__Commit *commit)
{
    for (size_t i = 0; i < commit->n_moves; i++) {
        struct kymo_route *route = kymo_map_get(&inlet->routes, commit->moves[i]->buffer);
        if (!move_chunk(inlet, commit->moves[i], route) && route)
            route->stats->abi_violations++;
    }
    for (size_t i = 0; i < commit->n_patched; i++)
        patch_chunk(inlet, commit->patched[i]);
}

struct found {
    struct kymo_chunk_view view;
    struct kymo_assembler *assembler;
    uint32_t ahead; /* of the writer's next chunk; this orders ids even where they wrap */
};

static int compare_views(const void *a, const void *b)
{
    const struct found *first = a, *second = b;
    return KYMO_COMPARE(first->ahead, second->ahead);
}

struct findings {
    KYMO_ARRAY(struct found) chunks;
};

static void list_page(struct kymo_inlet *inlet, uint32_t page, struct findings *found)
{
    uint32_t word = kymo_page_word(&inlet->pages, page);
    for (uint32_t index = 0; index < kymo_word_chunks(word); index++) {
        enum kymo_chunk_state state = kymo_word_state(word, index);
        if (state != KYMO_CHUNK_BEING_WRITTEN && state != KYMO_CHUNK_COMPLETE)
            continue;
        struct kymo_chunk chunk = kymo_page_chunk(&inlet->pages, page, word, index);
        struct found item = { .view = view_of(inlet, &chunk, state == KYMO_CHUNK_COMPLETE) };
        item.assembler = kymo_map_get(&inlet->assemblers, item.view.writer);
        if (!item.assembler)
            continue;
        item.ahead = item.view.id - item.assembler->next_chunk;
        if (!KYMO_ARRAY_PUSH(&found->chunks, item))
            break; /* what is missed stays where it is, or shows as a gap */
    }
}

/*
 * Looking at an unused page takes a system call, so this skips those that are not resident. Some
 * are only in swap, but the SDK uses pages from the lowest up, so each of those follows a used one.
 */
static void list_chunks(struct kymo_inlet *inlet, struct findings *found)
{
    unsigned char resident[KYMO_INLET_BYTES_MAX / KYMO_FOREIGN_UNIT];
    bool knows = mincore(inlet->pages.start, kymo_inlet_bytes(inlet), resident) == 0;
    size_t system_page = (size_t)getpagesize();
    bool is_used = true;
    for (size_t page = 0; page < inlet->pages.count; page++) {
        is_used =
            (is_used || !knows || resident[page * inlet->pages.page_size / system_page] & 1) &&
            kymo_foreign_page_is_used(&inlet->memory, &inlet->pages, (uint32_t)page);
        if (is_used)
            list_page(inlet, (uint32_t)page, found);
    }
}

void kymo_inlet_scrape(struct kymo_inlet *inlet, bool producer_is_gone)
{
    struct findings found = { 0 };
    if (inlet->assemblers.count && inlet->pages.start)
        list_chunks(inlet, &found);
    KYMO_ARRAY_SORT(&found.chunks, compare_views);
    uint8_t spare[PAGE_BYTES_MAX];
    KYMO_ARRAY_FOREACH(item, &found.chunks)
        (producer_is_gone ? kymo_assembler_salvage : kymo_assembler_scrape)(
            item->assembler, settle(inlet, &item->view, spare));
    free(found.chunks.items);
}
