#include "trace/reader/reader.h"

#include <sys/resource.h>

#include "trace/reader/decoder.h"
#include "trace/reader/feed.h"

/* How many are delivered between two reports of progress, and checks of memory. */
#define STEP_RECORDS 65536
/* Later times would overflow sums and differences; no clock gets there. */
#define TIME_LIMIT_NS (UINT64_C(1) << 62)
/* Real traces take at most about 40 times their compressed size, under `report --why`. */
#define MEMORY_ALLOWANCE (512 * KYMO_MIB)
#define MEMORY_RATIO 200

struct reader {
    struct kymo_decoder decoder;
    struct kymo_feed feed;
    uint64_t position;              /* in the file */
    struct kymo_sequence *sequence; /* the last one used */
    uint64_t sequence_id, known_packets;
    uint64_t memory_limit; /* for the peak of the process */
};

static bool has_failed(const struct kymo_decoder *decoder)
{
    return decoder->failure || decoder->trace->out_of_memory || decoder->queue.failed ||
           decoder->scratch.failed;
}

/* Decoding a record and delivering it are about half of its cost each. */
static void report_progress(const struct reader *reader)
{
    const struct kymo_decoder *decoder = &reader->decoder;
    double read = (double)reader->position / (double)reader->feed.file.file_size;
    double delivered = (double)decoder->queue.popped / (double)(decoder->queue.pushed + 1);
    if (decoder->hooks.progress)
        decoder->hooks.progress(decoder->hooks.context, KYMO_MIN(read, 1) * (1 + delivered) / 2);
}

static uint64_t peak_memory(void)
{
    struct rusage usage = { 0 };
    getrusage(RUSAGE_SELF, &usage);
    return (uint64_t)usage.ru_maxrss * KYMO_KIB;
}

/*
 * A few bytes can name a new thread, track or stack, here or in the handler's tables, so the limit
 * on expansion alone would let a tiny file take gigabytes.
 */
static void check_memory(struct reader *reader)
{
    if (!reader->decoder.failure && peak_memory() > reader->memory_limit)
        reader->decoder.failure = kymo_error_format(
            KYMO_ERROR_LIMIT,
            "%s needs more memory than any real trace of its size, so it was not read "
            "(the limit is %s plus %d times the file); if it is one, record it with no compression",
            reader->feed.file.path, kymo_size_format(MEMORY_ALLOWANCE).text, MEMORY_RATIO);
}

static void deliver_until(struct reader *reader, uint64_t until_ns)
{
    while (!has_failed(&reader->decoder) &&
           kymo_decoder_deliver(&reader->decoder, until_ns, STEP_RECORDS)) {
        report_progress(reader);
        check_memory(reader);
    }
}

static struct kymo_sequence *find_sequence(struct reader *reader, uint64_t id)
{
    if (KYMO_LIKELY(reader->sequence && reader->sequence_id == id))
        return reader->sequence;
    struct kymo_decoder *decoder = &reader->decoder;
    struct kymo_sequence *sequence = kymo_map_get(&decoder->sequences, id);
    if (!sequence) {
        KYMO_AUTO_FREE struct kymo_sequence *added = calloc(1, sizeof(*added));
        if (kymo_decoder_check(decoder, added && kymo_map_put(&decoder->sequences, id, added)))
            sequence = KYMO_TAKE_PTR(added);
    }
    reader->sequence_id = id;
    return reader->sequence = sequence;
}

/* False if the packet needs state that was lost. */
static inline bool update_sequence(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                                   const struct kymo_packet *packet)
{
    /* Perfetto's daemons flag each sequence's first packet as if it followed a loss. */
    if (KYMO_UNLIKELY(packet->follows_loss)) {
        decoder->trace->gaps += sequence->is_started;
        sequence->has_state = false;
    }
    sequence->is_started = true;
    if (KYMO_UNLIKELY(packet->clears_state))
        kymo_sequence_clear(sequence);
    return sequence->has_state || !packet->needs_state;
}

static void decode_state(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                         struct kymo_cursor packet)
{
    KYMO_WIRE_FOREACH(field, &packet) {
        if (field.number == PB_PACKET_DEFAULTS)
            kymo_decode_defaults(decoder, sequence, field.bytes);
        else if (field.number == PB_PACKET_INTERNED_DATA && sequence->has_state)
            kymo_decode_interned(decoder, sequence, field.bytes);
    }
}

