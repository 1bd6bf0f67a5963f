/* Follows, in time order, which process, thread and track an id stands for. */
#include <ctype.h>

#include "base/clock.h"
#include "trace/reader/decoder.h"

/* An id that is heard of this long after its thread's death has been reused. */
#define REUSE_AFTER_NS (100 * KYMO_MILLISECOND)
#define TRACK_DEPTH_LIMIT 16

/* Appends a zeroed item of `size` bytes to an array of pointers, and returns it. */
#define ADD_ITEM(decoder, array, size)                                        \
    __extension__({                                                           \
        void *item_ = KYMO_ARRAY_RESERVE(array, 1) ? calloc(1, size) : NULL;  \
        if (kymo_decoder_check(decoder, item_)) {                             \
            (array)->items[(array)->count] = item_;                           \
            (array)->items[(array)->count]->index = (uint32_t)(array)->count; \
            (array)->count++;                                                 \
        }                                                                     \
        item_;                                                                \
    })

static struct kymo_trace_process *new_process(struct kymo_decoder *decoder, pid_t pid)
{
    struct kymo_trace_process *process =
        ADD_ITEM(decoder, &decoder->trace->processes, sizeof(*process));
    if (process) {
        process->pid = pid;
        kymo_decoder_check(decoder, kymo_map_put(&decoder->processes, (uint32_t)pid, process));
    }
    return process;
}

static void join(struct kymo_trace_thread *thread, struct kymo_trace_process *process)
{
    thread->process = process;
    if (process && process->pid == thread->tid)
        process->main_thread = thread;
}

static struct kymo_trace_thread *new_thread(struct kymo_decoder *decoder, pid_t tid)
{
    struct kymo_trace_thread *thread = ADD_ITEM(decoder, &decoder->trace->threads, sizeof(*thread));
    if (!thread)
        return NULL;
    thread->tid = tid;
    thread->predecessor = kymo_map_get(&decoder->trace->latest_threads, (uint32_t)tid);
    kymo_decoder_check(decoder,
                       kymo_map_put(&decoder->trace->latest_threads, (uint32_t)tid, thread));
    /* A process whose id is taken again is gone. */
    struct kymo_trace_process *process = kymo_map_get(&decoder->processes, (uint32_t)tid);
    if (process && process->main_thread)
        kymo_map_remove(&decoder->processes, (uint32_t)tid);
    else
        join(thread, process);
    return thread;
}

struct kymo_trace_process *kymo_decoder_process(struct kymo_decoder *decoder, pid_t pid)
{
    struct kymo_trace_process *process = kymo_map_get(&decoder->processes, (uint32_t)pid);
    if (process || !pid)
        return process;
    process = new_process(decoder, pid);
    struct kymo_trace_thread *thread = kymo_map_get(&decoder->trace->latest_threads, (uint32_t)pid);
    if (thread && !thread->process)
        join(thread, process);
    return process;
}

/* A `time_ns` of 0 is for hearsay, which may be about the dead. */
struct kymo_trace_thread *kymo_decoder_thread(struct kymo_decoder *decoder, pid_t pid, pid_t tid,
                                              uint64_t time_ns)
{
    if (!tid)
        return NULL;
    struct kymo_trace_thread *thread = kymo_map_get(&decoder->trace->latest_threads, (uint32_t)tid);
    if (!thread || (thread->ended && time_ns > thread->last_ns + REUSE_AFTER_NS) ||
        (pid && thread->process && thread->process->pid != pid))
        thread = new_thread(decoder, tid);
    if (thread && pid && !thread->process)
        join(thread, kymo_decoder_process(decoder, pid));
    return thread;
}

struct kymo_trace_thread *kymo_decoder_fork(struct kymo_decoder *decoder,
                                            struct kymo_trace_thread *parent, pid_t tid,
                                            bool is_thread)
{
    /* The process tree may have named the thread before the kernel's event. */
    struct kymo_trace_thread *thread = kymo_decoder_thread(decoder, 0, tid, 0);
    if (thread && thread->first_ns && (!thread->born || thread->last_ns > thread->first_ns))
        thread = new_thread(decoder, tid);
    if (!thread)
        return NULL;
    thread->born = true;
    struct kymo_trace_process *family = parent ? parent->process : NULL;
    if (!thread->process)
        join(thread, is_thread ? family : kymo_decoder_process(decoder, tid));
    if (!is_thread && thread->process && !thread->process->parent)
        thread->process->parent = family;
    return thread;
}

