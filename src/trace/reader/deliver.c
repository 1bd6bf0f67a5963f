/* Turns records, in time order, into events about threads and tracks, and hands them over. */
#include <sched.h>

#include "trace/reader/decoder.h"

/* The kernel's flags for an event inside a hard or soft interrupt. */
#define IN_INTERRUPT 0x18

static inline void touch(struct kymo_trace_thread *thread, uint64_t time_ns)
{
    if (!thread)
        return;
    if (KYMO_UNLIKELY(time_ns <= thread->first_ns - 1))
        thread->first_ns = time_ns;
    if (!thread->ended)
        thread->last_ns = KYMO_MAX(thread->last_ns, time_ns);
}

static inline void emit(struct kymo_decoder *decoder, const struct kymo_trace_event *event)
{
    struct kymo_trace *trace = decoder->trace;
    if (KYMO_UNLIKELY(!trace->events++))
        trace->start_ns = event->time_ns;
    trace->end_ns = KYMO_MAX(trace->end_ns, event->time_ns);
    touch(event->thread, event->time_ns);
    decoder->failure = decoder->handler(decoder->context, event);
}

static void emit_on(struct kymo_decoder *decoder, const struct kymo_trace_track *like,
                    struct kymo_trace_event *event)
{
    event->track = kymo_decoder_implied_track(decoder, like);
    event->thread = like->home->thread;
    if (event->track)
        emit(decoder, event);
}

static void deliver_track_event(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                                const struct kymo_queued *record, struct kymo_trace_event *event)
{
    if (KYMO_UNLIKELY(!track->is_bound))
        kymo_decoder_bind_track(decoder, track, record->time_ns);
    event->track = track;
    event->thread = track->home->thread;
    if (event->kind == KYMO_READ_COUNTER) {
        uint64_t bits = __builtin_bswap64(record->fields[0]);
        memcpy(&event->value, &bits, sizeof(bits));
    } else {
        event->name = (kymo_string_id)record->fields[0];
        event->category = (kymo_string_id)record->fields[1];
        event->stack = (kymo_stack_id)record->fields[2];
    }
    emit(decoder, event);
}

static inline struct kymo_trace_thread *named_thread(struct kymo_decoder *decoder, uint64_t tid,
                                                     uint64_t name, uint64_t time_ns)
{
    struct kymo_trace_thread *thread = kymo_decoder_thread(decoder, 0, (pid_t)tid, time_ns);
    if (thread && name && !thread->named_by_recorder) {
        thread->name = (kymo_string_id)name;
        thread->named_by_kernel = true;
    }
    return thread;
}

/* A compact switch does not say who left, so a CPU's first one only tells who is there now. */
static void deliver_switch(struct kymo_decoder *decoder, struct kymo_decoded_cpu *cpu,
                           const uint64_t *fields, struct kymo_trace_event *event)
{
    bool is_usable = cpu->switched || fields[3];
    event->kind = KYMO_READ_SWITCH;
    event->thread = named_thread(decoder, fields[0], fields[1], event->time_ns);
    event->other =
        fields[3] ? named_thread(decoder, fields[3] - 1, fields[4], event->time_ns) : cpu->current;
    event->state = fields[2] == PB_STATE_UNSEEN ? KYMO_TASK_UNSEEN : (uint32_t)fields[2];
    cpu->switched = true;
    cpu->current = event->thread;
    touch(event->other, event->time_ns);
    if (event->other && (event->state & KYMO_TASK_DEAD) && !(event->state & KYMO_TASK_UNSEEN))
        event->other->ended = true;
    if (is_usable)
        emit(decoder, event);
}

static void deliver_waking(struct kymo_decoder *decoder, struct kymo_decoded_cpu *cpu,
                           const uint64_t *fields, struct kymo_trace_event *event)
{
    event->kind = KYMO_READ_WAKING;
    event->thread = named_thread(decoder, fields[0], fields[1], event->time_ns);
    if (!(fields[2] & IN_INTERRUPT))
        event->other =
            fields[3] ? named_thread(decoder, fields[3] - 1, 0, event->time_ns) : cpu->current;
    if (event->thread && (cpu->switched || fields[3]))
        emit(decoder, event);
}

