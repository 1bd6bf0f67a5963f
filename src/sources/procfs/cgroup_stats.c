#include "sources/procfs/cgroup_stats.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include "base/cgroup.h"

#define THROTTLING_LASTS_NS (2 * KYMO_SECOND)

struct cgroup {
    char *name;
    int folder, cpu_stat, memory; /* the last is -1 without its controller */
    uint64_t parent_key;
    bool has_members, has_quota, is_new;
    uint64_t memory_limit, written_limit;
    uint64_t usage_ns, throttled_ns, throttled_periods, memory_bytes, rose_ns;
};

static void free_cgroup(struct cgroup *cgroup)
{
    kymo_close_fd(&cgroup->folder);
    kymo_close_fd(&cgroup->cpu_stat);
    kymo_close_fd(&cgroup->memory);
    free(cgroup->name);
    free(cgroup);
}

void kymo_cgroup_stats_deinit(struct kymo_cgroup_stats *stats)
{
    KYMO_MAP_FOREACH(slot, &stats->cgroups)
        free_cgroup(slot->pointer);
    kymo_map_deinit(&stats->cgroups);
    kymo_buffer_deinit(&stats->text);
}

static uint64_t key_of(const char *name)
{
    return kymo_hash_bytes(name, strlen(name)) | 1;
}

/* The first number in a file of limits; 0 for "max" or if there is no such file. */
static uint64_t read_limit(struct kymo_cgroup_stats *stats, int folder, const char *file)
{
    KYMO_AUTO_CLOSE int fd = openat(folder, file, O_RDONLY | O_CLOEXEC);
    return strtoull(kymo_reread(fd, &stats->text), NULL, 10);
}

/* Limits and controllers can be set at any time. */
static void read_limits(struct kymo_cgroup_stats *stats, struct cgroup *cgroup)
{
    cgroup->has_quota = read_limit(stats, cgroup->folder, "cpu.max");
    cgroup->memory_limit = read_limit(stats, cgroup->folder, "memory.max");
    if (cgroup->memory < 0)
        cgroup->memory = openat(cgroup->folder, "memory.current", O_RDONLY | O_CLOEXEC);
}

static struct cgroup *add_one(struct kymo_cgroup_stats *stats, const char *name)
{
    struct cgroup *cgroup = kymo_map_get(&stats->cgroups, key_of(name));
    if (cgroup || stats->cgroups.count == KYMO_CGROUP_LIMIT)
        return cgroup;
    KYMO_AUTO_FREE char *folder = kymo_cgroup_folder(name);
    cgroup = malloc(sizeof(*cgroup));
    if (!cgroup)
        return NULL;
    *cgroup = (struct cgroup){ strdup(name), .memory = -1, .is_new = true };
    cgroup->folder = folder ? open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    cgroup->cpu_stat = openat(cgroup->folder, "cpu.stat", O_RDONLY | O_CLOEXEC);
    if (!cgroup->name || !kymo_map_put(&stats->cgroups, key_of(name), cgroup)) {
        free_cgroup(cgroup);
        return NULL;
    }
    read_limits(stats, cgroup);
    return cgroup;
}

uint64_t kymo_cgroup_stats_add(struct kymo_cgroup_stats *stats, const char *name)
{
    struct cgroup *cgroup = add_one(stats, name);
    if (!cgroup)
        return 0;
    cgroup->has_members = true;

    char above[PATH_MAX];
    snprintf(above, sizeof(above), "%s", name);
    for (char *slash; cgroup && !cgroup->parent_key && (slash = strrchr(above, '/')) && slash[1];) {
        slash[slash == above] = '\0';
        cgroup->parent_key = key_of(above);
        cgroup = add_one(stats, above);
    }
    return key_of(name);
}

void kymo_cgroup_stats_add_member(const struct kymo_cgroup_stats *stats, uint64_t key,
                                  uint64_t process_uuid, struct kymo_samples *samples)
{
    for (const struct cgroup *cgroup; (cgroup = kymo_map_get(&stats->cgroups, key));
         key = cgroup->parent_key)
        if (cgroup->has_quota)
            kymo_samples_add_member(samples, process_uuid, cgroup->name);
}

