#include "sources/ftrace/memory_block.h"

#include "base/clock.h"
#include "base/map.h"
#include "sources/ftrace/bundle.h"
#include "sources/ftrace/tripwire.h"
#include "trace/track.h"

enum {
    PB_FTRACE_RSS_STAT = 313,
    PB_RSS_MEMBER = 1,
    PB_RSS_SIZE = 2,
};

struct memory_block {
    struct kymo_block header;
    struct kymo_memory_entry entries[];
};

/* Perfetto puts these on the counters that polling also feeds. */
static void write_size(const struct kymo_memory_entry *entry, struct kymo_writer *writer)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t bundle = kymo_bundle_begin(out, entry->cpu, false);
    size_t event = kymo_bundle_event_begin(out, entry->time_ns, entry->thread->pid);
    size_t fields = kymo_proto_begin(out, PB_FTRACE_RSS_STAT);
    kymo_proto_uint(out, PB_RSS_MEMBER, entry->kind);
    kymo_proto_uint(out, PB_RSS_SIZE, entry->value);
    kymo_proto_end(out, fields);
    kymo_proto_end(out, event);
    kymo_proto_end(out, bundle);
    kymo_packet_end(writer, packet);
}

/* On a track below the thread's, where it cannot upset the nesting of the thread's own spans. */
static void write_stall(struct kymo_map *tracks, const struct kymo_memory_entry *entry,
                        struct kymo_encoding *encoding)
{
    if (entry->value && entry->value < encoding->from_ns)
        return;
    struct kymo_writer *writer = encoding->writer;
    uint64_t parent = entry->thread->track_uuid, track = kymo_map_get_number(tracks, parent);
    if (!track) {
        track = kymo_writer_new_uuid(writer);
        if (!kymo_map_put_number(tracks, parent, track))
            kymo_writer_out_of_memory(writer);
        kymo_thread_describe(entry->thread, writer);
        kymo_track_describe(writer, track, parent, "Memory stalls");
    }
    kymo_track_write(writer, &(struct kymo_track_event){
                                 .type = PB_TYPE_BEGIN,
                                 .track_uuid = track,
                                 .time_ns = KYMO_MAX(entry->time_ns, encoding->from_ns),
                                 .name = kymo_stall_kinds[entry->kind].name,
                                 .category = "kymo.reclaim",
                             });
    if (entry->value)
        kymo_track_write(writer, &(struct kymo_track_event){ .type = PB_TYPE_END,
                                                             .track_uuid = track,
                                                             .time_ns = entry->value });
}

static void encode(void *tracks, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct memory_block *block = (const struct memory_block *)header;
    for (size_t i = 0; i < header->events; i++) {
        if (block->entries[i].is_stall)
            write_stall(tracks, &block->entries[i], encoding);
        else
            write_size(&block->entries[i], encoding->writer);
    }
}

static void finish(void *tracks, KYMO_UNUSED struct kymo_encoding *encoding)
{
    kymo_map_deinit(tracks);
}

static void release_entries(const struct kymo_memory_entry *entries, size_t count)
{
    for (size_t i = 0; i < count; i++)
        kymo_thread_unref(entries[i].thread);
}

static void release(struct kymo_block *header)
{
    release_entries(((struct memory_block *)header)->entries, header->events);
}

static const struct kymo_block_type memory_block_type = {
    .state_size = sizeof(struct kymo_map),
    .encode = encode,
    .finish = finish,
    .release = release,
};

struct kymo_block *kymo_memory_block_create(const struct kymo_memory_entry *entries, size_t count)
{
    struct memory_block *block =
        kymo_block_create(&memory_block_type, sizeof(*block) + count * sizeof(*entries));
    if (!block) {
        release_entries(entries, count);
        return NULL;
    }
    memcpy(block->entries, entries, count * sizeof(*entries));
    block->header.events = count;
    block->header.first_ns = UINT64_MAX;
    for (const struct kymo_memory_entry *entry = entries; entry < entries + count; entry++) {
        uint64_t time_ns = !entry->is_stall ? entry->time_ns : entry->value ?: kymo_clock_now();
        block->header.first_ns = KYMO_MIN(block->header.first_ns, time_ns);
        block->header.last_ns = KYMO_MAX(block->header.last_ns, time_ns);
    }
    return &block->header;
}
