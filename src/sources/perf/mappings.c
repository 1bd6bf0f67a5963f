#include "sources/perf/mappings.h"

#include <signal.h>

#include "base/clock.h"
#include "base/map.h"

/* A process's mappings from one time on. They are listed newest first. */
struct version {
    struct kymo_space *space;
    uint64_t from_ns;
    uint64_t exit_ns; /* of the main thread, or 0 */
    uint64_t losses;  /* how many had happened when it was last known to be right */
    struct version *older;
};

struct kymo_mappings {
    struct kymo_image_cache *cache;
    struct kymo_catalog *catalog;
    struct kymo_map processes; /* the newest version, by pid */
    struct kymo_map untidy;    /* the pids that have old versions or have exited */
    struct kymo_space *empty;
    uint64_t losses;
    size_t count;
    bool by_inode;
};

struct kymo_mappings *kymo_mappings_create(struct kymo_image_cache *cache,
                                           struct kymo_catalog *catalog)
{
    KYMO_AUTO_FREE struct kymo_mappings *mappings = calloc(1, sizeof(*mappings));
    if (!mappings)
        return NULL;
    mappings->cache = cache;
    mappings->catalog = catalog;
    mappings->empty = kymo_space_create(cache, 0, geteuid());
    return mappings->empty ? KYMO_TAKE_PTR(mappings) : NULL;
}

static void destroy_versions(struct kymo_mappings *mappings, struct version *version)
{
    for (struct version *older; version; version = older) {
        older = version->older;
        kymo_space_destroy(version->space);
        free(version);
        mappings->count--;
    }
}

void kymo_mappings_destroy(struct kymo_mappings *mappings)
{
    if (!mappings)
        return;
    KYMO_MAP_FOREACH(entry, &mappings->processes)
        destroy_versions(mappings, entry->pointer);
    kymo_map_deinit(&mappings->processes);
    kymo_map_deinit(&mappings->untidy);
    kymo_space_destroy(mappings->empty);
    free(mappings);
}

void kymo_mappings_check_inodes(struct kymo_mappings *mappings)
{
    mappings->by_inode = true;
}

size_t kymo_mappings_count(const struct kymo_mappings *mappings)
{
    return mappings->count;
}

static struct version *newest(struct kymo_mappings *mappings, pid_t pid)
{
    return kymo_map_get(&mappings->processes, (uint64_t)pid);
}

/* If this fails, a thorough prune still finds the process. */
static void mark_untidy(struct kymo_mappings *mappings, pid_t pid)
{
    kymo_map_put_number(&mappings->untidy, (uint64_t)pid, 1);
}

/* Takes `space`, which may be NULL. Out of memory, the process is forgotten, never left wrong. */
static struct version *add_version(struct kymo_mappings *mappings, pid_t pid, uint64_t from_ns,
                                   struct kymo_space *space, uint64_t losses)
{
    struct version *older = newest(mappings, pid);
    struct version *version = space ? malloc(sizeof(*version)) : NULL;
    if (!version || !kymo_map_put(&mappings->processes, (uint64_t)pid, version)) {
        destroy_versions(mappings, kymo_map_remove(&mappings->processes, (uint64_t)pid));
        kymo_space_destroy(space);
        free(version);
        return NULL;
    }
    *version =
        (struct version){ .space = space, .from_ns = from_ns, .losses = losses, .older = older };
    mappings->count++;
    if (older)
        mark_untidy(mappings, pid);
    return version;
}

static struct kymo_space *new_space(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns)
{
    if (!mappings->catalog)
        return kymo_space_create(mappings->cache, 0, geteuid());
    struct kymo_process *process = kymo_catalog_process(mappings->catalog, pid, time_ns);
    return process ? kymo_space_create(mappings->cache, pid, process->user) : NULL;
}

static struct kymo_space *copy_space(struct kymo_mappings *mappings, const struct version *version,
                                     pid_t pid)
{
    return kymo_space_fork(version->space, mappings->catalog ? pid : 0);
}

/* The newest version, brought up to date from /proc if records of it were never seen or lost. */
static struct version *current(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns)
{
    struct version *version = newest(mappings, pid);
    if (version && version->losses == mappings->losses)
        return version;
    if (!version)
        version = add_version(mappings, pid, 0, new_space(mappings, pid, time_ns), 0);
    if (!version)
        return NULL;
    version->losses = mappings->losses;
    if (mappings->catalog)
        kymo_error_destroy(kymo_space_load(version->space)); /* it may be gone or off limits */
    return version;
}

static void apply_fork(struct kymo_mappings *mappings, const struct kymo_perf_record *record)
{
    struct version *parent =
        record->other.pid > 0 ? current(mappings, record->other.pid, record->time_ns) : NULL;
    struct kymo_space *space = parent ? copy_space(mappings, parent, record->pid)
                                      : new_space(mappings, record->pid, record->time_ns);
    add_version(mappings, record->pid, record->time_ns, space, mappings->losses);
}