static void deliver_fork(struct kymo_decoder *decoder, const uint64_t *fields,
                         struct kymo_trace_event *event)
{
    event->kind = KYMO_READ_FORK;
    event->other = named_thread(decoder, fields[2], 0, event->time_ns);
    event->thread =
        kymo_decoder_fork(decoder, event->other, (pid_t)fields[0], fields[3] & CLONE_THREAD);
    if (event->thread) {
        event->thread->name = (kymo_string_id)fields[1];
        emit(decoder, event);
    }
}

static void deliver_sample(struct kymo_decoder *decoder, const uint64_t *fields,
                           struct kymo_trace_event *event)
{
    event->kind = KYMO_READ_SAMPLE;
    event->thread =
        kymo_decoder_thread(decoder, (pid_t)fields[0], (pid_t)fields[1], event->time_ns);
    event->stack = (kymo_stack_id)fields[2];
    event->period_ns = fields[3];
    event->name = (kymo_string_id)fields[4];
    event->period = fields[5];
    if (event->thread)
        emit(decoder, event);
}

static void deliver_tracepoint(struct kymo_decoder *decoder, const uint64_t *fields,
                               struct kymo_trace_event *event)
{
    event->kind = (enum kymo_trace_event_kind)fields[1];
    event->name = (kymo_string_id)fields[2];
    event->category = (kymo_string_id)fields[3];
    struct kymo_track_home home = { .thread = named_thread(decoder, fields[0], 0, event->time_ns) };
    emit_on(decoder, &(struct kymo_trace_track){ .name = event->category, .home = &home }, event);
}

static void deliver_marker(struct kymo_decoder *decoder, const uint64_t *fields,
                           struct kymo_trace_event *event)
{
    char phase = (char)fields[1];
    event->kind = phase == 'B' || phase == 'S'   ? KYMO_READ_BEGIN
                  : phase == 'E' || phase == 'F' ? KYMO_READ_END
                  : phase == 'I'                 ? KYMO_READ_INSTANT
                                                 : KYMO_READ_COUNTER;
    event->name = (kymo_string_id)fields[3];
    event->value = (double)(int64_t)fields[4];
    struct kymo_track_home home = { 0 };
    struct kymo_trace_track track = { .home = &home };
    if (strchr("BEI", phase)) {
        /* The pid in the text may be another namespace's, so it does not place the thread. */
        home.thread = named_thread(decoder, fields[0], 0, event->time_ns);
        track.is_thread = home.thread != NULL;
    } else {
        home.process = kymo_decoder_process(decoder, (pid_t)fields[2]);
        track.name = event->name;
        track.number = phase == 'S' || phase == 'F' ? ~fields[4] : 0;
    }
    emit_on(decoder, &track, event);
}

static void deliver_gauge(struct kymo_decoder *decoder, struct kymo_trace_process *process,
                          const uint64_t *fields, struct kymo_trace_event *event)
{
    event->kind = KYMO_READ_COUNTER;
    event->value = (double)(int64_t)fields[2];
    struct kymo_trace_track track = { .name = (kymo_string_id)fields[1],
                                      .home = &(struct kymo_track_home){ .process = process } };
    emit_on(decoder, &track, event);
}

/* One process may change another's memory, which is then known only by its address space. */
static void deliver_rss(struct kymo_decoder *decoder, const uint64_t *fields,
                        struct kymo_trace_event *event)
{
    struct kymo_trace_thread *thread = fields[4]
                                           ? named_thread(decoder, fields[0], 0, event->time_ns)
                                           : kymo_map_get(&decoder->address_spaces, fields[3]);
    if (!thread || thread->ended || (!fields[4] && thread->tid == (pid_t)fields[0]))
        return;
    kymo_decoder_check(decoder, kymo_map_put(&decoder->address_spaces, fields[3], thread));
    if (thread->process)
        deliver_gauge(decoder, thread->process, fields, event);
}

