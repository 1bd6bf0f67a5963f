#include "sources/procfs/machine_stats.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>

#include "base/proc.h"

/* SysStats. Each entry but a CPU's is a key and a value. */
enum {
    PB_SYS_MEMINFO = 1,
    PB_SYS_VMSTAT = 2,
    PB_SYS_CPU = 3,
    PB_SYS_FORKS = 4,
    PB_SYS_PSI = 14,
    PB_SYS_KEY = 1,
    PB_SYS_VALUE = 2,
    PB_SYS_CPU_FIRST_TIME = 2,
};

#define SECTOR_BYTES 512

struct key {
    const char *text;
    unsigned number; /* in Perfetto's enum */
};

static const struct key meminfo_keys[] = {
    { "MemTotal:", 1 },    { "MemFree:", 2 },      { "MemAvailable:", 3 }, { "Buffers:", 4 },
    { "Cached:", 5 },      { "Active:", 7 },       { "Inactive:", 8 },     { "Unevictable:", 13 },
    { "SwapTotal:", 15 },  { "SwapFree:", 16 },    { "Dirty:", 17 },       { "Writeback:", 18 },
    { "AnonPages:", 19 },  { "Mapped:", 20 },      { "Shmem:", 21 },       { "Slab:", 22 },
    { "SUnreclaim:", 24 }, { "KernelStack:", 25 }, { "PageTables:", 26 },  { "Committed_AS:", 28 },
};

static const struct key vmstat_keys[] = {
    { "pgpgin ", 38 },
    { "pgpgout ", 39 },
    { "pswpin ", 41 },
    { "pswpout ", 42 },
    { "pgfault ", 49 },
    { "pgmajfault ", 50 },
    { "compact_stall ", 82 },
    { "compact_fail ", 83 },
    { "allocstall_movable ", 97 },
    { "allocstall_normal ", 98 },
    { "oom_kill ", 115 },
    { "pgscan_direct ", 119 },
    { "pgscan_kswapd ", 120 },
    { "pgsteal_direct ", 124 },
    { "pgsteal_kswapd ", 125 },
    { "thp_fault_alloc ", 158 },
    { "thp_fault_fallback ", 159 },
    { "workingset_refault_anon ", 185 },
    { "workingset_refault_file ", 186 },
};

void kymo_machine_stats_init(struct kymo_machine_stats *stats)
{
    static const char *const paths[KYMO_MACHINE_FILES] = {
        "/proc/meminfo",     "/proc/vmstat",          "/proc/stat",      "/proc/pressure/cpu",
        "/proc/pressure/io", "/proc/pressure/memory", "/proc/diskstats",
    };
    *stats = (struct kymo_machine_stats){ 0 };
    for (size_t i = 0; i < KYMO_MACHINE_FILES; i++)
        stats->fds[i] = open(paths[i], O_RDONLY | O_CLOEXEC);
}

void kymo_machine_stats_deinit(struct kymo_machine_stats *stats)
{
    for (size_t i = 0; i < KYMO_MACHINE_FILES; i++)
        kymo_close_fd(&stats->fds[i]);
    kymo_map_deinit(&stats->last);
    kymo_buffer_deinit(&stats->text);
}

/* One file's parse. */
struct reading {
    struct kymo_machine_stats *stats;
    struct kymo_samples *samples;
    enum kymo_machine_file file;
    const char *text;
};

static bool is_wanted(const struct reading *reading, uint64_t key, uint64_t value)
{
    key = key * KYMO_MACHINE_FILES + reading->file;
    uint64_t last = kymo_map_get_number(&reading->stats->last, key) - 1;
    if (!kymo_samples_want(reading->samples, &last, value))
        return false;
    kymo_map_put_number(&reading->stats->last, key, KYMO_MAX(value + 1, 1));
    return true;
}