/* False for a kind of packet that the reader does not know. */
static bool decode_payload(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                           uint32_t kind, uint64_t time_ns, struct kymo_cursor bytes)
{
    switch (kind) {
    case PB_PACKET_FTRACE_EVENTS:
        kymo_decode_ftrace(decoder, bytes);
        return true;
    case PB_PACKET_PERF_SAMPLE:
        kymo_decode_sample(decoder, sequence, time_ns, bytes);
        return true;
    case PB_PACKET_PROCESS_TREE:
        kymo_decode_process_tree(decoder, time_ns, bytes);
        return true;
    case PB_PACKET_PROCESS_STATS:
        kymo_decode_process_stats(decoder, time_ns, bytes);
        return true;
    case PB_PACKET_SYS_STATS:
        kymo_decode_system_stats(decoder, time_ns, bytes);
        return true;
    case PB_PACKET_CLOCK_SNAPSHOT:
        kymo_decode_clocks(decoder, sequence, bytes);
        return true;
    case PB_PACKET_TRIGGER:
        kymo_decode_trigger(decoder, time_ns, bytes);
        return true;
    case PB_PACKET_SYSTEM_INFO:
        bytes = kymo_wire_parse(bytes).at[PB_SYSTEM_UTSNAME].bytes;
        decoder->trace->kernel_release =
            kymo_decoder_intern(decoder, kymo_wire_parse(bytes).at[PB_UTSNAME_RELEASE].bytes);
        return true;
    case RD_PACKET_SERVICE_EVENT:
        if (kymo_wire_parse(bytes).at[RD_SERVICE_TRACING_STARTED].value)
            decoder->ftrace_from_ns = time_ns;
        return true;
    case PB_PACKET_FTRACE_STATS:
        decoder->keeps_early_ftrace |= kymo_wire_parse(bytes).at[RD_FTRACE_STATS_PRESERVED].value;
        return true;
    case 0: /* only interned data or defaults */
    case PB_PACKET_KYMO_DUMP:
    case RD_PACKET_TRACE_CONFIG:
    case RD_PACKET_TRACE_STATS:
    case RD_PACKET_SYNC_MARKER:
    case RD_PACKET_CPU_INFO:
    case RD_PACKET_UUID:
    case RD_PACKET_PROVENANCE:
        return true;
    default:
        return false;
    }
}

static inline void decode_packet(struct reader *reader, const struct kymo_packet_group *group,
                                 const struct kymo_packet *packet)
{
    struct kymo_decoder *decoder = &reader->decoder;
    struct kymo_sequence *sequence = find_sequence(reader, packet->sequence_id);
    if (KYMO_UNLIKELY(!sequence || packet->is_malformed)) {
        decoder->trace->unknown_packets++;
        return;
    }
    uint32_t kind = packet->kind;
    bool usable = update_sequence(decoder, sequence, packet);
    if (usable && packet->has_state)
        decode_state(decoder, sequence, kymo_group_bytes(group, packet->whole));
    bool has_time = packet->has_time && kind != PB_PACKET_CLOCK_SNAPSHOT;
    uint64_t time = has_time ? packet->time : decoder->latest_ns;
    if (!has_time) {
        usable &= kind != PB_PACKET_TRACK_EVENT;
    } else if (usable) {
        uint32_t clock = packet->clock ? packet->clock : sequence->default_clock;
        usable =
            kymo_decoder_convert_time(decoder, sequence, clock, &time) && time <= TIME_LIMIT_NS;
    }
    if (KYMO_UNLIKELY(!usable)) {
        decoder->trace->skipped_events++;
        return;
    }
    if (KYMO_UNLIKELY(decoder->hooks.packet)) {
        struct kymo_cursor whole = kymo_group_bytes(group, packet->whole);
        decoder->failure = decoder->hooks.packet(decoder->hooks.context, whole.at, whole.end,
                                                 has_time ? &(uint64_t){ time } : NULL);
    }
    if (KYMO_UNLIKELY(decoder->failure || (!decoder->handler && kind != PB_PACKET_CLOCK_SNAPSHOT)))
        return;
    decoder->latest_ns = KYMO_MAX(decoder->latest_ns, time);
    reader->known_packets += kind != 0;
    if (KYMO_UNLIKELY(kind == PB_PACKET_KYMO_WATERMARK)) {
        /* Events at the watermark itself may still come. */
        if (packet->watermark_ns)
            deliver_until(reader, KYMO_MIN(packet->watermark_ns - 1, TIME_LIMIT_NS));
        return;
    }
    struct kymo_cursor payload = kymo_group_bytes(group, packet->payload);
    if (kind == PB_PACKET_TRACK_EVENT)
        kymo_decode_track_event(decoder, sequence, time, payload.at, payload.end);
    else if (kind == PB_PACKET_TRACK_DESCRIPTOR)
        kymo_decode_descriptor(decoder, time, has_time, payload.at, payload.end);
    else if (!decode_payload(decoder, sequence, kind, time, payload))
        decoder->trace->unknown_packets++;
}

