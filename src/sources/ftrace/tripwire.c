#include "sources/ftrace/tripwire.h"

#include <event2/event.h>
#include <fcntl.h>

#include "base/units.h"
#include "sources/ftrace/reader.h"

const struct kymo_stall_kind kymo_stall_kinds[KYMO_STALL_KINDS] = {
    { "vmscan/mm_vmscan_direct_reclaim_begin", "vmscan/mm_vmscan_direct_reclaim_end",
      "direct reclaim" },
    { "vmscan/mm_vmscan_memcg_reclaim_begin", "vmscan/mm_vmscan_memcg_reclaim_end",
      "cgroup reclaim" },
    { "compaction/mm_compaction_begin", "compaction/mm_compaction_end", "compaction" },
};

/* The kernel gives a buffer two pages at least, and its reader one more. */
#define MAX_PAGES 4

struct pipe {
    struct kymo_cpu_reader reader;
    struct event *readable;
};

struct kymo_tripwire {
    kymo_tripped *tripped;
    void *context;
    struct kymo_instance *instance;
    struct kymo_format *format; /* of any event, for the common header */
    struct kymo_page_pool *pool;
    struct pipe *pipes;
    size_t pipe_count;
    struct kymo_pids tids;
    bool armed;
};

static void note_threads(struct kymo_tripwire *wire, const uint8_t *bytes)
{
    const struct kymo_field *pid = &wire->format->pid;
    struct kymo_page page = kymo_page_open(&wire->instance->layout, bytes);
    for (struct kymo_record record; kymo_page_next(&page, &record);) {
        if (record.size < pid->offset + pid->size)
            continue;
        pid_t tid = (pid_t)kymo_field_integer(pid, &record);
        bool is_new = !wire->tids.count || wire->tids.items[wire->tids.count - 1] != tid;
        if (is_new && !KYMO_ARRAY_PUSH(&wire->tids, tid))
            return;
    }
}

/* Empties a CPU's buffer, and adds the threads in it to `tids`. */
static void empty(struct kymo_tripwire *wire, struct pipe *pipe)
{
    kymo_cpu_reader_drain(&pipe->reader, wire->pool, MAX_PAGES);
    kymo_page_pool_commit(wire->pool);
    struct kymo_page_block *blocks = kymo_page_pool_take(wire->pool);
    for (const struct kymo_page_block *block = blocks; block; block = block->next) {
        for (size_t i = 0; i < block->count; i++)
            note_threads(wire, block->pages + i * wire->instance->layout.size);
    }
    kymo_page_pool_release(wire->pool, blocks);
}

static void on_readable(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_tripwire *wire = context;
    wire->armed = false;
    kymo_error_destroy(kymo_instance_switch(wire->instance, false));
    /* Deleting an event also cancels a call that is already due for it. */
    for (size_t i = 0; i < wire->pipe_count; i++) {
        event_del(wire->pipes[i].readable);
        empty(wire, &wire->pipes[i]);
    }
    wire->tripped(wire->context, &wire->tids);
}

void kymo_tripwire_arm(struct kymo_tripwire *wire)
{
    for (size_t i = 0; i < wire->pipe_count; i++) {
        empty(wire, &wire->pipes[i]);
        if (wire->pipes[i].reader.has_buffer)
            event_add(wire->pipes[i].readable, NULL);
    }
    wire->tids.count = 0;
    wire->armed = true;
    kymo_error_destroy(kymo_instance_switch(wire->instance, true));
}

void kymo_tripwire_tick(struct kymo_tripwire *wire)
{
    for (size_t i = 0; wire->armed && i < wire->pipe_count; i++) {
        struct pipe *pipe = &wire->pipes[i];
        if (pipe->reader.has_buffer)
            continue;
        empty(wire, pipe);
        if (wire->tids.count)
            on_readable(-1, 0, wire);
        else if (pipe->reader.has_buffer)
            event_add(pipe->readable, NULL);
    }
}

/* A kernel may be built without cgroups or without compaction. */
static struct kymo_error *enable_events(struct kymo_tripwire *wire)
{
    struct kymo_error *err =
        kymo_tracefs_format(wire->instance->root, kymo_stall_kinds[0].begin, &wire->format);
    for (size_t i = 0; !err && i < KYMO_STALL_KINDS; i++) {
        err = kymo_instance_enable(wire->instance, kymo_stall_kinds[i].begin, NULL);
        if (err && err->code == KYMO_ERROR_NOT_FOUND)
            kymo_error_destroy(KYMO_TAKE_PTR(err));
    }
    return err;
}

static struct kymo_error *set_up(struct kymo_tripwire *wire, struct event_base *loop)
{
    const struct kymo_instance_config config = { .cpu_bytes = KYMO_KIB, .wake_percent = 0 };
    struct kymo_error *err = kymo_tracefs_check_pids();
    err = err ?: kymo_instance_create(&config, &wire->instance);
    err = err ?: kymo_page_pool_create(wire->instance->layout.size, 0, &wire->pool);
    if (err)
        return err;
    if (!(wire->pipes = calloc(wire->instance->cpus.count, sizeof(*wire->pipes))))
        return kymo_error_no_memory();
    KYMO_ARRAY_FOREACH(cpu, &wire->instance->cpus) {
        struct pipe *pipe = &wire->pipes[wire->pipe_count++];
        if ((err = kymo_cpu_reader_init(&pipe->reader, wire->instance, *cpu)))
            return err;
        pipe->readable = event_new(loop, pipe->reader.pipe, EV_READ, on_readable, wire);
        if (!pipe->readable)
            return kymo_error_no_memory();
    }
    return enable_events(wire);
}

struct kymo_error *kymo_tripwire_create(struct event_base *loop, kymo_tripped *tripped,
                                        void *context, struct kymo_tripwire **out)
{
    struct kymo_tripwire *wire = malloc(sizeof(*wire));
    if (!wire)
        return kymo_error_no_memory();
    *wire = (struct kymo_tripwire){ .tripped = tripped, .context = context };
    struct kymo_error *err = set_up(wire, loop);
    if (err)
        kymo_tripwire_destroy(wire);
    else
        *out = wire;
    return err;
}

void kymo_tripwire_destroy(struct kymo_tripwire *wire)
{
    if (!wire)
        return;
    for (size_t i = 0; i < wire->pipe_count; i++) {
        if (wire->pipes[i].readable)
            event_free(wire->pipes[i].readable);
        kymo_cpu_reader_deinit(&wire->pipes[i].reader);
    }
    kymo_instance_destroy(wire->instance);
    kymo_format_destroy(wire->format);
    kymo_page_pool_destroy(wire->pool);
    free(wire->pipes);
    free(wire->tids.items);
    free(wire);
}