static void put_entry(const struct reading *reading, uint32_t field, unsigned key, uint64_t value)
{
    if (!is_wanted(reading, key, value))
        return;
    struct kymo_buffer *out = &reading->samples->packets;
    size_t entry = kymo_proto_begin(out, field);
    kymo_proto_uint(out, PB_SYS_KEY, key);
    kymo_proto_uint(out, PB_SYS_VALUE, value);
    kymo_proto_end(out, entry);
    reading->samples->events++;
}

static void put_keys(const struct reading *reading, uint32_t field, const struct key *keys,
                     size_t count)
{
    uint64_t value;
    for (size_t i = 0; i < count; i++)
        if (kymo_keyed_number(reading->text, keys[i].text, &value))
            put_entry(reading, field, keys[i].number, value);
}

static uint64_t bytes_of(const char *meminfo, const char *key)
{
    uint64_t kib = 0;
    kymo_keyed_number(meminfo, key, &kib);
    return kib * KYMO_KIB;
}

static void parse_meminfo(const struct reading *reading)
{
    put_keys(reading, PB_SYS_MEMINFO, meminfo_keys, KYMO_COUNT(meminfo_keys));
    struct kymo_machine_summary *summary = &reading->stats->summary;
    const char *text = reading->text;
    summary->available_bytes = bytes_of(text, "MemAvailable:");
    summary->anonymous_bytes = bytes_of(text, "AnonPages:");
    summary->slab_bytes = bytes_of(text, "Slab:");
    summary->swap_used_bytes = bytes_of(text, "SwapTotal:") - bytes_of(text, "SwapFree:");
}

/* Reads up to `count` numbers from a line; the rest are 0. */
static void read_numbers(const char *at, uint64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        at += strspn(at, " ");
        char *end = NULL;
        numbers[i] = isdigit((unsigned char)*at) ? strtoull(at, &end, 10) : 0;
        at = end ? end : at;
    }
}

static void parse_stat(const struct reading *reading)
{
    /* Perfetto has them in the same order. */
    enum {
        ID,
        USER,
        NICE,
        SYSTEM,
        IDLE,
        IO_WAIT,
        IRQ,
        SOFTIRQ,
        COLUMNS
    };
    struct kymo_buffer *out = &reading->samples->packets;
    uint64_t tick_ns = kymo_proc_tick_ns(), busy = 0, forks;
    for (const char *at = reading->text; (at = strstr(at, "\ncpu")); at++) {
        uint64_t column[COLUMNS];
        read_numbers(at + strlen("\ncpu"), column, COLUMNS);
        busy += column[USER] + column[NICE] + column[SYSTEM] + column[IRQ] + column[SOFTIRQ];
        size_t cpu = kymo_proto_begin(out, PB_SYS_CPU);
        kymo_proto_uint(out, PB_SYS_KEY, column[ID]);
        for (uint32_t i = USER; i < COLUMNS; i++)
            kymo_proto_uint(out, PB_SYS_CPU_FIRST_TIME + i - USER, column[i] * tick_ns);
        kymo_proto_end(out, cpu);
        reading->samples->events++;
    }
    reading->stats->summary.cpu_busy_ns = busy * tick_ns;
    if (kymo_keyed_number(reading->text, "processes ", &forks) && is_wanted(reading, 0, forks))
        kymo_proto_uint(out, PB_SYS_FORKS, forks);
}

static void parse_pressure(const struct reading *reading)
{
    /* Perfetto numbers them from 1: "some" and then "full" of CPU, I/O and memory. */
    unsigned some = 1 + 2 * (reading->file - KYMO_MACHINE_CPU_PRESSURE);
    const char *at = reading->text;
    for (unsigned key = some; key < some + 2 && (at = strstr(at, "total=")); key++) {
        at += strlen("total=");
        uint64_t total_ns = strtoull(at, NULL, 10) * KYMO_MICROSECOND;
        put_entry(reading, PB_SYS_PSI, key, total_ns);
        if (reading->file == KYMO_MACHINE_MEMORY_PRESSURE && key == some)
            reading->stats->summary.memory_stall_ns = total_ns;
    }
}

