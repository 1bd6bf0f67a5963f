#include "serve/polls.h"

#include <ctype.h>
#include <event2/event.h>

#include "base/hash.h"
#include "sources/procfs/machine_stats.h"
#include "sources/procfs/process_stats.h"

#define PERIOD_MS_MIN 10
#define PROCESSES KYMO_MACHINE_FILES /* one more thing to poll, after the files */

/* In a ring, a process whose size never changes is still shown this often. */
#define KEYFRAME_NS (5 * KYMO_SECOND)

enum {
    PB_SYS_MEMINFO = 1,
    PB_SYS_VMSTAT = 2,
    PB_ENTRY_KEY = 1,
    PB_ENTRY_VALUE = 2,
};

struct poll {
    struct polls *polls;
    uint32_t period_ms; /* 0 if it is not wanted */
    struct event *timer;
    struct kymo_map keys; /* of meminfo and vmstat: Perfetto's numbers, by hash_name() */
};

struct polls {
    struct kymo_source source;
    struct poll all[PROCESSES + 1];
    struct kymo_samples samples;
    struct kymo_buffer text;
    struct kymo_machine_stats machine;
    struct kymo_cgroup_stats cgroups;
    struct kymo_process_stats processes;
    uint64_t keyframe_ns;
};

static struct polls *polls_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct polls, source);
}

/* Ignores case and punctuation, so that "Active(anon)" is "ACTIVE_ANON". */
static uint64_t hash_name(const char *name, size_t length)
{
    char plain[64];
    size_t size = 0;
    for (size_t i = 0; i < length && size < sizeof(plain); i++)
        if (isalnum((unsigned char)name[i]))
            plain[size++] = (char)tolower((unsigned char)name[i]);
    return kymo_hash_bytes(plain, size);
}

static bool add_key(struct poll *poll, const ProtobufCEnumValue *value)
{
    static const char *const misfits[][2] = {
        { "MEMINFO_SLAB_RECLAIMABLE", "SReclaimable" },
        { "MEMINFO_SLAB_UNRECLAIMABLE", "SUnreclaim" },
        { "MEMINFO_COMMITED_AS", "Committed_AS" },
    };
    if (!value || !value->value)
        return true;
    const char *name = strchr(value->name, '_');
    for (size_t i = 0; i < KYMO_COUNT(misfits); i++)
        name = strcmp(value->name, misfits[i][0]) ? name : misfits[i][1];
    return kymo_map_put_number(&poll->keys, hash_name(name, strlen(name)), (uint64_t)value->value);
}

/* A config that names no counter gets all. False when out of memory. */
static bool choose_keys(struct poll *poll, const ProtobufCEnumDescriptor *type, const int *chosen,
                        size_t count)
{
    for (size_t i = 0; i < (count ?: type->n_values); i++)
        if (!add_key(poll, count ? protobuf_c_enum_descriptor_get_value(type, chosen[i])
                                 : &type->values[i]))
            return false;
    return true;
}

static void put_keys(const struct poll *poll, uint32_t field, const char *text)
{
    struct kymo_samples *samples = &poll->polls->samples;
    for (const char *line = text; *line; line = strchrnul(line + 1, '\n')) {
        size_t length = strcspn(line, " ");
        uint64_t key = kymo_map_get_number(&poll->keys, hash_name(line, length));
        if (!key)
            continue;
        size_t entry = kymo_proto_begin(&samples->packets, field);
        kymo_proto_uint(&samples->packets, PB_ENTRY_KEY, key);
        kymo_proto_uint(&samples->packets, PB_ENTRY_VALUE, strtoull(line + length, NULL, 10));
        kymo_proto_end(&samples->packets, entry);
        samples->events++;
    }
}

static void poll_file(struct poll *poll, enum kymo_machine_file file)
{
    struct polls *polls = poll->polls;
    const char *text = kymo_reread(polls->machine.fds[file], &polls->text);
    struct kymo_sample_packet packet = kymo_samples_begin(&polls->samples, PB_PACKET_SYS_STATS);
    if (file == KYMO_MACHINE_MEMINFO || file == KYMO_MACHINE_VMSTAT)
        put_keys(poll, file == KYMO_MACHINE_MEMINFO ? PB_SYS_MEMINFO : PB_SYS_VMSTAT, text);
    else
        kymo_machine_stats_parse(&polls->machine, file, text, &polls->samples);
    kymo_samples_end(&polls->samples, packet);
}

