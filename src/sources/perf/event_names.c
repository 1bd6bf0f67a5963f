/* The half of event.h that turns names into attributes. */
#include <glob.h>
#include <stdio.h>

#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "sources/ftrace/tracefs.h"
#include "sources/perf/event.h"
#include "sources/perf/family.h"

#define SOFTWARE(name) PERF_TYPE_SOFTWARE, PERF_COUNT_SW_##name
#define HARDWARE(name) PERF_TYPE_HARDWARE, PERF_COUNT_HW_##name
#define CACHE(cache, operation, result)                                                         \
    PERF_TYPE_HW_CACHE, PERF_COUNT_HW_CACHE_##cache | PERF_COUNT_HW_CACHE_OP_##operation << 8 | \
                            PERF_COUNT_HW_CACHE_RESULT_##result << 16

static const struct {
    const char *name;
    uint32_t type;
    uint64_t config;
} known[] = {
    { "cpu-clock", SOFTWARE(CPU_CLOCK) },
    { "task-clock", SOFTWARE(TASK_CLOCK) },
    { "page-faults", SOFTWARE(PAGE_FAULTS) },
    { "faults", SOFTWARE(PAGE_FAULTS) },
    { "minor-faults", SOFTWARE(PAGE_FAULTS_MIN) },
    { "major-faults", SOFTWARE(PAGE_FAULTS_MAJ) },
    { "context-switches", SOFTWARE(CONTEXT_SWITCHES) },
    { "cs", SOFTWARE(CONTEXT_SWITCHES) },
    { "cpu-migrations", SOFTWARE(CPU_MIGRATIONS) },
    { "migrations", SOFTWARE(CPU_MIGRATIONS) },
    { "alignment-faults", SOFTWARE(ALIGNMENT_FAULTS) },
    { "emulation-faults", SOFTWARE(EMULATION_FAULTS) },
    { "cycles", HARDWARE(CPU_CYCLES) },
    { "cpu-cycles", HARDWARE(CPU_CYCLES) },
    { "ref-cycles", HARDWARE(REF_CPU_CYCLES) },
    { "bus-cycles", HARDWARE(BUS_CYCLES) },
    { "instructions", HARDWARE(INSTRUCTIONS) },
    { "branches", HARDWARE(BRANCH_INSTRUCTIONS) },
    { "branch-instructions", HARDWARE(BRANCH_INSTRUCTIONS) },
    { "branch-misses", HARDWARE(BRANCH_MISSES) },
    { "cache-references", HARDWARE(CACHE_REFERENCES) },
    { "cache-misses", HARDWARE(CACHE_MISSES) },
    { "stalled-cycles-frontend", HARDWARE(STALLED_CYCLES_FRONTEND) },
    { "stalled-cycles-backend", HARDWARE(STALLED_CYCLES_BACKEND) },
    { "L1-dcache-loads", CACHE(L1D, READ, ACCESS) },
    { "L1-dcache-load-misses", CACHE(L1D, READ, MISS) },
    { "L1-dcache-stores", CACHE(L1D, WRITE, ACCESS) },
    { "L1-icache-load-misses", CACHE(L1I, READ, MISS) },
    { "LLC-loads", CACHE(LL, READ, ACCESS) },
    { "LLC-load-misses", CACHE(LL, READ, MISS) },
    { "LLC-stores", CACHE(LL, WRITE, ACCESS) },
    { "LLC-store-misses", CACHE(LL, WRITE, MISS) },
    { "dTLB-loads", CACHE(DTLB, READ, ACCESS) },
    { "dTLB-load-misses", CACHE(DTLB, READ, MISS) },
    { "iTLB-load-misses", CACHE(ITLB, READ, MISS) },
};

static struct kymo_error *read_number(int dir, const char *path, uint64_t *number)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err = kymo_file_read(dir, path, 64, &text);
    if (!err)
        *number = strtoull(kymo_buffer_text(&text), NULL, 10);
    return err;
}

static struct kymo_error *find_tracepoint(const char *name, struct perf_event_attr *attr)
{
    KYMO_AUTO_CLOSE int root = -1;
    struct kymo_error *err = kymo_tracefs_open(&root);
    if (err)
        return kymo_error_wrap(err, "cannot look up %s", name);

    int group_size = (int)strcspn(name, ":/");
    char path[128];
    snprintf(path, sizeof(path), "events/%.*s/%s/id", group_size, name, name + group_size + 1);
    uint64_t id = 0;
    err = read_number(root, path, &id);
    if (err && err->code == KYMO_ERROR_NOT_FOUND) {
        kymo_error_destroy(err);
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "there is no tracepoint %s; see kymo doctor --events", name);
    }
    attr->type = PERF_TYPE_TRACEPOINT;
    attr->config = id;
    return err;
}

static struct kymo_error *find_event(const char *name, struct perf_event_attr *attr)
{
    struct kymo_nearest nearest = { .wanted = name };
    for (size_t i = 0; i < KYMO_COUNT(known); i++) {
        if (strcmp(name, known[i].name) == 0) {
            attr->type = known[i].type;
            attr->config = known[i].config;
            return NULL;
        }
        kymo_nearest_offer(&nearest, known[i].name);
    }
    size_t digits = name[0] == 'r' ? strspn(name + 1, "0123456789abcdefABCDEF") : 0;
    if (digits && digits <= 16 && !name[digits + 1]) {
        attr->type = PERF_TYPE_RAW;
        attr->config = strtoull(name + 1, NULL, 16);
        return NULL;
    }
    if (strpbrk(name, ":/"))
        return find_tracepoint(name, attr);
    return kymo_error_format(KYMO_ERROR_INVALID, "there is no event \"%s\"; did you mean %s?", name,
                             nearest.best);
}

