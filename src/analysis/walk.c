#include "analysis/walk.h"

struct open_slice {
    uint64_t begin_ns, inner_ns;
    size_t arguments_start;
    kymo_string_id name, category;
    kymo_stack_id stack;
    uint32_t ordinal;
};

struct slice_stack {
    KYMO_ARRAY(struct open_slice) open;
    struct kymo_buffer arguments; /* of the open slices */
    uint32_t next_spare;
};

/* What a track did before the window. */
struct track_past {
    double held_value; /* a counter's */
    uint64_t last_begin_ns;
    uint32_t begins; /* at that time */
    bool holds_value;
};

struct thread_state {
    uint64_t since_ns;
    enum kymo_state state;
    uint32_t cpu;
    uint32_t switch_bits;    /* of the switch that began this stretch, if one did */
    uint64_t reclaim_end_ns; /* of the latest */
};

struct walk {
    const struct kymo_query *query;
    struct kymo_visitor visitor;
    void *context;
    struct kymo_trace *trace;
    struct kymo_selection *selection;
    bool has_started, in_window;
    uint64_t scheduling_from_ns;
    kymo_string_id recorder, wait, reclaim, life; /* categories */
    /* A track has a stack only while something is open, since most are never used again. */
    KYMO_ARRAY(uint32_t) stack_places; /* by track: an index in `stacks` plus one, or 0 */
    KYMO_ARRAY(struct slice_stack) stacks;
    uint32_t first_spare;                /* a place in `stacks`, or 0 */
    KYMO_ARRAY(struct track_past) pasts; /* by track */
    KYMO_ARRAY(struct thread_state) threads;
    KYMO_ARRAY(struct kymo_trace_thread *) running; /* by CPU */
    KYMO_ARRAY(uint64_t) deaths;                    /* by process: when its life ended, or 0 */
    struct kymo_map parsed_stacks;                  /* by the id of their text */
};

/* Machine-wide counters, such as free memory, concern every process. */
static inline bool has_track(const struct walk *walk, const struct kymo_trace_track *track,
                             bool is_counter)
{
    if (track->home->thread)
        return kymo_selection_has_thread(walk->selection, track->home->thread);
    if (track->home->process)
        return kymo_selection_has_process(walk->selection, track->home->process);
    return is_counter || !walk->selection->processes;
}

/* A stack comes as an id, or else as text. */
static kymo_stack_id stack_argument(struct walk *walk, struct kymo_cursor arguments,
                                    const char *id_name, const char *name)
{
    uint64_t id = (uint64_t)kymo_arguments_number(walk->trace, arguments, id_name);
    if (id && id < walk->trace->stacks.count)
        return (kymo_stack_id)id;
    kymo_string_id text = kymo_arguments_long_text(walk->trace, arguments, name);
    kymo_stack_id stack = (kymo_stack_id)kymo_map_get_number(&walk->parsed_stacks, text);
    if (!stack) {
        stack = kymo_trace_parse_stack(walk->trace, text);
        if (stack && !kymo_map_put_number(&walk->parsed_stacks, text, stack))
            walk->trace->out_of_memory = true;
    }
    return stack;
}

static void describe_wait(struct walk *walk, struct kymo_slice *wait)
{
    wait->waker_tid = (pid_t)kymo_arguments_number(walk->trace, wait->arguments, "waker_tid");
    wait->waker_stack = stack_argument(walk, wait->arguments, "waker_callstack", "waker_stack");
    wait->stack = stack_argument(walk, wait->arguments, "callstack", "stack");
}

static inline enum kymo_slice_kind kind_of(const struct walk *walk, kymo_string_id category)
{
    return category == walk->wait      ? KYMO_SLICE_WAIT
           : category == walk->reclaim ? KYMO_SLICE_RECLAIM
           : category == walk->life    ? KYMO_SLICE_LIFE
                                       : KYMO_SLICE_SPAN;
}

/* A trace may hold one stall twice: as a slice, and as the kernel's own pair of events. */
static struct kymo_error *visit_reclaim(struct walk *walk, const struct kymo_slice *slice)
{
    if (slice->track->home->thread && !slice->depth) {
        struct thread_state *state =
            KYMO_ARRAY_SLOT(&walk->threads, slice->track->home->thread->index);
        if (!state || slice->begin_ns < state->reclaim_end_ns)
            return kymo_error_unless(state);
        state->reclaim_end_ns = slice->end_ns;
    }
    return walk->visitor.slice(walk->context, slice);
}