static void apply_exec(struct kymo_mappings *mappings, const struct kymo_perf_record *record)
{
    struct version *before = newest(mappings, record->pid);
    struct kymo_space *space = before ? copy_space(mappings, before, record->pid)
                                      : new_space(mappings, record->pid, record->time_ns);
    if (space)
        kymo_space_exec(space);
    add_version(mappings, record->pid, record->time_ns, space, mappings->losses);
}

/* A JIT maps its own memory again and again, which changes no name. */
static bool replaces_code(const struct kymo_space *space, const struct kymo_perf_mmap *mmap)
{
    size_t count;
    const struct kymo_mapping *mapping = kymo_space_mappings(space, &count);
    for (size_t i = 0; i < count && mapping[i].start < mmap->start + mmap->size; i++)
        if (mapping[i].end > mmap->start && (mapping[i].binary || mmap->inode))
            return true;
    return false;
}

static void apply_mmap(struct kymo_mappings *mappings, const struct kymo_perf_record *record)
{
    const struct kymo_perf_mmap *mmap = &record->mmap;
    struct version *version = current(mappings, record->pid, record->time_ns);
    if (version && replaces_code(version->space, mmap))
        version = add_version(mappings, record->pid, record->time_ns,
                              copy_space(mappings, version, record->pid), version->losses);
    struct kymo_mapping_report report = {
        .start = mmap->start,
        .size = mmap->size,
        .offset = mmap->offset,
        .path = mmap->path,
        .device = mmap->device,
        .inode = mmap->inode,
        .generation = mmap->inode_generation,
        .build_id.size = (uint8_t)kymo_cursor_left(&mmap->build_id),
        .time_ns = record->time_ns,
        .by_inode = mappings->by_inode,
    };
    if (report.build_id.size)
        memcpy(report.build_id.bytes, mmap->build_id.at, report.build_id.size);
    if (version && !kymo_space_map(version->space, &report))
        kymo_space_exec(version->space); /* no names are better than those of the old mapping */
}

static void apply_exit(struct kymo_mappings *mappings, const struct kymo_perf_record *record)
{
    struct version *version = newest(mappings, record->pid);
    if (version) {
        version->exit_ns = record->time_ns;
        mark_untidy(mappings, record->pid);
    }
}

void kymo_mappings_apply(struct kymo_mappings *mappings, const struct kymo_perf_record *record)
{
    uint32_t type = record->type;
    if (type == PERF_RECORD_LOST)
        mappings->losses++;
    else if (record->pid <= 0)
        return; /* the kernel, or a process outside this pid namespace */
    else if ((type == PERF_RECORD_MMAP || type == PERF_RECORD_MMAP2) && record->mmap.executable)
        apply_mmap(mappings, record);
    else if (type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC)
        apply_exec(mappings, record);
    else if (type == PERF_RECORD_FORK && record->pid != record->other.pid)
        apply_fork(mappings, record);
    else if (type == PERF_RECORD_EXIT && record->pid == record->tid)
        apply_exit(mappings, record);
}

struct kymo_space *kymo_mappings_space(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns)
{
    struct version *version = pid > 0 ? current(mappings, pid, time_ns) : NULL;
    while (version && version->from_ns > time_ns)
        version = version->older;
    return version ? version->space : mappings->empty;
}

struct pruning {
    struct kymo_mappings *mappings;
    uint64_t horizon_ns;
};

/* Threads can outlive the main one, so its exit alone does not end a process. */
static bool is_gone(const struct kymo_mappings *mappings, pid_t pid)
{
    return mappings->catalog && kill(pid, 0) != 0 && errno == ESRCH;
}

/* Returns whether nothing is left to tidy. */
static bool tidy(struct kymo_map_entry *entry, void *context)
{
    const struct pruning *pruning = context;
    struct kymo_mappings *mappings = pruning->mappings;
    struct version *first = newest(mappings, (pid_t)entry->key), *last = first;
    if (!first)
        return true;
    if (first->exit_ns && first->exit_ns < pruning->horizon_ns &&
        is_gone(mappings, (pid_t)entry->key)) {
        destroy_versions(mappings, kymo_map_remove(&mappings->processes, entry->key));
        return true;
    }
    while (last->older && last->from_ns > pruning->horizon_ns)
        last = last->older;
    destroy_versions(mappings, KYMO_TAKE_PTR(last->older));
    return !first->older && first->exit_ns < pruning->horizon_ns;
}

void kymo_mappings_prune(struct kymo_mappings *mappings, uint64_t horizon_ns, bool thorough)
{
    struct pruning pruning = { mappings, horizon_ns };
    kymo_map_remove_if(&mappings->untidy, tidy, &pruning);
    if (!thorough)
        return;
    KYMO_MAP_FOREACH(entry, &mappings->processes) {
        struct version *version = entry->pointer;
        if (!is_gone(mappings, (pid_t)entry->key))
            continue;
        if (!version->exit_ns)
            version->exit_ns = kymo_clock_now();
        mark_untidy(mappings, (pid_t)entry->key);
    }
}