/* A second descriptor for one id, with another uuid, means that the id was reused. */
static struct kymo_track_home bind_task(struct kymo_decoder *decoder,
                                        const struct kymo_track_extras *task, uint64_t time_ns)
{
    pid_t pid = task->pid, tid = task->tid;
    if (tid) {
        struct kymo_trace_thread *thread = kymo_decoder_thread(decoder, pid, tid, time_ns);
        if (thread && thread->track_uuid && new_thread(decoder, tid))
            thread = kymo_decoder_thread(decoder, pid, tid, time_ns);
        if (thread)
            thread->track_uuid = task->track->uuid;
        task->track->is_thread = thread != NULL;
        return (struct kymo_track_home){ .thread = thread };
    }
    struct kymo_trace_process *process = kymo_decoder_process(decoder, pid);
    if (process && process->track_uuid)
        process = new_process(decoder, pid);
    if (process)
        process->track_uuid = task->track->uuid;
    return (struct kymo_track_home){ .process = process };
}

void kymo_decoder_bind_track(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                             uint64_t time_ns)
{
    struct kymo_trace_track *chain[TRACK_DEPTH_LIMIT], *above = track;
    struct kymo_track_home home = { 0 };
    size_t depth = 0;
    for (; above && !above->is_bound && depth < TRACK_DEPTH_LIMIT; depth++) {
        const struct kymo_track_extras *extras = kymo_decoder_find_extras(decoder, above);
        bool is_task = extras && (extras->pid || extras->tid);
        uint64_t parent_uuid = is_task ? 0 : above->parent_uuid;
        if (is_task)
            home = bind_task(decoder, extras, time_ns);
        above->is_bound = true;
        above->home = &kymo_track_nowhere; /* for parents that form a ring */
        chain[depth] = above;
        above = parent_uuid ? kymo_decoder_find_track(decoder, parent_uuid) : NULL;
    }
    if (above && above->is_bound)
        home = *above->home;
    for (; depth--; above = chain[depth]) {
        home.parent = above;
        chain[depth]->home = kymo_decoder_home(decoder, &home);
    }
}

/*
 * kymo describes a thread again when it is renamed, which a switch shows only if the thread runs
 * again. Others describe it once, so the kernel's name is newer.
 */
void kymo_decoder_name_task(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                            kymo_string_id name)
{
    kymo_decoder_bind_track(decoder, track, 0);
    struct kymo_trace_thread *thread = track->home->thread;
    struct kymo_trace_process *process = track->home->process;
    if (name && thread && (decoder->is_kymos || !thread->named_by_kernel)) {
        thread->name = name;
        thread->named_by_recorder = decoder->is_kymos;
    }
    if (name && process && !process->command)
        process->name = name;
}

/* Servers rewrite their names: "/usr/bin/redis-server *:6379", "postgres: checkpointer". */
static void shorten_name(struct kymo_decoder *decoder, struct kymo_trace_process *process)
{
    const char *name = kymo_trace_text(decoder->trace, process->name);
    size_t word = strcspn(name, " ");
    const char *slash = memrchr(name, '/', word);
    /* "kworker/0:1" and "jbd2/sda1-8" are no paths, and kernel threads have no other name. */
    const struct kymo_trace_thread *thread = process->main_thread;
    if (!word || memchr(name, ':', word) || (thread && thread->name == process->name))
        return;
    const char *start =
        slash && slash + 1 < name + word && !isdigit((uint8_t)slash[1]) ? slash + 1 : name;
    decoder->scratch.size = 0;
    kymo_buffer_append(&decoder->scratch, start, (size_t)(name + word - start));
    process->name = kymo_trace_intern(decoder->trace, decoder->scratch.data, decoder->scratch.size);
}

void kymo_decoder_finish_tasks(struct kymo_decoder *decoder)
{
    struct kymo_trace *trace = decoder->trace;
    for (size_t i = 0; i < trace->track_count; i++)
        if (!kymo_trace_track_at(trace, i)->is_bound)
            kymo_trace_track_at(trace, i)->home = &kymo_track_nowhere;
    KYMO_ARRAY_FOREACH(thread, &trace->threads)
        if (!(*thread)->process)
            join(*thread, new_process(decoder, (*thread)->tid));
    KYMO_ARRAY_FOREACH(item, &trace->processes) {
        struct kymo_trace_process *process = *item;
        if (process->command)
            shorten_name(decoder, process);
        else if (!process->name && process->main_thread)
            process->name = process->main_thread->name;
        if (process->main_thread && !process->main_thread->name)
            process->main_thread->name = process->name;
    }
}