static void decode_group(struct reader *reader, const struct kymo_packet_group *group)
{
    size_t expected = KYMO_TRACK_LOOKAHEAD;
    for (size_t i = 0; i < group->packets.count && !has_failed(&reader->decoder); i++) {
        const struct kymo_packet *packet = &group->packets.items[i];
        if (packet->kind == PB_PACKET_TRACK_DESCRIPTOR && expected < group->uuids.count)
            kymo_decoder_expect_track(&reader->decoder, group->uuids.items[expected++]);
        decode_packet(reader, group, packet);
    }
    reader->position = group->position;
    report_progress(reader);
    check_memory(reader);
}

static void read_all(struct reader *reader)
{
    struct kymo_decoder *decoder = &reader->decoder;
    decoder->recorder_category = kymo_trace_intern_text(decoder->trace, KYMO_CATEGORY_RECORDER);
    decoder->wait_category = kymo_trace_intern_text(decoder->trace, KYMO_CATEGORY_WAIT);
    decoder->callstack = kymo_trace_intern_text(decoder->trace, "callstack");
    decoder->waker_callstack = kymo_trace_intern_text(decoder->trace, "waker_callstack");

    reader->memory_limit =
        peak_memory() + MEMORY_ALLOWANCE + MEMORY_RATIO * reader->feed.file.file_size;
    for (const struct kymo_packet_group *group;
         !has_failed(decoder) && (group = kymo_feed_next(&reader->feed));)
        decode_group(reader, group);
    /* The feed is ahead, so the decoder's failure is the earlier. */
    decoder->failure = kymo_error_first(decoder->failure, kymo_feed_close(&reader->feed));
    deliver_until(reader, TIME_LIMIT_NS);
    decoder->trace->skipped_events += decoder->queue.pushed - decoder->queue.popped;
    kymo_decoder_finish_tasks(decoder);
}

static void decoder_deinit(struct kymo_decoder *decoder)
{
    kymo_queue_deinit(&decoder->queue);
    kymo_buffer_deinit(&decoder->scratch);
    KYMO_MAP_FOREACH(entry, &decoder->sequences) {
        kymo_sequence_clear(entry->pointer);
        free(entry->pointer);
    }
    KYMO_ARRAY_FOREACH(cpu, &decoder->cpus)
        free(*cpu);
    for (size_t i = 0; i < KYMO_BUILTIN_CLOCKS; i++)
        free(decoder->clocks[i].items);
    free(decoder->cpus.items);
    free(decoder->mappings.items);
    free(decoder->comms.items);
    kymo_map_deinit(&decoder->sequences);
    KYMO_MAP_FOREACH(entry, &decoder->extras)
        free(entry->pointer);
    kymo_map_deinit(&decoder->extras);
    kymo_map_deinit(&decoder->homes);
    free(decoder->track_slots);
    kymo_map_deinit(&decoder->measures);
    kymo_map_deinit(&decoder->processes);
    kymo_map_deinit(&decoder->implied_tracks);
    kymo_map_deinit(&decoder->address_spaces);
}

struct kymo_error *kymo_trace_read(struct kymo_trace *trace, const char *path,
                                   const struct kymo_read_hooks *hooks, kymo_event_handler *handler,
                                   void *context)
{
    struct reader reader = { .decoder = {
                                 .trace = trace, .handler = handler, .context = context } };
    if (hooks)
        reader.decoder.hooks = *hooks;
    struct kymo_error *err = kymo_feed_open(&reader.feed, path);
    if (err)
        return err;

    read_all(&reader);
    if (hooks && hooks->progress)
        hooks->progress(hooks->context, 1);
    err = reader.decoder.failure;
    if (!err && has_failed(&reader.decoder))
        err = kymo_error_no_memory();
    decoder_deinit(&reader.decoder);
    trace->file_size = reader.feed.file.file_size;
    trace->bytes_read = reader.feed.file.position;
    trace->ending = reader.feed.file.ending;
    if (!err && handler && !trace->events && reader.known_packets <= trace->unknown_packets)
        err = kymo_error_format(
            KYMO_ERROR_INVALID,
            "%s is not a Perfetto trace%s; make one with `kymo record`, or from a perf.data with "
            "`kymo import`",
            path,
            trace->ending == KYMO_TRACE_TRUNCATED ? ", or is cut short in its first packet" : "");
    return err;
}
