#include "sources/procfs/last_hour.h"

#include <stdio.h>

#include "trace/track.h"

#define RULER_MARKS 12

struct hour_block {
    struct kymo_block block;
    size_t count;
    struct kymo_hour_sample samples[];
};

#define AT(field) offsetof(struct kymo_hour_sample, field)

static const struct series {
    const char *name;
    size_t offset;
    unsigned unit;
    /* For a reading that adds up: its rate is drawn, per this many nanoseconds. */
    uint64_t per_ns;
} all_series[] = {
    { "last hour: available memory", AT(machine.available_bytes), PB_UNIT_BYTES, 0 },
    { "last hour: anonymous memory", AT(machine.anonymous_bytes), PB_UNIT_BYTES, 0 },
    { "last hour: slab", AT(machine.slab_bytes), PB_UNIT_BYTES, 0 },
    { "last hour: swap used", AT(machine.swap_used_bytes), PB_UNIT_BYTES, 0 },
    { "last hour: RSS of the target", AT(resident_bytes), PB_UNIT_BYTES, 0 },
    { "last hour: CPU busy (% of one)", AT(machine.cpu_busy_ns), PB_UNIT_NONE, 100 },
    { "last hour: stalled on memory (%)", AT(machine.memory_stall_ns), PB_UNIT_NONE, 100 },
    { "last hour: disk I/O per second", AT(machine.disk_bytes), PB_UNIT_BYTES, KYMO_SECOND },
};

struct drawing {
    const struct hour_block *hour;
    struct kymo_writer *writer;
    uint64_t from_ns, group_uuid;
};

/* Where in the window a sample is drawn. */
static uint64_t position(const struct drawing *drawing, size_t index)
{
    const struct kymo_hour_sample *samples = drawing->hour->samples;
    uint64_t first_ns = samples[0].time_ns, last_ns = drawing->hour->block.last_ns;
    if (first_ns >= drawing->from_ns || last_ns <= drawing->from_ns)
        return KYMO_MAX(samples[index].time_ns, drawing->from_ns);
    double share = (double)(samples[index].time_ns - first_ns) / (double)(last_ns - first_ns);
    return drawing->from_ns + (uint64_t)(share * (double)(last_ns - drawing->from_ns));
}

static void draw_value(const struct drawing *drawing, uint64_t uuid, size_t index, uint64_t value)
{
    struct kymo_track_event event = { PB_TYPE_COUNTER, uuid, position(drawing, index),
                                      .value = (int64_t)value };
    kymo_track_write(drawing->writer, &event);
}

static uint64_t add_track(const struct drawing *drawing, const char *name, unsigned unit)
{
    uint64_t uuid = kymo_writer_new_uuid(drawing->writer);
    kymo_track_describe_counter(drawing->writer, uuid, drawing->group_uuid, name, unit);
    return uuid;
}

static uint64_t value_of(const struct kymo_hour_sample *sample, const struct series *series)
{
    uint64_t value;
    memcpy(&value, (const char *)sample + series->offset, sizeof(value));
    return value;
}

static void draw_series(const struct drawing *drawing, const struct series *series)
{
    uint64_t uuid = add_track(drawing, series->name, series->unit);
    /* A rate holds from one sample to the next. */
    for (size_t i = 0; i + (series->per_ns != 0) < drawing->hour->count; i++) {
        const struct kymo_hour_sample *sample = &drawing->hour->samples[i];
        uint64_t value = value_of(sample, series);
        if (series->per_ns) {
            uint64_t rise = KYMO_MAX(value_of(sample + 1, series), value) - value;
            value = (uint64_t)((double)rise * (double)series->per_ns /
                               (double)(sample[1].time_ns - sample->time_ns));
        }
        draw_value(drawing, uuid, i, value);
    }
}

/* Follows a process back through the samples in which it was among the largest. */
static void draw_process(const struct drawing *drawing, const struct kymo_hour_process *process)
{
    char name[80];
    snprintf(name, sizeof(name), "last hour: RSS of %s (pid %d)", process->name, process->pid);
    uint64_t uuid = add_track(drawing, name, PB_UNIT_BYTES);
    for (size_t i = 0; i < drawing->hour->count; i++) {
        const struct kymo_hour_process *largest = drawing->hour->samples[i].largest;
        for (size_t rank = 0; rank < KYMO_LARGEST_PROCESSES; rank++)
            if (largest[rank].track_uuid == process->track_uuid)
                draw_value(drawing, uuid, i, largest[rank].resident_bytes);
    }
}

