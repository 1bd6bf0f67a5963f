#include "serve/notes.h"

#include <sys/utsname.h>

#include "base/file.h"

struct notes_block {
    struct kymo_block block;
    size_t packets_size, size;
    char bytes[]; /* packets, then warnings that each end with a NUL */
};

static void encode(KYMO_UNUSED void *state, const struct kymo_block *header,
                   struct kymo_encoding *encoding)
{
    const struct notes_block *block = (const void *)header;
    kymo_buffer_append(&encoding->writer->packets, block->bytes, block->packets_size);
    kymo_writer_commit(encoding->writer);
    for (size_t at = block->packets_size; at < block->size; at += strlen(block->bytes + at) + 1)
        kymo_own_event_write(encoding, "warning", encoding->from_ns,
                             &(struct kymo_annotation){ "text", .text = block->bytes + at }, 1);
}

static void put_packet(struct kymo_buffer *out, Kymo__Cp__Packet *packet)
{
    packet->sequence = KYMO_SEQUENCE_PLAIN;
    kymo_message_append(out, PB_TRACE_PACKET, &packet->base);
}

static void put_config(struct kymo_buffer *out, Kymo__Tc__TraceConfig config)
{
    Kymo__Cp__Packet packet = KYMO__CP__PACKET__INIT;
    Kymo__Cp__Packet__Uuid uuid = KYMO__CP__PACKET__UUID__INIT;
    uuid.high = config.trace_uuid_msb;
    uuid.low = config.trace_uuid_lsb;
    packet.uuid = &uuid;
    put_packet(out, &packet);
    if (config.builtin_data_sources && config.builtin_data_sources->disable_trace_config)
        return;

    /* Every write follows a flush. Readers report an error unless the config says so. */
    if (config.write_into_file && !config.flush_period_ms) {
        config.has_flush_period_ms = true;
        config.flush_period_ms = kymo_config_write_period_ms(&config);
    }
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    kymo_message_append(&bytes, 0, &config.base);
    out->failed |= bytes.failed;
    packet.uuid = NULL;
    packet.config = kymo_ipc_bytes(bytes.data, bytes.size);
    put_packet(out, &packet);
}

static void put_cpus(struct kymo_buffer *out, uint64_t time_ns)
{
    KYMO_AUTO_BUFFER struct kymo_buffer info = { 0 };
    kymo_error_destroy(kymo_file_read(AT_FDCWD, "/proc/cpuinfo", 16 * KYMO_MIB, &info));
    struct utsname system;
    uname(&system);
    Kymo__Cp__Packet__Cpu cpu = KYMO__CP__PACKET__CPU__INIT;
    char *model = strstr(kymo_buffer_text(&info), "model name\t: ");
    if (model)
        model[strcspn(model, "\n")] = '\0';
    cpu.model = model ? strchr(model, ':') + 2 : system.machine;

    KYMO_ARRAY(Kymo__Cp__Packet__Cpu *) list = { 0 };
    for (long i = sysconf(_SC_NPROCESSORS_CONF); i > 0; i--)
        out->failed |= !KYMO_ARRAY_PUSH(&list, &cpu);
    Kymo__Cp__Packet__Cpus cpus = KYMO__CP__PACKET__CPUS__INIT;
    cpus.cpus = list.items;
    cpus.n_cpus = list.count;
    Kymo__Cp__Packet packet = KYMO__CP__PACKET__INIT;
    packet.time_ns = time_ns;
    packet.cpus = &cpus;
    put_packet(out, &packet);
    free(list.items);
}

static void put_hit(struct kymo_buffer *out, struct kymo_hit *hit)
{
    Kymo__Cp__Packet__Trigger trigger = KYMO__CP__PACKET__TRIGGER__INIT;
    trigger.name = hit->trigger->name;
    trigger.producer = hit->producer;
    trigger.user = (int32_t)hit->user;
    trigger.delay_ms = hit->trigger->stop_delay_ms;
    Kymo__Cp__Packet packet = KYMO__CP__PACKET__INIT;
    packet.time_ns = hit->time_ns;
    packet.trigger = &trigger;
    put_packet(out, &packet);
}

/* Writes the event at `time_ns` unless that is 0, or it has been written. */
static void put_event(struct kymo_buffer *out, Kymo__Cp__Packet__Event event, uint64_t time_ns,
                      bool *noted)
{
    if (!time_ns || *noted)
        return;
    *noted = true;
    event.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&kymo__cp__packet__event__descriptor);
    Kymo__Cp__Packet packet = KYMO__CP__PACKET__INIT;
    packet.time_ns = time_ns;
    packet.event = &event;
    put_packet(out, &packet);
}

/* Perfetto's UI and metrics take the span of a recording from these. */
static void put_events(struct kymo_buffer *out, struct kymo_tracing *tracing)
{
    const Kymo__Tc__Builtins *builtins = tracing->config->builtin_data_sources;
    if (builtins && builtins->disable_service_events)
        return;
    put_event(out, (Kymo__Cp__Packet__Event){ .started = true }, tracing->start_ns,
              &tracing->start_noted);
    put_event(out, (Kymo__Cp__Packet__Event){ .all_started = true }, tracing->all_started_ns,
              &tracing->all_started_noted);
    put_event(out, (Kymo__Cp__Packet__Event){ .disabled = true }, tracing->end_ns,
              &tracing->end_noted);
}