static void note_death(struct walk *walk, const struct kymo_trace_process *process,
                       uint64_t time_ns)
{
    uint64_t *death_ns = process ? KYMO_ARRAY_SLOT(&walk->deaths, process->index) : NULL;
    if (death_ns)
        *death_ns = time_ns;
    walk->trace->out_of_memory |= process && !death_ns;
}

/* What a track leaves open lasts no longer than its thread or its process. */
static uint64_t end_of_track(const struct walk *walk, const struct kymo_trace_track *track)
{
    const struct kymo_trace_thread *thread = track->home->thread;
    const struct kymo_trace_process *process = kymo_track_process(track);
    if (thread && thread->ended)
        return thread->last_ns;
    bool has_died =
        process && process->index < walk->deaths.count && walk->deaths.items[process->index];
    return has_died ? walk->deaths.items[process->index] : walk->trace->end_ns;
}

static inline struct kymo_error *close_slice(struct walk *walk, struct kymo_trace_track *track,
                                             uint64_t end_ns, bool finished)
{
    uint32_t *place = &walk->stack_places.items[track->index];
    struct slice_stack *state = &walk->stacks.items[*place - 1];
    const struct open_slice *open = &state->open.items[--state->open.count];
    end_ns = KYMO_MAX(end_ns, open->begin_ns);
    uint64_t duration_ns = end_ns - open->begin_ns;
    if (state->open.count) {
        state->open.items[state->open.count - 1].inner_ns += duration_ns;
    } else {
        state->next_spare = walk->first_spare;
        walk->first_spare = *place;
        *place = 0;
    }

    if (KYMO_UNLIKELY(open->category == walk->life) && finished)
        note_death(walk, kymo_track_process(track), end_ns);
    size_t arguments_size = state->arguments.size - open->arguments_start;
    state->arguments.size = open->arguments_start;
    if (end_ns < walk->selection->from_ns || open->begin_ns > walk->selection->to_ns)
        return NULL;
    struct kymo_slice slice = {
        .kind = kind_of(walk, open->category),
        .track = track,
        .name = open->name,
        .category = open->category,
        .begin_ns = open->begin_ns,
        .end_ns = end_ns,
        .self_ns = duration_ns - KYMO_MIN(open->inner_ns, duration_ns),
        .depth = state->open.count,
        .ordinal = open->ordinal,
        .finished = finished,
        .stack = open->stack,
    };
    if (arguments_size)
        slice.arguments =
            kymo_cursor_over(state->arguments.data + open->arguments_start, arguments_size);
    if (slice.kind == KYMO_SLICE_RECLAIM)
        return visit_reclaim(walk, &slice);
    if (slice.kind == KYMO_SLICE_WAIT)
        describe_wait(walk, &slice);
    return walk->visitor.slice(walk->context, &slice);
}

/* A stack for a track that has none. Its first slice must follow. */
static struct slice_stack *take_stack(struct walk *walk, uint32_t *place)
{
    *place = walk->first_spare ? walk->first_spare : (uint32_t)walk->stacks.count + 1;
    struct slice_stack *stack = KYMO_ARRAY_SLOT(&walk->stacks, *place - 1);
    if (stack)
        walk->first_spare = stack->next_spare;
    return stack;
}

static bool count_early_begin(struct walk *walk, const struct kymo_trace_event *event,
                              uint32_t *ordinal)
{
    struct track_past *past = KYMO_ARRAY_SLOT(&walk->pasts, event->track->index);
    if (!past)
        return false;
    if (event->time_ns != past->last_begin_ns)
        past->begins = 0;
    past->last_begin_ns = event->time_ns;
    *ordinal = past->begins++;
    return true;
}