/* Those of the last few samples: the one that matters most may just have been killed. */
static void draw_processes(const struct drawing *drawing)
{
    enum {
        RECENT_SAMPLES = 3
    };
    const struct hour_block *hour = drawing->hour;
    KYMO_AUTO(kymo_map_deinit) struct kymo_map drawn = { 0 };
    for (size_t i = hour->count; i-- && i + RECENT_SAMPLES >= hour->count;) {
        for (size_t rank = 0; rank < KYMO_LARGEST_PROCESSES; rank++) {
            const struct kymo_hour_process *process = &hour->samples[i].largest[rank];
            if (process->track_uuid && !kymo_map_get_number(&drawn, process->track_uuid) &&
                kymo_map_put_number(&drawn, process->track_uuid, 1))
                draw_process(drawing, process);
        }
    }
}

static void draw_ruler(const struct drawing *drawing)
{
    const struct hour_block *hour = drawing->hour;
    for (size_t i = 0; i < hour->count; i += (hour->count + RULER_MARKS - 1) / RULER_MARKS) {
        uint64_t age_s = (hour->block.last_ns - hour->samples[i].time_ns) / KYMO_SECOND;
        char name[48];
        snprintf(name, sizeof(name), "%u min %u s ago", (unsigned)(age_s / 60),
                 (unsigned)(age_s % 60));
        struct kymo_annotation age = { "age_s", .number = (int64_t)age_s };
        struct kymo_track_event mark = {
            PB_TYPE_INSTANT, drawing->group_uuid, position(drawing, i), name, "kymo", 0, &age, 1,
        };
        kymo_track_write(drawing->writer, &mark);
    }
}

static void encode(KYMO_UNUSED void *state, const struct kymo_block *block,
                   struct kymo_encoding *encoding)
{
    struct drawing drawing = { (const struct hour_block *)block, encoding->writer,
                               encoding->from_ns, kymo_writer_new_uuid(encoding->writer) };
    kymo_track_describe(drawing.writer, drawing.group_uuid, 0, "last hour");
    draw_ruler(&drawing);
    for (size_t i = 0; i < KYMO_COUNT(all_series); i++)
        draw_series(&drawing, &all_series[i]);
    draw_processes(&drawing);
}

void kymo_last_hour_offer(struct kymo_last_hour *hour, const struct kymo_hour_sample *sample)
{
    const struct kymo_hour_sample *last = &hour->samples[(hour->count - 1) % KYMO_HOUR_SAMPLES];
    /* Polls come about once a second, and a little early as often as a little late. */
    if (!hour->count || sample->time_ns + KYMO_TICK_NS >= last->time_ns + KYMO_HOUR_PERIOD_NS)
        hour->samples[hour->count++ % KYMO_HOUR_SAMPLES] = *sample;
}

struct kymo_block *kymo_last_hour_block(const struct kymo_last_hour *hour,
                                        const struct kymo_hour_sample *latest)
{
    static const struct kymo_block_type type = { .encode = encode };
    size_t kept = KYMO_MIN(hour->count, KYMO_HOUR_SAMPLES);
    size_t size = sizeof(struct hour_block) + (kept + 1) * sizeof(*latest);
    struct hour_block *copy = kymo_block_create(&type, size);
    if (!copy)
        return NULL;
    copy->count = 0;
    for (uint64_t i = hour->count - kept; i < hour->count; i++)
        if (hour->samples[i % KYMO_HOUR_SAMPLES].time_ns < latest->time_ns)
            copy->samples[copy->count++] = hour->samples[i % KYMO_HOUR_SAMPLES];
    copy->samples[copy->count++] = *latest;
    copy->block.bytes = size;
    copy->block.first_ns = copy->block.last_ns = latest->time_ns;
    copy->block.snapshot_only = true;
    return &copy->block;
}
