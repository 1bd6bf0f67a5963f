#include "import/pt/trail.h"

static const struct kymo_pt_place nowhere;

bool kymo_pt_trail_start(struct kymo_pt_trail *trail)
{
    const struct kymo_pt_tasks *tasks = &trail->recording->tasks;
    const struct kymo_pt_stream *stream = trail->piece->stream;
    trail->time_ns = trail->anchored_ns = trail->piece->start_ns;
    trail->is_paused = true;
    trail->task = kymo_pt_tasks_find(tasks, stream->tid);
    trail->switches = kymo_pt_tasks_on(tasks, stream->cpu);
    trail->path = calloc(1, sizeof(*trail->path));
    return trail->path;
}

void kymo_pt_trail_tick(struct kymo_pt_trail *trail, uint64_t tsc)
{
    if (tsc == trail->tsc || !tsc || !trail->is_timed)
        return;
    trail->tsc = tsc;
    uint64_t time_ns = kymo_pt_time_ns(&trail->recording->clock, trail->piece->stream, tsc);
    trail->time_ns = KYMO_MAX(trail->time_ns, KYMO_MIN(time_ns, trail->piece->next_ns));
}

void kymo_pt_trail_anchor(struct kymo_pt_trail *trail)
{
    struct kymo_pt_path *path = trail->path;
    /* Only a time that comes while tracing is off shows that the pause took it. */
    struct kymo_pt_anchor anchor = { path->moves.count - 1, trail->time_ns, trail->is_paused };
    trail->failed |= !KYMO_ARRAY_PUSH(&path->anchors, anchor);
    trail->anchored_ns = trail->time_ns;
}

static void add_run(struct kymo_pt_trail *trail, const struct kymo_pt_task *task)
{
    bool has_times = trail->is_timed && !trail->recording->tasks_untimed;
    trail->task = task;
    trail->layout =
        task ? kymo_pt_task_layout(task, has_times ? trail->time_ns : UINT64_MAX) : NULL;
    struct kymo_pt_run run = { trail->path->moves.count, task, task ? trail->layout->program : 0 };
    trail->failed |= !KYMO_ARRAY_PUSH(&trail->path->runs, run);
}

/* The threads that came onto the CPU while its trace was being lost have a gap too. */
static void end_loss(struct kymo_pt_trail *trail)
{
    const struct kymo_pt_history *switches = trail->switches;
    uint64_t now_ns = trail->time_ns;
    if (trail->is_losing && switches) {
        for (size_t i = kymo_pt_history_at(switches, trail->anchored_ns) + 1;
             i < switches->count && switches->items[i].time_ns <= now_ns; i++) {
            trail->time_ns = switches->items[i].time_ns;
            add_run(trail, switches->items[i].value);
            kymo_pt_trail_move(trail, trail->loss, 0, &nowhere);
        }
    }
    trail->time_ns = now_ns;
    trail->is_losing = false;
}

void kymo_pt_trail_start_run(struct kymo_pt_trail *trail)
{
    const struct kymo_pt_history *switches = trail->switches;
    end_loss(trail);
    add_run(trail, switches ? switches->items[kymo_pt_history_at(switches, trail->time_ns)].value
                            : trail->task);
}

void kymo_pt_trail_pause(struct kymo_pt_trail *trail, enum kymo_pt_move_kind kind, uint64_t address)
{
    if (trail->is_paused)
        kymo_pt_trail_start_run(trail);
    kymo_pt_trail_move(trail, kind, address, &nowhere);
    trail->is_paused = true;
    trail->is_losing =
        kind == KYMO_PT_OVERFLOW || kind == KYMO_PT_LOST_DATA || kind == KYMO_PT_BAD_TRACE;
    trail->loss = kind;
}

struct kymo_pt_path *kymo_pt_trail_finish(struct kymo_pt_trail *trail)
{
    const struct kymo_pt_piece *piece = trail->piece;
    if (piece->ends_in_loss)
        kymo_pt_trail_pause(trail, KYMO_PT_LOST_DATA, 0);
    if (trail->is_timed && (piece->next_ns < KYMO_PT_LATEST_NS || trail->is_losing))
        trail->time_ns = piece->next_ns;
    end_loss(trail);
    if (!trail->is_paused)
        kymo_pt_trail_move(trail, KYMO_PT_TICK, 0, &nowhere);
    if (trail->failed) {
        kymo_pt_path_destroy(trail->path);
        return NULL;
    }
    if (trail->is_timed)
        kymo_pt_path_time(trail->path, piece->start_ns, piece->next_ns);
    return trail->path;
}