static void on_due(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct poll *poll = context;
    struct polls *polls = poll->polls;
    uint64_t now_ns = polls->samples.time_ns = kymo_clock_now();
    bool is_file = poll != &polls->all[PROCESSES];
    polls->samples.keyframe = is_file || now_ns >= polls->keyframe_ns;
    if (polls->samples.keyframe)
        polls->keyframe_ns = now_ns + KEYFRAME_NS;
    if (is_file)
        poll_file(poll, (enum kymo_machine_file)(poll - polls->all));
    else
        kymo_process_stats_poll(&polls->processes, &polls->samples);
    kymo_samples_publish(&polls->samples, &polls->source);
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct polls *polls = polls_of(source);
    for (struct poll *poll = polls->all; poll <= &polls->all[PROCESSES]; poll++) {
        if (!poll->period_ms)
            continue;
        poll->polls = polls;
        poll->timer = event_new(kymo_recorder_loop(source->recorder), -1, EV_PERSIST, on_due, poll);
        struct timeval period =
            kymo_timeval(KYMO_MAX(poll->period_ms, PERIOD_MS_MIN) * KYMO_MILLISECOND);
        if (!poll->timer || event_add(poll->timer, &period))
            return kymo_error_no_memory();
        on_due(-1, 0, poll);
    }
    return NULL;
}

static void stop(struct kymo_source *source)
{
    for (size_t i = 0; i <= PROCESSES; i++)
        if (polls_of(source)->all[i].timer)
            event_free(KYMO_TAKE_PTR(polls_of(source)->all[i].timer));
}

static void destroy(struct kymo_source *source)
{
    struct polls *polls = polls_of(source);
    stop(source);
    for (size_t i = 0; i <= PROCESSES; i++)
        kymo_map_deinit(&polls->all[i].keys);
    kymo_process_stats_deinit(&polls->processes);
    kymo_cgroup_stats_deinit(&polls->cgroups);
    kymo_machine_stats_deinit(&polls->machine);
    kymo_samples_deinit(&polls->samples);
    kymo_buffer_deinit(&polls->text);
    free(polls);
}

static struct polls *create(struct kymo_recorder *recorder, const struct kymo_source_type *type)
{
    struct polls *polls = calloc(1, sizeof(*polls));
    if (polls) {
        polls->source = (struct kymo_source){ type, .recorder = recorder };
        polls->processes.catalog = kymo_recorder_catalog(recorder);
        polls->processes.cgroups = &polls->cgroups;
        kymo_machine_stats_init(&polls->machine);
    }
    return polls;
}

struct kymo_error *kymo_machine_polls_create(struct kymo_recorder *recorder,
                                             const Kymo__Tc__SysStats *config,
                                             struct kymo_intern *warnings, struct kymo_source **out)
{
    static const struct kymo_source_type type = { "sys_stats", .start = start, .stop = stop,
                                                  .destroy = destroy };
    for (size_t i = 0; i < config->n_stat_counters; i++)
        if (config->stat_counters[i] == KYMO__TC__SYS_STATS__STAT__STAT_IRQ_COUNTS ||
            config->stat_counters[i] == KYMO__TC__SYS_STATS__STAT__STAT_SOFTIRQ_COUNTS)
            kymo_warn(warnings, "ignoring STAT_IRQ_COUNTS and STAT_SOFTIRQ_COUNTS, which kymo "
                                "does not support");
    struct polls *polls = create(recorder, &type);
    if (!polls)
        return kymo_error_no_memory();
    struct poll *all = polls->all;
    all[KYMO_MACHINE_MEMINFO].period_ms = config->meminfo_period_ms;
    all[KYMO_MACHINE_VMSTAT].period_ms = config->vmstat_period_ms;
    all[KYMO_MACHINE_STAT].period_ms = config->stat_period_ms;
    all[KYMO_MACHINE_DISKSTATS].period_ms = config->diskstat_period_ms;
    for (size_t i = KYMO_MACHINE_CPU_PRESSURE; i <= KYMO_MACHINE_MEMORY_PRESSURE; i++)
        all[i].period_ms = config->psi_period_ms;
    if (config->psi_period_ms && polls->machine.fds[KYMO_MACHINE_CPU_PRESSURE] < 0)
        kymo_warn(warnings, "ignoring psi_period_ms: there is no /proc/pressure; boot with psi=1");
    if (!choose_keys(&all[KYMO_MACHINE_MEMINFO], &kymo__tc__meminfo__descriptor,
                     (const int *)config->meminfo_counters, config->n_meminfo_counters) ||
        !choose_keys(&all[KYMO_MACHINE_VMSTAT], &kymo__tc__vmstat__descriptor,
                     (const int *)config->vmstat_counters, config->n_vmstat_counters)) {
        destroy(&polls->source);
        return kymo_error_no_memory();
    }
    *out = &polls->source;
    return NULL;
}

struct kymo_error *kymo_process_polls_create(struct kymo_recorder *recorder, uint32_t period_ms,
                                             struct kymo_source **out)
{
    static const struct kymo_source_type type = { "memory_use", .start = start, .stop = stop,
                                                  .destroy = destroy };
    struct polls *polls = create(recorder, &type);
    if (!polls)
        return kymo_error_no_memory();
    polls->all[PROCESSES].period_ms = period_ms;
    *out = &polls->source;
    return NULL;
}