static void deliver_cpu_event(struct kymo_decoder *decoder, struct kymo_decoded_cpu *cpu,
                              const struct kymo_queued *record, struct kymo_trace_event *event)
{
    event->cpu = cpu->index;
    if (record->kind == KYMO_QUEUED_SWITCH)
        deliver_switch(decoder, cpu, record->fields, event);
    else if (record->kind == KYMO_QUEUED_WAKING)
        deliver_waking(decoder, cpu, record->fields, event);
    else if (record->kind == KYMO_QUEUED_SAMPLE)
        deliver_sample(decoder, record->fields, event);
    else if (record->kind == KYMO_QUEUED_FORK)
        deliver_fork(decoder, record->fields, event);
    else if (record->kind == KYMO_QUEUED_TRACEPOINT)
        deliver_tracepoint(decoder, record->fields, event);
    else if (record->kind == KYMO_QUEUED_MARKER)
        deliver_marker(decoder, record->fields, event);
    else
        deliver_rss(decoder, record->fields, event);
}

/* kymo stamps a thread's descriptor with the thread's start. */
static void note_descriptor(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                            const struct kymo_queued *record)
{
    const struct kymo_trace *trace = decoder->trace;
    kymo_decoder_name_task(decoder, track, (kymo_string_id)record->fields[0]);
    if (decoder->is_kymos && record->fields[1] && track->home->thread && trace->events &&
        record->time_ns > trace->start_ns) {
        track->home->thread->born = true;
        touch(track->home->thread, record->time_ns);
    }
}

static void note_process(struct kymo_decoder *decoder, const uint64_t *fields)
{
    pid_t pid = (pid_t)fields[0];
    struct kymo_trace_thread *thread = kymo_decoder_thread(decoder, pid, pid, 0);
    struct kymo_trace_process *process = thread ? thread->process : NULL;
    if (!process)
        return;
    if (!process->parent && (pid_t)fields[1] != pid)
        process->parent = kymo_decoder_process(decoder, (pid_t)fields[1]);
    if (fields[2]) {
        process->name = (kymo_string_id)fields[2];
        process->command = (kymo_string_id)fields[3];
    }
}

static void note_thread(struct kymo_decoder *decoder, const uint64_t *fields)
{
    struct kymo_trace_thread *thread =
        kymo_decoder_thread(decoder, (pid_t)fields[2], (pid_t)fields[0], 0);
    if (thread && fields[1])
        thread->name = (kymo_string_id)fields[1];
}

static inline void deliver(struct kymo_decoder *decoder, struct kymo_stream *stream,
                           const struct kymo_queued *record)
{
    struct kymo_trace_event event = { .time_ns = record->time_ns, .arguments = record->tail };
    const uint64_t *fields = record->fields;
    if (record->kind <= KYMO_QUEUED_COUNTER) {
        event.kind = (enum kymo_trace_event_kind)record->kind;
        deliver_track_event(decoder, KYMO_CONTAINER_OF(stream, struct kymo_trace_track, events),
                            record, &event);
    } else if (record->kind == KYMO_QUEUED_DESCRIBE) {
        note_descriptor(decoder,
                        KYMO_CONTAINER_OF(stream, struct kymo_track_extras, descriptors)->track,
                        record);
    } else if (record->kind == KYMO_QUEUED_EARLY_END) {
        event.kind = KYMO_READ_END;
        deliver_track_event(decoder,
                            KYMO_CONTAINER_OF(stream, struct kymo_track_extras, early_ends)->track,
                            record, &event);
    } else if (record->kind <= KYMO_QUEUED_RSS) {
        deliver_cpu_event(decoder, KYMO_CONTAINER_OF(stream, struct kymo_cpu_stream, stream)->cpu,
                          record, &event);
    } else if (record->kind == KYMO_QUEUED_PROCESS) {
        note_process(decoder, fields);
    } else if (record->kind == KYMO_QUEUED_THREAD) {
        note_thread(decoder, fields);
    } else {
        deliver_gauge(decoder, kymo_decoder_process(decoder, (pid_t)fields[0]), fields, &event);
    }
}

bool kymo_decoder_deliver(struct kymo_decoder *decoder, uint64_t until_ns, size_t limit)
{
    struct kymo_queued record;
    for (; limit && !decoder->failure; limit--) {
        struct kymo_stream *stream = kymo_queue_pop(&decoder->queue, until_ns, &record);
        if (!stream)
            return false;
        deliver(decoder, stream, &record);
    }
    return true;
}
