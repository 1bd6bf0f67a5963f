#include "recorder/stream.h"

#include "recorder/history.h"

struct kymo_stream {
    struct kymo_stream_options options;
    pthread_t thread;
    bool started;

    /* The stream thread's. */
    struct kymo_output output;
    struct kymo_stream_totals earlier_parts;
    struct kymo_error *failure;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct kymo_history queue;
    uint64_t flush_ns; /* nonzero while a flush is wanted */
    uint64_t end_ns;   /* nonzero once the end is known */
    uint64_t named_ns; /* tasks that exited before this are in the trace */
    struct kymo_stream_totals totals;
};

/* What the thread does next: a block if there is one, else the end, else a flush. */
struct work {
    struct kymo_block *block;
    uint64_t watermark_ns, end_ns;
    struct kymo_evicted evicted[KYMO_SOURCES_MAX];
};

/* A block that stands for kymo_stream_cut(). */
static const struct kymo_block_type cut_type;

static struct kymo_stream_totals totals_with(const struct kymo_stream *stream, uint64_t part_bytes)
{
    struct kymo_stream_totals totals = stream->earlier_parts;
    for (size_t i = 0; i < KYMO_SOURCES_MAX; i++) {
        totals.counts[i].events += stream->output.counts[i].events;
        totals.counts[i].lost += stream->output.counts[i].lost;
    }
    totals.bytes += part_bytes;
    totals.parts++;
    return totals;
}

static void take_work(struct kymo_stream *stream, struct work *work)
{
    pthread_mutex_lock(&stream->lock);
    stream->totals = totals_with(stream, stream->output.writer.bytes_written);
    stream->named_ns = KYMO_MAX(stream->named_ns, work->watermark_ns);
    while (TAILQ_EMPTY(&stream->queue.entries) && !stream->flush_ns && !stream->end_ns)
        pthread_cond_wait(&stream->changed, &stream->lock);

    work->block = kymo_history_take(&stream->queue, &work->watermark_ns);
    work->end_ns = stream->end_ns;
    if (!work->block) {
        stream->named_ns =
            KYMO_MAX(stream->named_ns, kymo_clock_before(stream->flush_ns, KYMO_SECOND));
        stream->flush_ns = 0;
    }
    memcpy(work->evicted, stream->queue.evicted, sizeof(work->evicted));
    memset(stream->queue.evicted, 0, sizeof(stream->queue.evicted));
    pthread_mutex_unlock(&stream->lock);
}

/*
 * Encodes until the part is full or cut, a write fails or the stream ends. Returns where the
 * part ends, and whether another follows.
 */
static uint64_t fill_part(struct kymo_stream *stream, bool *more)
{
    struct kymo_output *output = &stream->output;
    struct work work = { 0 };
    for (uint64_t flushed_ns = 0; !output->writer.failure;) {
        take_work(stream, &work);
        kymo_output_advance(output, work.watermark_ns);
        for (unsigned i = 0; i < KYMO_SOURCE_OWN; i++)
            kymo_output_lose(output, i, work.evicted[i].events, work.evicted[i].until_ns);

        if (!work.block && work.end_ns)
            return work.end_ns;
        if (work.block && work.block->type == &cut_type) {
            uint64_t cut_ns = work.block->first_ns;
            kymo_block_unref(work.block);
            *more = true;
            return cut_ns;
        }
        if (work.block)
            kymo_output_encode(output, work.block);
        /* Even with a backlog, a killed recorder leaves a file that is nearly up to date. */
        if (!work.block || work.watermark_ns >= flushed_ns + 2 * KYMO_TICK_NS) {
            kymo_writer_emit(&output->writer);
            flushed_ns = work.watermark_ns;
        }
        kymo_block_unref(work.block);

        if (work.block && stream->options.part_bytes &&
            output->writer.bytes_written >= stream->options.part_bytes) {
            *more = true;
            return work.watermark_ns;
        }
    }
    return work.watermark_ns;
}