/* A partition comes after its disk and extends its name: sda1, nvme0n1p1. Not so sdaa, dm-10. */
static bool is_partition(const char *name, const char *disk)
{
    size_t length = strlen(disk);
    if (!length || strncmp(name, disk, length) != 0)
        return false;
    return isdigit((unsigned char)disk[length - 1]) ? name[length] == 'p'
                                                    : isdigit((unsigned char)name[length]);
}

/* Perfetto's own form for disks is not used: its engine mixes up the counts of several devices. */
static void parse_diskstats(const struct reading *reading)
{
    enum {
        READS,
        READ_SECTORS = 2,
        WRITES = 4,
        WRITTEN_SECTORS = 6,
        BUSY_MS = 9,
        COLUMNS
    };
    static const struct {
        const char *name;
        unsigned column, unit;
        uint64_t scale;
    } counters[] = {
        { "reads", READS, PB_UNIT_COUNT, 1 },
        { "read_bytes", READ_SECTORS, PB_UNIT_BYTES, SECTOR_BYTES },
        { "writes", WRITES, PB_UNIT_COUNT, 1 },
        { "write_bytes", WRITTEN_SECTORS, PB_UNIT_BYTES, SECTOR_BYTES },
        { "busy_ns", BUSY_MS, PB_UNIT_NS, KYMO_MILLISECOND },
    };
    char disk[32] = "", name[sizeof(disk)], track[2 * sizeof(disk)];
    uint64_t sectors = 0, column[COLUMNS];
    for (const char *line = reading->text; *line; line = strchrnul(line + 1, '\n')) {
        line += strspn(line, "\n 0123456789");
        size_t length = strcspn(line, " \n");
        if (!length)
            break;
        snprintf(name, sizeof(name), "%.*s", (int)length, line);
        if (is_partition(name, disk))
            continue;
        memcpy(disk, name, sizeof(disk));
        read_numbers(line + length, column, COLUMNS);
        if (!column[READS] && !column[WRITES])
            continue;
        sectors += column[READ_SECTORS] + column[WRITTEN_SECTORS];
        uint64_t key = kymo_hash_bytes(name, strlen(name));
        for (size_t i = 0; i < KYMO_COUNT(counters); i++) {
            uint64_t value = column[counters[i].column] * counters[i].scale;
            if (!is_wanted(reading, key + i, value))
                continue;
            snprintf(track, sizeof(track), "disk.%s.%s", name, counters[i].name);
            kymo_samples_add(reading->samples,
                             &(struct kymo_counter){ 0, "disks", track, counters[i].unit }, value);
        }
    }
    reading->stats->summary.disk_bytes = sectors * SECTOR_BYTES;
}

void kymo_machine_stats_parse(struct kymo_machine_stats *stats, enum kymo_machine_file file,
                              const char *text, struct kymo_samples *samples)
{
    struct reading reading = { stats, samples, file, text };
    if (file == KYMO_MACHINE_MEMINFO)
        parse_meminfo(&reading);
    else if (file == KYMO_MACHINE_VMSTAT)
        put_keys(&reading, PB_SYS_VMSTAT, vmstat_keys, KYMO_COUNT(vmstat_keys));
    else if (file == KYMO_MACHINE_STAT)
        parse_stat(&reading);
    else if (file == KYMO_MACHINE_DISKSTATS)
        parse_diskstats(&reading);
    else
        parse_pressure(&reading);
}

void kymo_machine_stats_poll(struct kymo_machine_stats *stats, struct kymo_samples *samples)
{
    struct kymo_sample_packet packet = kymo_samples_begin(samples, PB_PACKET_SYS_STATS);
    for (enum kymo_machine_file file = 0; file < KYMO_MACHINE_FILES; file++)
        kymo_machine_stats_parse(stats, file, kymo_reread(stats->fds[file], &stats->text), samples);
    kymo_samples_end(samples, packet);
}