static struct kymo_error *on_slice_event(struct walk *walk, const struct kymo_trace_event *event)
{
    if (!walk->visitor.slice || !has_track(walk, event->track, false))
        return NULL;
    uint32_t *place = KYMO_ARRAY_SLOT(&walk->stack_places, event->track->index);
    if (!place || (event->kind == KYMO_READ_END && !*place))
        return kymo_error_unless(place);
    struct slice_stack *stack = *place ? &walk->stacks.items[*place - 1] : take_stack(walk, place);
    if (!stack)
        return kymo_error_no_memory();
    size_t start = stack->arguments.size;
    kymo_buffer_append(&stack->arguments, event->arguments.at, kymo_cursor_left(&event->arguments));
    if (stack->arguments.failed)
        return kymo_error_no_memory();
    if (event->kind == KYMO_READ_END)
        return close_slice(walk, event->track, event->time_ns, true);
    uint32_t ordinal = 0;
    if (event->time_ns < walk->selection->from_ns && !count_early_begin(walk, event, &ordinal))
        return kymo_error_no_memory();
    struct open_slice open = { event->time_ns, 0,      start, event->name, event->category,
                               event->stack,   ordinal };
    return kymo_error_unless(KYMO_ARRAY_PUSH(&stack->open, open));
}

/* Ends the thread's stretch, which the caller has begun to describe, and starts one of `next`. */
static inline struct kymo_error *change_state(struct walk *walk, struct kymo_stretch *ended,
                                              enum kymo_state next)
{
    struct thread_state *state = KYMO_ARRAY_SLOT(&walk->threads, ended->thread->index);
    if (!state)
        return kymo_error_no_memory();
    const struct kymo_selection *selection = walk->selection;
    uint64_t now_ns = KYMO_MAX(ended->end_ns, state->since_ns), since_ns = state->since_ns;
    ended->state = state->state;
    if (next != KYMO_STATE_RUNNING || state->state == KYMO_STATE_RUNNING) {
        uint32_t cpu = ended->cpu;
        ended->cpu = state->cpu;
        state->cpu = next == KYMO_STATE_RUNNING ? cpu : state->cpu;
    } else {
        state->cpu = ended->cpu;
    }
    state->since_ns = now_ns;
    state->state = next;
    ended->was_stopped = state->switch_bits & KYMO_TASK_STOPPED;
    state->switch_bits = 0;

    if (!ended->state || now_ns < selection->from_ns || since_ns > selection->to_ns ||
        !kymo_selection_has_thread(selection, ended->thread))
        return NULL;
    ended->begin_ns = KYMO_MAX(since_ns, selection->from_ns);
    ended->end_ns = KYMO_MIN(now_ns, selection->to_ns);
    return walk->visitor.stretch(walk->context, ended);
}

static inline enum kymo_state state_of(const struct walk *walk,
                                       const struct kymo_trace_thread *thread)
{
    return thread->index < walk->threads.count ? walk->threads.items[thread->index].state
                                               : KYMO_STATE_UNKNOWN;
}

static inline enum kymo_state state_after_switch(uint32_t bits)
{
    return bits & (KYMO_TASK_DEAD | KYMO_TASK_UNSEEN) ? KYMO_STATE_UNKNOWN
           : !(bits & KYMO_TASK_NOT_RUNNABLE)         ? KYMO_STATE_RUNNABLE
           : bits & KYMO_TASK_UNINTERRUPTIBLE         ? KYMO_STATE_UNINTERRUPTIBLE
                                                      : KYMO_STATE_SLEEPING;
}

/* Switches were lost, so what the thread has done since its last one is not known. */
static void forget_state(struct walk *walk, const struct kymo_trace_thread *thread)
{
    if (thread->index < walk->threads.count)
        walk->threads.items[thread->index].state = KYMO_STATE_UNKNOWN;
}

static inline void infer_first_stretch(struct walk *walk, const struct kymo_trace_thread *thread,
                                       const struct kymo_trace_event *event, enum kymo_state state)
{
    if (KYMO_LIKELY(!walk->visitor.infers_first_stretch))
        return;
    if (!walk->scheduling_from_ns)
        walk->scheduling_from_ns = event->time_ns;
    struct thread_state *first =
        thread && !thread->born ? KYMO_ARRAY_SLOT(&walk->threads, thread->index) : NULL;
    if (first && !first->since_ns)
        *first = (struct thread_state){ walk->scheduling_from_ns, state, event->cpu, 0,
                                        first->reclaim_end_ns };
}

