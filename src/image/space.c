#include "image/space.h"

#include <sys/sysmacros.h>

#include "base/proc.h"
#include "image/locate.h"
#include "image/symbols.h"

/* Shared by a parent and its children until one of them changes it. */
struct mappings {
    atomic_size_t references;
    KYMO_ARRAY(struct kymo_mapping) sorted;
};

struct kymo_space {
    struct kymo_locator locator;
    struct mappings *mappings; /* NULL while there are none */
    struct kymo_image *jit;    /* made on first use */
};

static void unref_mappings(struct mappings *mappings)
{
    if (!mappings || --mappings->references)
        return;
    KYMO_ARRAY_FOREACH(mapping, &mappings->sorted)
        kymo_binary_unref(mapping->binary);
    free(mappings->sorted.items);
    free(mappings);
}

struct kymo_space *kymo_space_create(struct kymo_image_cache *cache, pid_t pid, uid_t user)
{
    struct kymo_space *space = calloc(1, sizeof(*space));
    if (space)
        space->locator = (struct kymo_locator){ .cache = cache, .pid = pid, .user = user };
    return space;
}

struct kymo_space *kymo_space_fork(const struct kymo_space *parent, pid_t pid)
{
    const struct kymo_locator *locator = &parent->locator;
    struct kymo_space *space =
        kymo_space_create(locator->cache, locator->pid ? pid : 0, locator->user);
    if (!space)
        return NULL;
    space->locator.origin = kymo_origin_ref(locator->origin);
    space->locator.first_seen_ns = locator->first_seen_ns;
    space->mappings = parent->mappings;
    if (space->mappings)
        space->mappings->references++;
    return space;
}

void kymo_space_exec(struct kymo_space *space)
{
    unref_mappings(KYMO_TAKE_PTR(space->mappings));
    kymo_image_unref(KYMO_TAKE_PTR(space->jit));
}

void kymo_space_destroy(struct kymo_space *space)
{
    if (!space)
        return;
    kymo_space_exec(space);
    kymo_origin_unref(space->locator.origin);
    free(space);
}

const struct kymo_mapping *kymo_space_mappings(const struct kymo_space *space, size_t *count)
{
    *count = space->mappings ? space->mappings->sorted.count : 0;
    return space->mappings ? space->mappings->sorted.items : NULL;
}

/* The index of the first mapping that ends after `address`. */
static size_t first_after(const struct kymo_mapping *mappings, size_t count, uint64_t address)
{
    size_t first = 0;
    while (first < count) {
        size_t middle = first + (count - first) / 2;
        if (mappings[middle].end <= address)
            first = middle + 1;
        else
            count = middle;
    }
    return first;
}

const struct kymo_mapping *kymo_space_find(const struct kymo_space *space, uint64_t address)
{
    size_t count;
    const struct kymo_mapping *mappings = kymo_space_mappings(space, &count);
    size_t index = first_after(mappings, count, address);
    return index < count && mappings[index].start <= address ? &mappings[index] : NULL;
}

static struct kymo_image *jit_of(struct kymo_space *space)
{
    if (!space->jit)
        space->jit = kymo_locate_jit(&space->locator);
    return space->jit;
}

struct kymo_frame kymo_space_resolve(struct kymo_space *space, uint64_t address)
{
    const struct kymo_mapping *mapping = kymo_space_find(space, address);
    if (mapping && mapping->binary)
        return (struct kymo_frame){ mapping->binary, address - mapping->bias };
    return (struct kymo_frame){ mapping && jit_of(space) ? &space->jit->binary : NULL, address };
}

/* Gives the space mappings of its own, with room for a split. */
static bool prepare_change(struct kymo_space *space)
{
    if (space->mappings && space->mappings->references == 1)
        return KYMO_ARRAY_RESERVE(&space->mappings->sorted, 2);

    size_t count;
    const struct kymo_mapping *shared = kymo_space_mappings(space, &count);
    struct mappings *own = calloc(1, sizeof(*own));
    if (!own || !(own->sorted.items = calloc(count + 2, sizeof(*shared)))) {
        free(own);
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        own->sorted.items[own->sorted.count++] = shared[i];
        kymo_binary_ref(shared[i].binary);
    }
    own->sorted.capacity = count + 2;
    own->references = 1;
    unref_mappings(space->mappings);
    space->mappings = own;
    return true;
}

