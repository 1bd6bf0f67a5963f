#include "import/pt/encode.h"

#include "import/pt/pool.h"
#include "trace/sequence.h"

struct known_stamp {
    struct kymo_stamp stamp;
    uint64_t start; /* it holds while the encoder's count of starts is this */
};

/* Each track of each chunk starts the sequence afresh, so no chunk depends on another. */
struct encoder {
    const struct kymo_pt_spool *spool;
    struct kymo_writer writer;
    struct kymo_sequence sequence;
    struct known_stamp *stamps; /* by name; the first is that of an end */
    uint64_t starts, too_deep;
};

struct encoding {
    const struct kymo_pt_spool *spool;
    struct kymo_output *output;
    struct encoder *encoders;
};

struct batches {
    struct kymo_buffer bytes;
    struct kymo_error *failure;
};

static void start_track(void *context, uint64_t track_uuid)
{
    struct encoder *encoder = context;
    kymo_sequence_start(&encoder->sequence, &encoder->writer, track_uuid);
    encoder->starts++;
}

static void make_stamp(struct encoder *encoder, uint32_t name)
{
    struct kymo_sequence *sequence = &encoder->sequence;
    const char *text = name ? encoder->spool->names.items[name - 1] : NULL;
    uint32_t id =
        text ? kymo_sequence_intern(sequence, PB_INTERNED_EVENT_NAME, text, strlen(text)) : 0;
    struct known_stamp *known = &encoder->stamps[name];
    kymo_stamp_init(&known->stamp, sequence, name ? PB_TYPE_BEGIN : PB_TYPE_END, 0, id);
    known->start = encoder->starts;
}

static void put_step(void *context, uint64_t delta_ns, uint32_t name)
{
    struct encoder *encoder = context;
    if (KYMO_UNLIKELY(encoder->stamps[name].start != encoder->starts))
        make_stamp(encoder, name);
    struct kymo_buffer *packets = &encoder->writer.packets;
    uint8_t *at = kymo_buffer_reserve(packets, KYMO_STAMPED_MAX);
    if (at)
        kymo_buffer_advance_to(packets, kymo_stamp_put(at, &encoder->stamps[name].stamp, delta_ns));
    kymo_writer_commit(&encoder->writer);
}

static struct kymo_error *encode_chunk(struct encoder *encoder, size_t chunk,
                                       const struct kymo_output *output)
{
    if (!encoder->stamps) {
        encoder->stamps = calloc(encoder->spool->names.count + 1, sizeof(*encoder->stamps));
        struct kymo_error *err = encoder->stamps ? kymo_writer_init(&encoder->writer, -1, "",
                                                                    output->options.compression)
                                                 : kymo_error_no_memory();
        if (err)
            return err;
    }
    struct kymo_pt_player player = { start_track, put_step, encoder };
    struct kymo_error *err = kymo_pt_spool_play(encoder->spool, chunk, &player, &encoder->too_deep);
    return kymo_error_first(err, kymo_writer_flush(&encoder->writer));
}

static void *work(void *context, unsigned worker, size_t chunk)
{
    struct encoding *encoding = context;
    struct encoder *encoder = &encoding->encoders[worker];
    struct batches *batches = malloc(sizeof(*batches));
    if (batches) {
        batches->failure = encode_chunk(encoder, chunk, encoding->output);
        batches->bytes = encoder->writer.kept;
        encoder->writer.kept = (struct kymo_buffer){ 0 };
    }
    return batches;
}

static void discard(void *result)
{
    struct batches *batches = result;
    kymo_buffer_deinit(&batches->bytes);
    kymo_error_destroy(batches->failure);
    free(batches);
}

static struct kymo_error *take(void *context, size_t chunk, void *result)
{
    struct encoding *encoding = context;
    struct batches *batches = result;
    struct kymo_error *err = KYMO_TAKE_PTR(batches->failure);
    if (!err)
        err = kymo_writer_put_batches(&encoding->output->writer, &batches->bytes);
    discard(batches);
    kymo_output_advance(encoding->output, encoding->spool->chunks.items[chunk].settled_ns);
    return err;
}

struct kymo_error *kymo_pt_encode(const struct kymo_pt_spool *spool, unsigned threads,
                                  struct kymo_output *output, uint64_t *too_deep)
{
    KYMO_AUTO_FREE struct encoder *encoders = calloc(threads, sizeof(*encoders));
    if (!encoders)
        return kymo_error_no_memory();
    uint32_t sequence = kymo_writer_new_sequence(&output->writer);
    for (unsigned i = 0; i < threads; i++)
        encoders[i] = (struct encoder){ .spool = spool, .sequence.id = sequence };

    struct encoding encoding = { spool, output, encoders };
    struct kymo_pt_jobs jobs = { spool->chunks.count, threads, &encoding, work, take, discard };
    struct kymo_error *err = kymo_pt_jobs_run(&jobs);
    for (unsigned i = 0; i < threads; i++) {
        *too_deep += encoders[i].too_deep;
        kymo_sequence_deinit(&encoders[i].sequence);
        kymo_writer_deinit(&encoders[i].writer);
        free(encoders[i].stamps);
    }
    return err;
}