static struct kymo_error *write_part(struct kymo_stream *stream, bool *more)
{
    struct kymo_destination *destination = stream->options.destination;
    int fd;
    const char *name;
    struct kymo_error *err = destination->open(destination, &fd, &name);
    if (err)
        return err;

    err = kymo_output_init(&stream->output, fd, name, &stream->options.output);
    if (!err) {
        stream->output.writer.make_room = destination->make_room;
        stream->output.writer.room_context = destination;
        uint64_t bytes, to_ns = fill_part(stream, more);
        err = kymo_output_finish(&stream->output, to_ns, &bytes);
        stream->earlier_parts = totals_with(stream, bytes);
        stream->options.output.from_ns = KYMO_MAX(stream->options.output.from_ns, to_ns);
    }
    return kymo_error_first(err, destination->close(destination, !err));
}

static void *run(void *argument)
{
    struct kymo_stream *stream = argument;
    for (bool more = true; more && !stream->failure;) {
        more = false;
        stream->failure = write_part(stream, &more);
    }
    kymo_bell_ring(stream->options.done);
    return NULL;
}

struct kymo_error *kymo_stream_create(const struct kymo_stream_options *options,
                                      struct kymo_stream **out)
{
    struct kymo_stream *stream = calloc(1, sizeof(*stream));
    if (!stream)
        return kymo_error_no_memory();
    stream->options = *options;
    stream->named_ns = options->output.from_ns;
    pthread_mutex_init(&stream->lock, NULL);
    pthread_cond_init(&stream->changed, NULL);
    kymo_history_init(&stream->queue, options->memory);
    *out = stream;
    return NULL;
}

void kymo_stream_start(struct kymo_stream *stream)
{
    struct kymo_error *err = kymo_thread_start("kymo-encode", run, stream, &stream->thread);
    stream->started = !err;
    if (err) {
        stream->failure = err;
        kymo_bell_ring(stream->options.done);
    }
}

static void unlock_and_wake(struct kymo_stream *stream)
{
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->changed);
}

void kymo_stream_add(struct kymo_stream *stream, struct kymo_block *block, uint64_t watermark_ns)
{
    pthread_mutex_lock(&stream->lock);
    kymo_history_add(&stream->queue, block, watermark_ns);
    unlock_and_wake(stream);
}

uint64_t kymo_stream_flush(struct kymo_stream *stream, uint64_t time_ns)
{
    pthread_mutex_lock(&stream->lock);
    stream->flush_ns = time_ns;
    uint64_t named_ns = stream->named_ns;
    unlock_and_wake(stream);
    return named_ns;
}

void kymo_stream_cut(struct kymo_stream *stream, uint64_t time_ns)
{
    struct kymo_block *cut = kymo_block_create(&cut_type, sizeof(*cut));
    if (cut) {
        cut->first_ns = cut->last_ns = time_ns;
        kymo_stream_add(stream, cut, 0);
    }
}

void kymo_stream_end(struct kymo_stream *stream, uint64_t time_ns)
{
    pthread_mutex_lock(&stream->lock);
    if (!stream->end_ns)
        stream->end_ns = time_ns;
    unlock_and_wake(stream);
}

struct kymo_stream_totals kymo_stream_totals(struct kymo_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    struct kymo_stream_totals totals = stream->totals;
    pthread_mutex_unlock(&stream->lock);
    return totals;
}

struct kymo_error *kymo_stream_finish(struct kymo_stream *stream, struct kymo_stream_totals *totals)
{
    kymo_stream_end(stream, kymo_clock_now());
    if (stream->started)
        pthread_join(stream->thread, NULL);
    *totals = stream->earlier_parts;
    struct kymo_error *failure = stream->failure;
    kymo_history_deinit(&stream->queue);
    pthread_cond_destroy(&stream->changed);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
    return failure;
}