/* Takes ":u" or ":k" off the end of `name`. */
static void apply_modifier(char *name, struct perf_event_attr *attr)
{
    char *modifier = strrchr(name, ':');
    if (!modifier)
        return;
    attr->exclude_kernel = strcmp(modifier, ":u") == 0;
    attr->exclude_user = strcmp(modifier, ":k") == 0;
    attr->exclude_hv = attr->exclude_kernel || attr->exclude_user;
    if (attr->exclude_hv)
        *modifier = '\0';
}

static struct kymo_error *append(struct kymo_perf_events *events,
                                 const struct kymo_perf_event *event)
{
    if (events->count == KYMO_FAMILY_MAX_EVENTS)
        return kymo_error_format(KYMO_ERROR_LIMIT, "too many events; give at most %d",
                                 KYMO_FAMILY_MAX_EVENTS);
    return KYMO_ARRAY_PUSH(events, *event) ? NULL : kymo_error_no_memory();
}

/* `cpus_path` is FOLDER/PMU/cpus. */
static struct kymo_error *append_for_pmu(struct kymo_perf_events *events,
                                         struct kymo_perf_event event, const char *cpus_path)
{
    struct kymo_error *err = kymo_cpus_read(cpus_path, &event.cpus);
    if (err || !event.cpus.count)
        return err;

    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    const char *end = strrchr(cpus_path, '/');
    const char *pmu = (const char *)memrchr(cpus_path, '/', (size_t)(end - cpus_path)) + 1;
    kymo_buffer_printf(&text, "%.*s/type", (int)(end - cpus_path), cpus_path);
    uint64_t type = 0;
    err = read_number(AT_FDCWD, kymo_buffer_text(&text), &type);
    if (err)
        return err;
    if (event.attr.type == PERF_TYPE_RAW)
        event.attr.type = (uint32_t)type;
    else
        event.attr.config |= type << 32;

    text.size = 0;
    kymo_buffer_printf(&text, "%.*s/%s/", (int)(end - pmu), pmu, event.name);
    snprintf(event.name, sizeof(event.name), "%s", kymo_buffer_text(&text));
    return append(events, &event);
}

/* Only the PMUs of cores have a file named cpus, and there are several only on a hybrid machine. */
static struct kymo_error *append_hardware(struct kymo_perf_events *events,
                                          const struct kymo_perf_event *event,
                                          const char *pmu_folder)
{
    KYMO_AUTO_BUFFER struct kymo_buffer pattern = { 0 };
    kymo_buffer_printf(&pattern, "%s/*/cpus", pmu_folder);
    KYMO_AUTO(globfree) glob_t found = { 0 };
    if (glob(kymo_buffer_text(&pattern), 0, NULL, &found) != 0 || found.gl_pathc < 2)
        return append(events, event);

    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < found.gl_pathc; i++)
        err = append_for_pmu(events, *event, found.gl_pathv[i]);
    return err;
}

static struct kymo_error *append_named(struct kymo_perf_events *events, char *name,
                                       const char *pmu_folder)
{
    struct kymo_perf_event event = { .attr.size = sizeof(event.attr) };
    if (snprintf(event.name, sizeof(event.name), "%s", name) >= (int)sizeof(event.name))
        return kymo_error_format(KYMO_ERROR_INVALID, "there is no event \"%s...\"", event.name);
    apply_modifier(name, &event.attr);
    struct kymo_error *err = find_event(name, &event.attr);
    if (err)
        return err;
    if (event.attr.type == PERF_TYPE_SOFTWARE || event.attr.type == PERF_TYPE_TRACEPOINT)
        return append(events, &event);
    event.attr.exclude_guest = true;
    return append_hardware(events, &event, pmu_folder);
}

struct kymo_error *kymo_perf_events_parse(const char *list, const char *pmu_folder,
                                          struct kymo_perf_events *events)
{
    KYMO_AUTO_FREE char *copy = strdup(list);
    struct kymo_error *err = copy ? NULL : kymo_error_no_memory();
    for (char *rest = copy; !err && rest;)
        err = append_named(events, strsep(&rest, ","), pmu_folder);
    return err;
}

void kymo_perf_event_name(struct kymo_perf_event *event)
{
    const struct perf_event_attr *attr = &event->attr;
    /* On a hybrid CPU, the upper half of a generic event's number is the kind of core. */
    bool is_generic = attr->type == PERF_TYPE_HARDWARE || attr->type == PERF_TYPE_HW_CACHE;
    unsigned long long config = is_generic ? (uint32_t)attr->config : attr->config;
    const char *mode = attr->exclude_user == attr->exclude_kernel ? ""
                       : attr->exclude_user                       ? ":k"
                                                                  : ":u";
    size_t i = 0;
    while (i < KYMO_COUNT(known) && (known[i].type != attr->type || known[i].config != config))
        i++;
    if (i < KYMO_COUNT(known))
        (void)snprintf(event->name, sizeof(event->name), "%s%s", known[i].name, mode);
    else
        (void)snprintf(event->name, sizeof(event->name), "%u/0x%llx%s", attr->type, config, mode);
}
