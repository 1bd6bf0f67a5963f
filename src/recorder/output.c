#include "recorder/output.h"

#include "base/shortage.h"
#include "recorder/catalog.h"
#include "recorder/clocks.h"

static void write_clocks(struct kymo_output *output)
{
    if (!output->options.preamble->elsewhere)
        kymo_clocks_write(&output->writer, &output->clocks_written);
}

struct kymo_error *kymo_output_init(struct kymo_output *output, int fd, const char *name,
                                    const struct kymo_output_options *options)
{
    *output = (struct kymo_output){
        .options = *options,
        .encoding = { .writer = &output->writer, .from_ns = options->from_ns },
        .watermark_ns = options->from_ns,
        .last_ns = options->from_ns,
    };
    struct kymo_error *err = kymo_writer_init(&output->writer, fd, name, options->compression);
    output->writer.limit = options->limit;
    output->writer.filter = options->filter;
    if (err)
        return err;
    write_clocks(output);
    kymo_preamble_write(options->preamble, &output->encoding);
    return NULL;
}

void kymo_output_advance(struct kymo_output *output, uint64_t watermark_ns)
{
    struct kymo_writer *writer = &output->writer;
    write_clocks(output);
    if (output->options.catalog)
        kymo_catalog_write_changes(output->options.catalog, output->options.from_ns,
                                   !output->options.hides_arguments, writer,
                                   &output->catalog_version);
    if (watermark_ns <= output->watermark_ns)
        return;
    output->watermark_ns = watermark_ns;
    size_t packet = kymo_proto_begin(&writer->packets, PB_TRACE_PACKET);
    kymo_proto_uint(&writer->packets, PB_PACKET_KYMO_WATERMARK, watermark_ns);
    kymo_packet_end(writer, packet);
}

/* NULL when out of memory. */
static void *state_of(struct kymo_output *output, const struct kymo_block_type *type)
{
    KYMO_ARRAY_FOREACH(slot, &output->encoders)
        if (slot->type == type)
            return slot->state;

    if (!KYMO_ARRAY_RESERVE(&output->encoders, 1))
        return NULL;
    void *state = calloc(1, KYMO_MAX(type->state_size, 1));
    if (state)
        output->encoders.items[output->encoders.count++] =
            (struct kymo_encoder_slot){ type, state };
    return state;
}

void kymo_output_encode(struct kymo_output *output, const struct kymo_block *block)
{
    kymo_output_lose(output, block->source, block->lost, block->first_ns);
    output->counts[block->source].events += block->events;
    output->last_ns = KYMO_MAX(output->last_ns, block->last_ns);
    if (!block->type->encode)
        return;

    void *state = state_of(output, block->type);
    if (state)
        block->type->encode(state, block, &output->encoding);
    else
        kymo_writer_out_of_memory(&output->writer);

    output->counts[block->source].events -= output->encoding.unreadable;
    if (!output->options.is_window)
        kymo_output_lose(output, block->source, output->encoding.unreadable, block->first_ns);
    output->encoding.unreadable = 0;
}

void kymo_output_lose(struct kymo_output *output, unsigned source, uint64_t events,
                      uint64_t time_ns)
{
    if (!events)
        return;
    output->counts[source].lost += events;
    struct kymo_annotation annotations[] = {
        { "source", .text = output->options.preamble->sources[source]->name },
        { "events", .number = (int64_t)events },
    };
    kymo_own_event_write(&output->encoding, "loss", KYMO_MAX(time_ns, output->watermark_ns),
                         annotations, KYMO_COUNT(annotations));
}

static void write_totals(struct kymo_output *output, unsigned source, uint64_t time_ns)
{
    const struct kymo_output_options *options = &output->options;
    uint64_t from_ns = KYMO_MAX(options->from_ns, options->source_from_ns[source]);
    struct kymo_annotation annotations[] = {
        { "source", .text = options->preamble->sources[source]->name },
        { "events", .number = (int64_t)output->counts[source].events },
        { "lost", .number = (int64_t)output->counts[source].lost },
        { "from_ns", .number = (int64_t)from_ns },
    };
    kymo_own_event_write(&output->encoding, "source", time_ns, annotations,
                         KYMO_COUNT(annotations));
}

void kymo_output_end(struct kymo_output *output, uint64_t to_ns)
{
    if (output->ended)
        return;
    output->ended = true;
    kymo_output_advance(output, 0);
    KYMO_ARRAY_FOREACH(slot, &output->encoders) {
        if (slot->type->finish)
            slot->type->finish(slot->state, &output->encoding);
        free(slot->state);
    }
    free(output->encoders.items);

    /* An imported recording's times are not this machine's. */
    const struct kymo_output_options *options = &output->options;
    struct kymo_annotation shortage = {
        "of", .text = kymo_shortage_since(options->preamble->elsewhere ? 0 : options->from_ns)
    };
    if (shortage.text)
        kymo_own_event_write(&output->encoding, "shortage", KYMO_MAX(to_ns, output->last_ns),
                             &shortage, 1);
    for (unsigned source = 0; source < KYMO_SOURCES_MAX; source++)
        if (kymo_preamble_lists(output->options.preamble, source, output->counts[source]))
            write_totals(output, source, KYMO_MAX(to_ns, output->last_ns));
}

struct kymo_error *kymo_output_finish(struct kymo_output *output, uint64_t to_ns, uint64_t *bytes)
{
    kymo_output_end(output, to_ns);
    struct kymo_error *err = kymo_writer_flush(&output->writer);
    *bytes = output->writer.bytes_written;
    kymo_writer_deinit(&output->writer);
    return err;
}
