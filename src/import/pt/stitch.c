#include "import/pt/stitch.h"

/* Enough to make up for writing each name again, and few enough to share among threads. */
#define STEPS_PER_CHUNK 65536

bool kymo_pt_stitcher_init(struct kymo_pt_stitcher *stitcher, const struct kymo_pt_tasks *tasks,
                           bool has_exits, struct kymo_pt_spool *spool, uint64_t min_duration_ns)
{
    *stitcher = (struct kymo_pt_stitcher){
        .slicer = { .spool = spool, .min_duration_ns = min_duration_ns },
        .threads = calloc(tasks->all.count + 1, sizeof(*stitcher->threads)),
    };
    if (!stitcher->threads)
        return false;
    stitcher->thread_count = tasks->all.count;
    for (size_t i = 0; i < tasks->all.count; i++) {
        stitcher->threads[i].stack.lane.track_uuid = tasks->all.items[i]->thread->track_uuid;
        stitcher->threads[i].exit_ns = has_exits ? tasks->all.items[i]->exit_ns : 0;
    }
    return true;
}

void kymo_pt_stitcher_deinit(struct kymo_pt_stitcher *stitcher)
{
    for (size_t i = 0; i < stitcher->thread_count; i++)
        kymo_pt_stack_deinit(&stitcher->threads[i].stack);
    free(stitcher->threads);
    KYMO_ARRAY_FOREACH(strand, &stitcher->strands)
        kymo_pt_path_destroy(strand->path);
    free(stitcher->strands.items);
}

/* Of the strand's next run. One with no moves is due at once. */
static uint64_t due_ns(const struct kymo_pt_strand *strand)
{
    const struct kymo_pt_path *path = strand->path;
    size_t first = path->runs.items[strand->run].first;
    return first < path->moves.count ? path->moves.items[first].time_ns + strand->offset_ns : 0;
}

static void follow_run(struct kymo_pt_stitcher *stitcher, const struct kymo_pt_strand *strand)
{
    const struct kymo_pt_path *path = strand->path;
    const struct kymo_pt_run *run = &path->runs.items[strand->run];
    size_t end = strand->run + 1 < path->runs.count ? run[1].first : path->moves.count;
    if (end == run->first)
        return;
    stitcher->slicer.gaps += !run->task && !stitcher->is_astray;
    stitcher->is_astray = !run->task;
    if (!run->task)
        return;

    struct kymo_pt_thread *thread = &stitcher->threads[run->task->index];
    if (thread->program != run->program) {
        thread->stack.time_ns = KYMO_MAX(thread->stack.time_ns, due_ns(strand));
        kymo_pt_stack_end(&thread->stack, &stitcher->slicer);
        thread->program = run->program;
    }
    kymo_pt_stack_follow(&thread->stack, &stitcher->slicer, path->moves.items + run->first,
                         end - run->first, strand->offset_ns);
    stitcher->last_ns = KYMO_MAX(stitcher->last_ns, thread->stack.time_ns);
}

/* The slices of a thread that has exited end in the chunk of that time, not in the last. */
static struct kymo_error *flush(struct kymo_pt_stitcher *stitcher, uint64_t settled_ns)
{
    for (size_t i = 0; i < stitcher->thread_count; i++) {
        struct kymo_pt_thread *thread = &stitcher->threads[i];
        if (thread->exit_ns && thread->exit_ns < settled_ns) {
            kymo_pt_stack_end(&thread->stack, &stitcher->slicer);
            thread->exit_ns = 0;
        }
    }
    return kymo_pt_spool_flush(stitcher->slicer.spool, settled_ns);
}

static struct kymo_error *follow_until(struct kymo_pt_stitcher *stitcher, uint64_t horizon_ns)
{
    struct kymo_pt_spool *spool = stitcher->slicer.spool;
    while (stitcher->strands.count) {
        struct kymo_pt_strand *next = stitcher->strands.items;
        KYMO_ARRAY_FOREACH(strand, &stitcher->strands)
            next = due_ns(strand) < due_ns(next) ? strand : next;
        if (due_ns(next) > horizon_ns)
            break;
        struct kymo_error *err =
            spool->waiting >= STEPS_PER_CHUNK ? flush(stitcher, due_ns(next)) : NULL;
        if (err)
            return err;
        follow_run(stitcher, next);
        if (++next->run < next->path->runs.count)
            continue;
        kymo_pt_path_destroy(next->path);
        const struct kymo_pt_strand *last = &stitcher->strands.items[--stitcher->strands.count];
        memmove(next, next + 1, (size_t)(last - next) * sizeof(*next));
    }
    return stitcher->slicer.failed ? kymo_error_no_memory() : NULL;
}

struct kymo_error *kymo_pt_stitcher_add(struct kymo_pt_stitcher *stitcher,
                                        struct kymo_pt_path *path, uint64_t offset_ns,
                                        uint64_t horizon_ns)
{
    stitcher->instructions += path->instructions;
    stitcher->calls += path->calls;
    struct kymo_pt_strand strand = { path, 0, offset_ns };
    if (!path->runs.count || !KYMO_ARRAY_PUSH(&stitcher->strands, strand)) {
        stitcher->slicer.failed |= path->runs.count > 0;
        kymo_pt_path_destroy(path);
    }
    return follow_until(stitcher, horizon_ns);
}

struct kymo_error *kymo_pt_stitcher_finish(struct kymo_pt_stitcher *stitcher)
{
    struct kymo_error *err = follow_until(stitcher, UINT64_MAX);
    if (err)
        return err;
    for (size_t i = 0; i < stitcher->thread_count; i++)
        kymo_pt_stack_end(&stitcher->threads[i].stack, &stitcher->slicer);
    return kymo_pt_spool_flush(stitcher->slicer.spool, 0);
}