static struct kymo_error *on_switch(struct walk *walk, const struct kymo_trace_event *event)
{
    struct kymo_trace_thread **running = KYMO_ARRAY_SLOT(&walk->running, event->cpu);
    if (!running)
        return kymo_error_no_memory();
    if (KYMO_UNLIKELY(*running && *running != event->other) &&
        state_of(walk, *running) == KYMO_STATE_RUNNING &&
        walk->threads.items[(*running)->index].cpu == event->cpu)
        forget_state(walk, *running);
    if (!*running)
        infer_first_stretch(walk, event->other, event, KYMO_STATE_RUNNING);
    *running = event->thread;

    struct kymo_stretch ended = { .thread = event->other,
                                  .end_ns = event->time_ns,
                                  .finished = true };
    struct kymo_error *err = NULL;
    if (event->other) {
        if (KYMO_UNLIKELY(state_of(walk, event->other) != KYMO_STATE_RUNNING))
            forget_state(walk, event->other);
        err = change_state(walk, &ended, state_after_switch(event->state));
        if (!err)
            walk->threads.items[event->other->index].switch_bits = event->state;
    }
    if (err || !event->thread)
        return err;
    if (KYMO_UNLIKELY(event->state & KYMO_TASK_UNSEEN) &&
        state_of(walk, event->thread) == KYMO_STATE_RUNNABLE)
        forget_state(walk, event->thread);
    ended.thread = event->thread;
    ended.cpu = event->cpu;
    ended.end_ns = event->time_ns;
    return change_state(walk, &ended, KYMO_STATE_RUNNING);
}

static struct kymo_error *on_waking(struct walk *walk, const struct kymo_trace_event *event)
{
    infer_first_stretch(walk, event->thread, event, KYMO_STATE_SLEEPING);
    enum kymo_state state = state_of(walk, event->thread);
    /* One that was preempted on its way to sleep is woken too, which starts a stretch in Perfetto.
     */
    if (state == KYMO_STATE_RUNNING ||
        (state == KYMO_STATE_RUNNABLE && !walk->threads.items[event->thread->index].switch_bits))
        return NULL;
    struct kymo_stretch ended = { .thread = event->thread,
                                  .end_ns = event->time_ns,
                                  .waker = event->other,
                                  .was_woken = true,
                                  .finished = true };
    return change_state(walk, &ended, KYMO_STATE_RUNNABLE);
}

static struct kymo_error *on_point(struct walk *walk, const struct kymo_trace_event *event)
{
    const struct kymo_selection *selection = walk->selection;
    bool is_counter = event->kind == KYMO_READ_COUNTER;
    if (event->category == walk->recorder)
        return walk->visitor.event(walk->context, event);
    if (event->kind == KYMO_READ_SAMPLE &&
        !kymo_selection_has_sample(walk->selection, walk->trace, event) &&
        !walk->visitor.takes_every_measure)
        return NULL;
    if (event->time_ns > selection->to_ns ||
        !(event->track ? has_track(walk, event->track, is_counter)
                       : kymo_selection_has_thread(selection, event->thread)))
        return NULL;
    if (event->time_ns >= selection->from_ns)
        return walk->visitor.event(walk->context, event);
    if (!is_counter || !event->track)
        return NULL;
    struct track_past *past = KYMO_ARRAY_SLOT(&walk->pasts, event->track->index);
    if (past) {
        past->held_value = event->value;
        past->holds_value = true;
    }
    return kymo_error_unless(past);
}

static void start(struct walk *walk, uint64_t start_ns)
{
    const struct kymo_query *query = walk->query;
    struct kymo_selection *selection = walk->selection;
    if (query->from.is_set && !query->from.from_end)
        selection->from_ns = start_ns + query->from.offset_ns;
    if (query->to.is_set && !query->to.from_end)
        selection->to_ns = start_ns + query->to.offset_ns;
    walk->has_started = true;
}

static struct kymo_error *enter_window(struct walk *walk)
{
    walk->in_window = true;
    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < walk->pasts.count; i++) {
        if (!walk->pasts.items[i].holds_value)
            continue;
        struct kymo_trace_track *track = kymo_trace_track_at(walk->trace, i);
        struct kymo_trace_event event = { .kind = KYMO_READ_COUNTER,
                                          .time_ns = walk->selection->from_ns,
                                          .track = track,
                                          .thread = track->home->thread,
                                          .value = walk->pasts.items[i].held_value };
        err = walk->visitor.event(walk->context, &event);
    }
    return err;
}