struct poll {
    struct kymo_cgroup_stats *stats;
    struct kymo_samples *samples;
    bool quotas_only;
};

static void put(const struct poll *poll, const struct cgroup *cgroup, const char *name,
                unsigned unit, uint64_t *last, uint64_t value)
{
    if (kymo_samples_want(poll->samples, last, value) || cgroup->is_new)
        kymo_samples_add(poll->samples, &(struct kymo_counter){ 0, cgroup->name, name, unit },
                         value);
}

static void poll_throttling(const struct poll *poll, struct cgroup *cgroup, const char *cpu_stat)
{
    uint64_t value;
    if (kymo_keyed_number(cpu_stat, "throttled_usec ", &value)) {
        value *= KYMO_MICROSECOND;
        if (value != cgroup->throttled_ns)
            cgroup->rose_ns = poll->samples->time_ns;
        /* Always written, since a flat stretch tells when the cgroup was not throttled. */
        cgroup->throttled_ns = ~value;
        put(poll, cgroup, "cgroup.cpu.throttled_ns", PB_UNIT_NS, &cgroup->throttled_ns, value);
    }
    if (kymo_keyed_number(cpu_stat, "nr_throttled ", &value))
        put(poll, cgroup, "cgroup.cpu.throttled_periods", PB_UNIT_COUNT, &cgroup->throttled_periods,
            value);
    if (cgroup->is_new || poll->samples->time_ns < cgroup->rose_ns + THROTTLING_LASTS_NS)
        poll->stats->throttling = true;
}

/* False once the cgroup has been removed. */
static bool poll_one(const struct poll *poll, struct cgroup *cgroup)
{
    struct kymo_buffer *text = &poll->stats->text;
    if (poll->samples->keyframe)
        read_limits(poll->stats, cgroup);
    /* The machine's root sets no limits, and has nothing that /proc lacks. */
    bool is_root = cgroup->memory < 0 && strcmp(cgroup->name, "/") == 0;
    bool wanted = cgroup->has_quota ||
                  (!poll->quotas_only && !is_root && (cgroup->has_members || cgroup->memory_limit));
    if (!wanted && !poll->samples->keyframe)
        return true;

    uint64_t value;
    const char *cpu_stat = kymo_reread(cgroup->cpu_stat, text);
    if (!wanted || !kymo_keyed_number(cpu_stat, "usage_usec ", &value))
        return *cpu_stat || cgroup->folder < 0;
    put(poll, cgroup, "cgroup.cpu.usage_ns", PB_UNIT_NS, &cgroup->usage_ns,
        value * KYMO_MICROSECOND);
    if (cgroup->has_quota)
        poll_throttling(poll, cgroup, cpu_stat);

    if (cgroup->memory >= 0 && !poll->quotas_only) {
        put(poll, cgroup, "cgroup.memory.current", PB_UNIT_BYTES, &cgroup->memory_bytes,
            strtoull(kymo_reread(cgroup->memory, text), NULL, 10));
        if (cgroup->memory_limit)
            put(poll, cgroup, "cgroup.memory.max", PB_UNIT_BYTES, &cgroup->written_limit,
                cgroup->memory_limit);
    }
    cgroup->is_new = false;
    return true;
}

void kymo_cgroup_stats_poll(struct kymo_cgroup_stats *stats, bool quotas_only,
                            struct kymo_samples *samples)
{
    struct poll poll = { stats, samples, quotas_only };
    stats->throttling = false;
    uint64_t removed[KYMO_CGROUP_LIMIT];
    size_t count = 0;
    KYMO_MAP_FOREACH(slot, &stats->cgroups)
        if (!poll_one(&poll, slot->pointer))
            removed[count++] = slot->key;
    while (count--)
        free_cgroup(kymo_map_remove(&stats->cgroups, removed[count]));
}