static void insert(struct mappings *mappings, struct kymo_mapping added)
{
    struct kymo_mapping *items = mappings->sorted.items, pieces[3];
    size_t count = mappings->sorted.count, piece_count = 0;
    size_t first = first_after(items, count, added.start), end = first;
    while (end < count && items[end].start < added.end)
        end++;

    if (first < end && items[first].start < added.start) {
        pieces[piece_count] = items[first];
        pieces[piece_count++].end = added.start;
    }
    pieces[piece_count++] = added;
    if (first < end && items[end - 1].end > added.end) {
        struct kymo_mapping rest = items[end - 1];
        rest.offset += added.end - rest.start;
        rest.start = added.end;
        pieces[piece_count++] = rest;
    }

    for (size_t i = 0; i < piece_count; i++)
        kymo_binary_ref(pieces[i].binary);
    for (size_t i = first; i < end; i++)
        kymo_binary_unref(items[i].binary);
    memmove(items + first + piece_count, items + end, (count - end) * sizeof(*items));
    memcpy(items + first, pieces, piece_count * sizeof(*items));
    mappings->sorted.count += piece_count - (end - first);
}

static bool has_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool names_a_file(const char *path)
{
    if (path[0] != '/')
        return strcmp(path, "[vdso]") == 0 || strcmp(path, "[vsyscall]") == 0;
    return !has_prefix(path, "//anon") && !has_prefix(path, "/dev/zero") &&
           !has_prefix(path, "/anon_hugepage") && !has_prefix(path, "/SYSV");
}

bool kymo_space_map(struct kymo_space *space, const struct kymo_mapping_report *report)
{
    struct kymo_mapping mapping = { .start = report->start,
                                    .end = report->start + report->size,
                                    .offset = report->offset };
    if (mapping.end <= mapping.start)
        return true;
    if (!space->mappings) {
        /* Its children may be gone before they are seen, and will need its root. */
        kymo_locator_refresh(&space->locator);
        space->locator.first_seen_ns = report->time_ns;
    }
    if (!prepare_change(space))
        return false;

    struct kymo_image *image = NULL;
    if (names_a_file(report->path) && !(image = kymo_locate_file(&space->locator, report)))
        return false;
    /* Some runtimes write their code to a memfd, to map it twice. */
    if (image && (image->layout.segments.count || !has_prefix(report->path, "/memfd:"))) {
        mapping.binary = &image->binary;
        mapping.bias =
            report->start - kymo_layout_address(&image->layout, report->offset, report->size);
    } else if (jit_of(space)) {
        /* Opened early, since a container's /tmp goes when the container does. */
        kymo_close_fd(&(int){ kymo_jit_map_open(space->jit) });
    }
    insert(space->mappings, mapping);
    kymo_image_unref(image);
    return true;
}

/* "START-END r-xp OFFSET MAJOR:MINOR INODE   PATH". False unless it is executable. */
static bool parse_maps_line(const char *line, struct kymo_mapping_report *report)
{
    uint64_t fields[5];
    for (size_t i = 0; i < KYMO_COUNT(fields); i++) {
        if (i == 2 && (strnlen(line, 5) < 5 || line[2] != 'x'))
            return false;
        line += i == 2 ? 5 : 0;
        fields[i] = kymo_parse_hex(&line);
        if (!*line++)
            return false;
    }
    char *end;
    *report = (struct kymo_mapping_report){ .start = fields[0],
                                            .size = fields[1] - fields[0],
                                            .offset = fields[2],
                                            .device = makedev(fields[3], fields[4]),
                                            .inode = strtoull(line, &end, 10) };
    report->path = end + strspn(end, " ");
    return true;
}

/* Once the main thread has exited, /proc shows the process only through another. */
static char *read_maps(struct kymo_locator *locator, struct kymo_buffer *buffer)
{
    char *text = kymo_proc_read_all(locator->pid, 0, "maps", buffer);
    struct kymo_pids threads = { 0 };
    if (text && !*text && kymo_proc_list(locator->pid, &threads)) {
        for (size_t i = 1; i < threads.count && !(text && *text); i++) {
            locator->survivor = threads.items[i];
            text = kymo_proc_read_all(locator->pid, locator->survivor, "maps", buffer);
        }
    }
    free(threads.items);
    return text;
}

struct kymo_error *kymo_space_load(struct kymo_space *space)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    char *rest = read_maps(&space->locator, &text);
    if (!rest)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "/proc does not show the mappings of process %d",
                                 space->locator.pid);
    while (rest) {
        struct kymo_mapping_report report;
        if (parse_maps_line(strsep(&rest, "\n"), &report) && !kymo_space_map(space, &report))
            return kymo_error_no_memory();
    }
    return NULL;
}