static struct kymo_error *on_event(void *context, const struct kymo_trace_event *event)
{
    struct walk *walk = context;
    if (KYMO_UNLIKELY(!walk->in_window)) {
        if (!walk->has_started)
            start(walk, event->time_ns);
        struct kymo_error *err =
            event->time_ns >= walk->selection->from_ns ? enter_window(walk) : NULL;
        if (err)
            return err;
    }
    switch (event->kind) {
    case KYMO_READ_BEGIN:
    case KYMO_READ_END:
        return on_slice_event(walk, event);
    case KYMO_READ_SWITCH:
        return walk->visitor.stretch ? on_switch(walk, event) : NULL;
    case KYMO_READ_WAKING:
    case KYMO_READ_FORK:
        return walk->visitor.stretch ? on_waking(walk, event) : NULL;
    default:
        return walk->visitor.event ? on_point(walk, event) : NULL;
    }
}

static struct kymo_error *finish(struct walk *walk)
{
    const struct kymo_trace *trace = walk->trace;
    struct kymo_selection *selection = walk->selection;
    if (selection->from_ns > selection->to_ns)
        return kymo_error_format(KYMO_ERROR_INVALID, "--from is after --to");
    if (selection->from_ns > trace->end_ns || selection->to_ns < trace->start_ns)
        return kymo_error_format(
            KYMO_ERROR_INVALID, "--from and --to leave nothing of %s, which is %s long",
            walk->query->path, kymo_duration_format(trace->end_ns - trace->start_ns).text);
    struct kymo_error *err = NULL;
    for (size_t i = 0; i < walk->stack_places.count; i++) {
        while (!err && walk->stack_places.items[i]) {
            struct kymo_trace_track *track = kymo_trace_track_at(trace, i);
            err = close_slice(walk, track, end_of_track(walk, track), false);
        }
    }
    for (size_t i = 0; !err && walk->visitor.stretch && i < walk->threads.count; i++) {
        struct kymo_stretch ended = { .thread = trace->threads.items[i], .end_ns = trace->end_ns };
        err = change_state(walk, &ended, KYMO_STATE_UNKNOWN);
    }
    selection->from_ns = KYMO_MAX(selection->from_ns, trace->start_ns);
    selection->to_ns = KYMO_MIN(selection->to_ns, trace->end_ns);
    return err ? err : kymo_error_unless(!trace->out_of_memory);
}

static void walk_deinit(struct walk *walk)
{
    KYMO_ARRAY_FOREACH(stack, &walk->stacks) {
        free(stack->open.items);
        kymo_buffer_deinit(&stack->arguments);
    }
    free(walk->stack_places.items);
    free(walk->stacks.items);
    free(walk->pasts.items);
    free(walk->threads.items);
    free(walk->running.items);
    free(walk->deaths.items);
    kymo_map_deinit(&walk->parsed_stacks);
}

struct kymo_error *kymo_walk(const struct kymo_query *query, const struct kymo_visitor *visitor,
                             void *context, struct kymo_trace *trace,
                             struct kymo_selection *selection)
{
    KYMO_AUTO(walk_deinit)
    struct walk walk = {
        .query = query,
        .visitor = *visitor,
        .context = context,
        .trace = trace,
        .selection = selection,
        .recorder = kymo_trace_intern_text(trace, KYMO_CATEGORY_RECORDER),
        .wait = kymo_trace_intern_text(trace, KYMO_CATEGORY_WAIT),
        .reclaim = kymo_trace_intern_text(trace, KYMO_CATEGORY_RECLAIM),
        .life = kymo_trace_intern_text(trace, KYMO_CATEGORY_LIFE),
    };
    struct kymo_error *err = kymo_selection_prepare(query, selection);
    struct kymo_read_hooks hooks = query->hooks;
    hooks.ignores_arguments = visitor->ignores_arguments;
    if (!err)
        err = kymo_trace_read(trace, query->path, &hooks, on_event, &walk);
    return err ? err : finish(&walk);
}
