#include "import/pt/convert.h"

#include <sched.h>

#include "import/pt/decode.h"
#include "import/pt/encode.h"
#include "import/pt/pool.h"
#include "import/pt/stitch.h"

struct kymo_pt_conversion {
    const struct kymo_pt_recording *recording;
    unsigned threads;
    uint64_t start_ns;
    struct kymo_pt_pieces pieces;
    struct kymo_pt_view *views; /* one for each thread */
    struct kymo_pt_spool spool;
    struct kymo_pt_stitcher stitcher;
};

static void *decode_piece(void *context, unsigned worker, size_t index)
{
    struct kymo_pt_conversion *conversion = context;
    return kymo_pt_decode(conversion->recording, &conversion->pieces.all.items[index],
                          conversion->pieces.is_timed, &conversion->views[worker]);
}

static struct kymo_error *stitch_path(void *context, size_t index, void *path)
{
    struct kymo_pt_conversion *conversion = context;
    struct kymo_pt_stitcher *stitcher = &conversion->stitcher;
    const struct kymo_pt_pieces *pieces = &conversion->pieces;
    kymo_pt_recording_pass(conversion->recording, index);
    if (!pieces->is_timed)
        return kymo_pt_stitcher_add(stitcher, path, conversion->start_ns + stitcher->instructions,
                                    UINT64_MAX);
    bool is_last = index + 1 == pieces->all.count;
    return kymo_pt_stitcher_add(stitcher, path, 0,
                                is_last ? UINT64_MAX : pieces->all.items[index + 1].start_ns);
}

static void discard_path(void *path)
{
    kymo_pt_path_destroy(path);
}

static struct kymo_error *decode(struct kymo_pt_conversion *conversion)
{
    KYMO_AUTO_FREE struct kymo_pt_view *views = calloc(conversion->threads, sizeof(*views));
    if (!views)
        return kymo_error_no_memory();
    conversion->views = views;
    struct kymo_pt_jobs jobs = { conversion->pieces.all.count,
                                 conversion->threads,
                                 conversion,
                                 decode_piece,
                                 stitch_path,
                                 discard_path };
    struct kymo_error *err = kymo_pt_jobs_run(&jobs);
    for (unsigned i = 0; i < conversion->threads; i++)
        kymo_pt_view_deinit(&views[i]);
    return err ? err : kymo_pt_stitcher_finish(&conversion->stitcher);
}

static unsigned count_threads(unsigned wanted)
{
    cpu_set_t cpus;
    if (!wanted)
        wanted = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? (unsigned)CPU_COUNT(&cpus)
                                                                : KYMO_PT_THREADS_MAX;
    return KYMO_MIN(wanted, KYMO_PT_THREADS_MAX);
}

struct kymo_error *kymo_pt_convert(struct kymo_pt_recording *recording,
                                   const struct kymo_pt_options *options, uint64_t start_ns,
                                   struct kymo_pt_summary *summary, struct kymo_pt_conversion **out)
{
    struct kymo_pt_conversion *conversion = *out = calloc(1, sizeof(*conversion));
    if (!conversion)
        return kymo_error_no_memory();
    conversion->recording = recording;
    conversion->threads = count_threads(options->threads);
    conversion->start_ns = start_ns;
    struct kymo_error *err = kymo_pt_spool_init(&conversion->spool);
    if (err)
        return err;
    struct kymo_pt_stitcher *stitcher = &conversion->stitcher;
    const struct kymo_pt_pieces *pieces = &conversion->pieces;
    uint64_t piece_size = options->piece_size ? options->piece_size : KYMO_PT_PIECE_SIZE;
    if (recording->tasks.failed || !kymo_pt_cut(recording, piece_size, &conversion->pieces) ||
        !kymo_pt_stitcher_init(stitcher, &recording->tasks,
                               pieces->is_timed && !recording->tasks_untimed, &conversion->spool,
                               options->min_duration_ns))
        return kymo_error_no_memory();

    err = decode(conversion);
    *summary = (struct kymo_pt_summary){
        .instructions = stitcher->instructions,
        .calls = stitcher->calls,
        .gaps = stitcher->slicer.gaps,
        .first_ns = pieces->is_timed ? pieces->all.items[0].start_ns : start_ns,
        .last_ns = stitcher->last_ns,
        .has_sync_point = pieces->all.count,
        .is_timed = pieces->is_timed,
    };
    return err;
}

void kymo_pt_conversion_destroy(struct kymo_pt_conversion *conversion)
{
    if (!conversion)
        return;
    kymo_pt_stitcher_deinit(&conversion->stitcher);
    kymo_pt_spool_deinit(&conversion->spool);
    free(conversion->pieces.all.items);
    free(conversion);
}

struct kymo_error *kymo_pt_conversion_write(struct kymo_pt_conversion *conversion,
                                            struct kymo_output *output,
                                            struct kymo_pt_summary *summary)
{
    const struct kymo_pt_tasks *tasks = &conversion->recording->tasks;
    for (size_t i = 0; i < tasks->all.count; i++)
        if (conversion->stitcher.threads[i].program)
            kymo_thread_describe(tasks->all.items[i]->thread, &output->writer);
    return kymo_pt_encode(&conversion->spool, conversion->threads, output, &summary->too_deep);
}