void kymo_tracing_stats(const struct kymo_tracing *tracing, uint32_t field, struct kymo_buffer *out)
{
    Kymo__Cp__Stats stats = KYMO__CP__STATS__INIT;
    Kymo__Cp__Stats__Buffer buffers[KYMO_PORT_BUFFERS_MAX], *list[KYMO_PORT_BUFFERS_MAX];
    for (size_t i = 0; i < tracing->store.count; i++) {
        const struct kymo_store_buffer *buffer = &tracing->store.buffers[i];
        const struct kymo_packet_stats *packets = &tracing->packet_stats[i];
        Kymo__Cp__Stats__Buffer *entry = list[i] = &buffers[i];
        kymo__cp__stats__buffer__init(entry);
        entry->size = buffer->history.limit;
        entry->bytes_written = buffer->bytes_written;
        entry->blocks_written = buffer->blocks_written;
        entry->blocks_overwritten = kymo_store_blocks_overwritten(buffer);
        entry->blocks_discarded = buffer->blocks_discarded;
        entry->patches = packets->patches;
        entry->patches_failed = packets->patches_failed;
        entry->abi_violations = packets->abi_violations;
        entry->packets_lost = packets->lost;
        stats.invalid_packets += packets->invalid_packets;
    }
    stats.buffers = list;
    stats.n_buffers = stats.buffer_count = (uint32_t)tracing->store.count;
    while (tracing->options.port && kymo_port_producer(tracing->options.port, stats.producers))
        stats.producers++;
    stats.flushes = tracing->flushes_asked;
    stats.flushes_failed = tracing->flushes_failed;
    stats.flushes_succeeded = tracing->flushes_done - tracing->flushes_failed;
    kymo_message_append(out, field, &stats.base);
}

static void put_stats(struct kymo_buffer *out, const struct kymo_tracing *tracing)
{
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    kymo_tracing_stats(tracing, 0, &bytes);
    out->failed |= bytes.failed;
    Kymo__Cp__Packet packet = KYMO__CP__PACKET__INIT;
    packet.stats = kymo_ipc_bytes(bytes.data, bytes.size);
    put_packet(out, &packet);
}

struct kymo_block *kymo_tracing_notes(struct kymo_tracing *tracing, bool stats)
{
    static const struct kymo_block_type type = { .encode = encode };
    KYMO_AUTO_BUFFER struct kymo_buffer out = { 0 };
    if (!tracing->opening_noted)
        put_config(&out, *tracing->config);
    if (!tracing->opening_noted && tracing->lists_cpus)
        put_cpus(&out, tracing->start_ns);
    tracing->opening_noted = true;
    put_events(&out, tracing);
    while (tracing->hits_noted < tracing->hits.count)
        put_hit(&out, &tracing->hits.items[tracing->hits_noted++]);
    if (stats)
        put_stats(&out, tracing);

    size_t packets_size = out.size, size;
    while (tracing->warnings_noted < tracing->warnings.starts.count) {
        const char *text = kymo_intern_get(&tracing->warnings, ++tracing->warnings_noted, &size);
        kymo_buffer_append(&out, text, size + 1);
    }
    struct notes_block *block =
        out.failed ? NULL : kymo_block_create(&type, sizeof(*block) + out.size);
    if (!block)
        return NULL;
    block->block.source = KYMO_SOURCE_OWN;
    block->packets_size = packets_size;
    block->size = out.size;
    memcpy(block->bytes, kymo_buffer_text(&out), out.size);
    return &block->block;
}

struct kymo_output_options kymo_tracing_output(struct kymo_tracing *tracing)
{
    const Kymo__Tc__TraceConfig *config = tracing->config;
    const struct kymo_probes *probes = tracing->probes;
    struct kymo_output_options options = {
        .preamble = &tracing->preamble,
        .catalog =
            probes && probes->lists_processes ? kymo_recorder_catalog(probes->recorder) : NULL,
        .hides_arguments = !probes || !probes->lists_arguments,
        .limit = config->write_into_file ? config->max_file_size_bytes : 0,
        .compression = kymo_config_compression(config),
        .filter = tracing->filter,
        .from_ns = tracing->start_ns,
        .is_window = !config->write_into_file || tracing->triggers,
    };
    /* What a ring overwrote is history, unless periodic writes were meant to keep it all. */
    if (options.is_window)
        options.from_ns = KYMO_MAX(options.from_ns, kymo_store_wrapped_from_ns(&tracing->store));
    for (unsigned i = 0; options.is_window && i < KYMO_SOURCE_OWN; i++)
        options.source_from_ns[i] = kymo_store_take_evicted(&tracing->store, i).until_ns;
    return options;
}

uint64_t kymo_tracing_take_lost(struct kymo_tracing *tracing, unsigned source)
{
    uint64_t discarded = tracing->store.discarded[source];
    tracing->store.discarded[source] = 0;
    return discarded + kymo_store_take_evicted(&tracing->store, source).events;
}
