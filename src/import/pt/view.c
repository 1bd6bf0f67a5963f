#include "import/pt/view.h"

#include <stdio.h>

#include "base/units.h"

/* libipt searches its sections one by one, and has room for 65,535. */
#define SECTIONS_MAX 4096
/* libipt counts a section five times over, for the blocks that it may come to cache. */
#define MEMORY_LIMIT (512 * KYMO_MIB)
#define CACHE_LINE 64

void kymo_pt_view_deinit(struct kymo_pt_view *view)
{
    KYMO_MAP_FOREACH(entry, &view->images)
        pt_image_free(entry->pointer);
    kymo_map_deinit(&view->images);
    pt_iscache_free(view->sections);
    free(view->recent);
    *view = (struct kymo_pt_view){ .failed = view->failed };
}

bool kymo_pt_view_prepare(struct kymo_pt_view *view)
{
    if (view->section_count > SECTIONS_MAX)
        kymo_pt_view_deinit(view);
    if (view->recent || view->failed)
        return !view->failed;
    size_t size = KYMO_PT_RECENT_PLACES * sizeof(*view->recent);
    view->recent = aligned_alloc(CACHE_LINE, size);
    view->sections = pt_iscache_alloc(NULL);
    view->failed = !view->recent || pt_iscache_set_limit(view->sections, MEMORY_LIMIT) < 0;
    if (view->recent)
        memset(view->recent, 0, size);
    return !view->failed;
}

/* Code that cannot be added, such as that past the end of its file, is a gap when it is reached. */
static void add_section(struct kymo_pt_view *view, struct pt_image *image,
                        const struct kymo_pt_mapping *mapping)
{
    int fd = mapping->file ? kymo_pt_file_descriptor(mapping->file) : -1;
    if (fd < 0)
        return;
    char path[32];
    (void)snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    int result = pt_iscache_add_file(view->sections, path, mapping->offset,
                                     mapping->end - mapping->start, mapping->start);
    if (result > 0)
        result = pt_image_add_cached(image, view->sections, result, NULL);
    view->failed |= result == -pte_nomem;
    view->section_count++;
}

struct pt_image *kymo_pt_view_image(struct kymo_pt_view *view, const struct kymo_pt_layout *layout)
{
    struct pt_image *image = kymo_map_get(&view->images, (uintptr_t)layout);
    if (image)
        return image;
    image = pt_image_alloc(NULL);
    if (!image || !kymo_map_put(&view->images, (uintptr_t)layout, image)) {
        pt_image_free(image);
        view->failed = true;
        return NULL;
    }
    KYMO_ARRAY_FOREACH(mapping, &layout->mappings)
        add_section(view, image, mapping);
    return image;
}

/* libipt tells this of a block only once it has cached it, which would make output vary. */
bool kymo_pt_view_is_direct(struct kymo_pt_view *view, int section, uint64_t address)
{
    enum {
        PREFIX_BND = 0xf2,
        JUMP_NEAR = 0xe9,
        JUMP_SHORT = 0xeb
    };
    uint8_t bytes[2] = { 0 };
    pt_iscache_read(view->sections, bytes, sizeof(bytes), section, address);
    uint8_t opcode = bytes[bytes[0] == PREFIX_BND];
    return opcode == JUMP_NEAR || opcode == JUMP_SHORT;
}

void kymo_pt_view_look_up(struct kymo_pt_view *view, const struct kymo_pt_layout *layout,
                          uint64_t address, struct kymo_pt_recent_place *out)
{
    *out = (struct kymo_pt_recent_place){ .address = address, .layout = layout };
    const struct kymo_pt_mapping *mapping = layout ? kymo_pt_layout_find(layout, address) : NULL;
    if (!mapping || !mapping->file)
        return;
    struct kymo_pt_place *place = &out->place;
    view->failed |= !kymo_pt_file_place(mapping->file, address - mapping->bias, place);
    place->before = (uint16_t)KYMO_MIN(place->before, address - mapping->start);
    place->after = (uint16_t)KYMO_MIN(place->after, mapping->end - address);
}
