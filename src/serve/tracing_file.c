#include "serve/tracing_file.h"

#include "serve/notes.h"

void kymo_tracing_close(struct kymo_tracing *tracing)
{
    if (!tracing->stream)
        return;
    struct kymo_error *err = kymo_stream_finish(KYMO_TAKE_PTR(tracing->stream), &tracing->totals);
    /* Reaching max_file_size_bytes is an ordinary way to end. */
    tracing->is_full = err && err->code == KYMO_ERROR_LIMIT;
    if (tracing->is_full)
        kymo_error_destroy(err);
    else
        tracing->failure = kymo_error_first(tracing->failure, err);
}

static void on_stream_ended(void *context)
{
    struct kymo_tracing *tracing = context;
    kymo_tracing_close(tracing);
    tracing->written = true;
    kymo_tracing_stop(tracing, false);
    kymo_tracing_poke(tracing);
}

static struct kymo_error *open_stream(struct kymo_tracing *tracing)
{
    /* Room for all that the buffers hold, while the last write is still under way. */
    size_t memory = KYMO_MIB;
    for (size_t i = 0; i < tracing->store.count; i++)
        memory += 2 * tracing->store.buffers[i].history.limit;
    const struct kymo_stream_options options = {
        .output = kymo_tracing_output(tracing),
        .destination = tracing->options.destination,
        .memory = memory,
        .done = &tracing->stream_ended,
    };
    kymo_bell_deinit(&tracing->stream_ended); /* after an earlier failure */
    struct kymo_error *err =
        kymo_bell_init(&tracing->stream_ended, tracing->options.loop, on_stream_ended, tracing);
    err = err ?: kymo_stream_create(&options, &tracing->stream);
    if (!err)
        kymo_stream_start(tracing->stream);
    return err;
}

/* Takes a block that could not be made, too. */
static bool add(struct kymo_tracing *tracing, struct kymo_block *block, uint64_t watermark_ns)
{
    if (block)
        kymo_stream_add(tracing->stream, block, watermark_ns);
    return block;
}

static struct kymo_block *loss_block(unsigned source, uint64_t events)
{
    static const struct kymo_block_type nothing;
    struct kymo_block *block = kymo_block_create(&nothing, sizeof(*block));
    if (block) {
        block->source = source;
        block->lost = events;
    }
    return block;
}

struct kymo_error *kymo_tracing_write(struct kymo_tracing *tracing, bool last)
{
    if (tracing->written)
        return NULL;
    struct kymo_error *err = tracing->stream ? NULL : open_stream(tracing);
    if (err)
        return err;
    bool complete = add(tracing, kymo_tracing_notes(tracing, false), 0);
    for (uint64_t watermark_ns = 0;;) {
        struct kymo_block *block = kymo_store_take(&tracing->store, &watermark_ns);
        if (!add(tracing, block, watermark_ns))
            break;
    }
    for (unsigned i = 0; i < KYMO_SOURCE_OWN; i++) {
        uint64_t lost = kymo_tracing_take_lost(tracing, i);
        complete &= !lost || add(tracing, loss_block(i, lost), 0);
    }
    if (last) {
        complete &= add(tracing, kymo_tracing_notes(tracing, true), 0);
        kymo_stream_end(tracing->stream, tracing->end_ns);
    } else {
        tracing->named_ns = kymo_stream_flush(tracing->stream, kymo_clock_now());
    }
    return complete ? NULL : kymo_error_no_memory();
}
