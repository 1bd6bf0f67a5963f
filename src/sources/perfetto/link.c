#include "sources/perfetto/link.h"

#include "base/map_values.h"
#include "base/proc.h"
#include "sources/perfetto/packet.h"

/* kymo's own uuids are below this. A producer's that are too are moved out of the way. */
#define SMALL_UUIDS (UINT64_C(1) << 48)
#define MOVED_UUID (UINT64_C(0x6b79) << 48)

#define ALIASES_MAX 65536 /* of one user, and as many fixed parents */
#define DEFAULTS_BYTES_MAX 1024

/* The catalog's track for one of a producer's. */
struct alias {
    uint64_t uuid, parent_uuid;
    pid_t pid, tid;
};

/* The uuids of one user's producers, which name each other's tracks. */
struct scope {
    struct kymo_map aliases; /* by the producer's uuid */
    /* Those that were named as a parent while they had no alias. A parent cannot change. */
    struct kymo_map fixed_parents;
    size_t sequences;
};

struct sequence {
    struct scope *scope;
    uint64_t default_uuid; /* the producer's */
    /* Defaults whose track was not described yet; they are repeated once it is. */
    struct kymo_buffer early_defaults;
};

struct kymo_linker {
    struct kymo_catalog *catalog;
    struct kymo_map scopes, sequences;
    struct kymo_buffer packets, packet;
};

struct kymo_error *kymo_linker_create(struct kymo_catalog *catalog, struct kymo_linker **out)
{
    *out = calloc(1, sizeof(**out));
    if (!*out)
        return kymo_error_no_memory();
    (*out)->catalog = catalog;
    return NULL;
}

static void forget_aliases(struct scope *scope)
{
    KYMO_MAP_FOREACH(entry, &scope->aliases)
        free(entry->pointer);
    kymo_map_deinit(&scope->aliases);
    kymo_map_deinit(&scope->fixed_parents);
}

void kymo_linker_destroy(struct kymo_linker *linker)
{
    if (!linker)
        return;
    KYMO_MAP_FOREACH(entry, &linker->sequences) {
        kymo_buffer_deinit(&((struct sequence *)entry->pointer)->early_defaults);
        free(entry->pointer);
    }
    KYMO_MAP_FOREACH(entry, &linker->scopes) {
        forget_aliases(entry->pointer);
        free(entry->pointer);
    }
    kymo_map_deinit(&linker->sequences);
    kymo_map_deinit(&linker->scopes);
    kymo_buffer_deinit(&linker->packets);
    kymo_buffer_deinit(&linker->packet);
    free(linker);
}

/* NULL when out of memory. */
static struct sequence *sequence_of(struct kymo_linker *linker,
                                    const struct kymo_packet_block *block)
{
    struct scope *scope = kymo_map_get_or_add(&linker->scopes, block->block.user, sizeof(*scope));
    struct sequence *sequence =
        scope ? kymo_map_get_or_add(&linker->sequences, block->sequence, sizeof(*sequence)) : NULL;
    if (sequence && !sequence->scope) {
        sequence->scope = scope;
        scope->sequences++;
    }
    return sequence;
}

static void end_sequence(struct kymo_linker *linker, const struct kymo_packet_block *block)
{
    struct sequence *sequence = kymo_map_remove(&linker->sequences, block->sequence);
    struct scope *scope = sequence->scope;
    /* A later thread with the same tid would get the same uuid. */
    const struct alias *alias = kymo_map_get(&scope->aliases, sequence->default_uuid);
    if (alias && alias->tid)
        free(kymo_map_remove(&scope->aliases, sequence->default_uuid));
    kymo_buffer_deinit(&sequence->early_defaults);
    free(sequence);
    if (!--scope->sequences) {
        forget_aliases(scope);
        free(kymo_map_remove(&linker->scopes, block->block.user));
    }
}

/* Chromium's children write through sockets that their parent connected. */
static struct kymo_process *find_process(struct kymo_catalog *catalog,
                                         const struct kymo_packet_block *block, pid_t claimed)
{
    uint64_t time_ns = block->block.first_ns;
    struct kymo_process *peer =
        claimed > 0 && block->pid > 0 ? kymo_catalog_process(catalog, block->pid, time_ns) : NULL;
    if (!peer || kymo_catalog_outer_tid(catalog, block->pid, claimed, time_ns) == block->pid)
        return peer;
    struct kymo_process *other =
        kymo_process_is_nested(peer) ? NULL : kymo_catalog_process(catalog, claimed, time_ns);
    return other && (!block->block.user || other->user == block->block.user) ? other : NULL;
}

static bool find_alias(struct kymo_catalog *catalog, const struct kymo_packet_block *block,
                       const struct kymo_wire_message *track, struct alias *out)
{
    bool is_thread = track->at[PB_TRACK_THREAD].number;
    struct kymo_wire_message task =
        kymo_wire_parse(track->at[is_thread ? PB_TRACK_THREAD : PB_TRACK_PROCESS].bytes);
    const struct kymo_process *process =
        find_process(catalog, block, (pid_t)task.at[PB_TRACK_PROCESS_PID].value);
    if (!process)
        return false;
    *out = (struct alias){ .uuid = process->track_uuid, .pid = process->pid };
    if (!is_thread)
        return true;

    uint64_t time_ns = block->block.first_ns;
    pid_t tid = (pid_t)task.at[PB_TRACK_THREAD_TID].value;
    tid = tid > 0 ? kymo_catalog_outer_tid(catalog, out->pid, tid, time_ns) : 0;
    struct kymo_task_status status;
    if (!tid || (kymo_task_status_read(tid, &status) && status.pid != out->pid))
        return false;
    const struct kymo_thread *thread = kymo_catalog_thread(catalog, out->pid, tid, time_ns);
    if (thread)
        *out = (struct alias){ thread->track_uuid, out->uuid, out->pid, tid };
    return thread;
}

static void learn_track(struct kymo_linker *linker, struct scope *scope,
                        const struct kymo_packet_block *block, struct kymo_cursor bytes)
{
    struct kymo_wire_message track = kymo_wire_parse(bytes);
    uint64_t uuid = track.at[PB_TRACK_UUID].value;
    struct alias found;
    if (!(track.at[PB_TRACK_THREAD].number || track.at[PB_TRACK_PROCESS].number) ||
        kymo_map_get(&scope->aliases, uuid) || !find_alias(linker->catalog, block, &track, &found))
        return;
    if (scope->aliases.count == ALIASES_MAX)
        forget_aliases(scope);
    struct alias *alias = kymo_map_get_or_add(&scope->aliases, uuid, sizeof(*alias));
    if (alias)
        *alias = found;
}

static uint64_t moved(uint64_t uuid)
{
    return uuid && uuid < SMALL_UUIDS ? uuid | MOVED_UUID : uuid;
}

static uint64_t translate(const struct scope *scope, uint64_t uuid)
{
    const struct alias *alias = kymo_map_get(&scope->aliases, uuid);
    return alias ? alias->uuid : moved(uuid);
}

static uint64_t translate_parent(struct scope *scope, uint64_t uuid)
{
    if (!kymo_map_get(&scope->aliases, uuid)) {
        if (scope->fixed_parents.count == ALIASES_MAX)
            kymo_map_deinit(&scope->fixed_parents);
        kymo_map_put_number(&scope->fixed_parents, uuid, true);
    }
    return kymo_map_get_number(&scope->fixed_parents, uuid) ? moved(uuid) : translate(scope, uuid);
}

/* Whether a field of a TrackEvent, or of its defaults, is the uuid of a track. */
static bool names_track(const struct kymo_wire_field *field)
{
    return (field->number == PB_EVENT_TRACK_UUID || field->number == SDK_EVENT_EXTRA_COUNTER ||
            field->number == SDK_EVENT_EXTRA_DOUBLE_COUNTER) &&
           !field->bytes.at;
}

static inline bool needs_rewriting(const struct scope *scope, struct kymo_cursor packet)
{
    KYMO_WIRE_FOREACH(field, &packet) {
        if (field.number == PB_PACKET_TRACK_DESCRIPTOR || field.number == PB_PACKET_DEFAULTS)
            return true;
        if (field.number == PB_PACKET_TRACK_EVENT)
            KYMO_WIRE_FOREACH(part, &field.bytes)
                if (names_track(&part) && translate(scope, part.value) != part.value)
                    return true;
    }
    return false;
}

/* Steps through a message, and can copy the field at hand as it is. */
struct walk {
    struct kymo_cursor rest;
    struct kymo_wire_field field;
    const uint8_t *start;
};

static bool step(struct walk *walk)
{
    walk->start = walk->rest.at;
    return kymo_wire_next(&walk->rest, &walk->field);
}

static void copy_field(struct kymo_buffer *out, const struct walk *walk)
{
    kymo_buffer_append(out, walk->start, (size_t)(walk->rest.at - walk->start));
}

/* Rewrites a TrackEvent or its defaults. Returns the producer's uuid of the track, or 0. */
static uint64_t put_event(struct kymo_buffer *out, const struct scope *scope,
                          const struct kymo_wire_field *event)
{
    uint64_t uuid = 0;
    size_t start = kymo_proto_begin(out, event->number);
    for (struct walk walk = { .rest = event->bytes }; step(&walk);) {
        if (names_track(&walk.field))
            kymo_proto_uint(out, walk.field.number, translate(scope, walk.field.value));
        else
            copy_field(out, &walk);
        uuid = walk.field.number == PB_EVENT_TRACK_UUID ? walk.field.value : uuid;
    }
    kymo_proto_end(out, start);
    return uuid;
}

static void put_defaults(struct kymo_buffer *out, struct sequence *sequence,
                         struct kymo_cursor defaults)
{
    size_t start = kymo_proto_begin(out, PB_PACKET_DEFAULTS);
    for (struct walk walk = { .rest = defaults }; step(&walk);) {
        if (walk.field.number == PB_DEFAULTS_TRACK_EVENT)
            sequence->default_uuid = put_event(out, sequence->scope, &walk.field);
        else
            copy_field(out, &walk);
    }
    kymo_proto_end(out, start);
}

static void put_task(struct kymo_buffer *out, const struct alias *alias,
                     const struct kymo_wire_field *task)
{
    size_t start = kymo_proto_begin(out, task->number);
    kymo_proto_int(out, PB_TRACK_PROCESS_PID, alias->pid);
    if (alias->tid)
        kymo_proto_int(out, PB_TRACK_THREAD_TID, alias->tid);
    for (struct walk walk = { .rest = task->bytes }; step(&walk);)
        if (walk.field.number != PB_TRACK_PROCESS_PID &&
            (walk.field.number != PB_TRACK_THREAD_TID || !alias->tid))
            copy_field(out, &walk);
    kymo_proto_end(out, start);
}

/* Readers take descriptors of one uuid as a conflict unless they agree on all but names. */
static void put_track(struct kymo_buffer *out, struct scope *scope, uint64_t uuid,
                      struct kymo_cursor track)
{
    const struct alias *alias = kymo_map_get(&scope->aliases, uuid);
    size_t start = kymo_proto_begin(out, PB_PACKET_TRACK_DESCRIPTOR);
    if (alias && alias->parent_uuid)
        kymo_proto_uint(out, PB_TRACK_PARENT_UUID, alias->parent_uuid);
    for (struct walk walk = { .rest = track }; step(&walk);) {
        uint32_t number = walk.field.number;
        if (number == PB_TRACK_UUID)
            kymo_proto_uint(out, number, translate(scope, uuid));
        else if (number == PB_TRACK_PARENT_UUID && !alias)
            kymo_proto_uint(out, number, translate_parent(scope, walk.field.value));
        else if (alias && number == (alias->tid ? PB_TRACK_THREAD : PB_TRACK_PROCESS))
            put_task(out, alias, &walk.field);
        else if (number != PB_TRACK_THREAD && number != PB_TRACK_PROCESS &&
                 !(alias && (number == PB_TRACK_PARENT_UUID || number == SDK_TRACK_KEEP_APART)))
            copy_field(out, &walk);
    }
    kymo_proto_end(out, start);
}

/* Moves the packet that was built to the end of the others. */
static void end_packet(struct kymo_linker *linker)
{
    uint8_t *at = kymo_buffer_reserve(&linker->packets, KYMO_VARINT_MAX);
    if (at)
        kymo_buffer_advance_to(&linker->packets, kymo_varint_put(at, linker->packet.size));
    kymo_buffer_append(&linker->packets, linker->packet.data, linker->packet.size);
    linker->packet.size = 0;
}

/* Hangs a fixed parent, and with it its children, below the track that it turned out to be. */
static void put_bridge(struct kymo_linker *linker, const struct scope *scope, uint64_t uuid)
{
    const struct alias *alias = kymo_map_get(&scope->aliases, uuid);
    if (!alias || !kymo_map_get_number(&scope->fixed_parents, uuid))
        return;
    size_t start = kymo_proto_begin(&linker->packet, PB_PACKET_TRACK_DESCRIPTOR);
    kymo_proto_uint(&linker->packet, PB_TRACK_UUID, moved(uuid));
    kymo_proto_uint(&linker->packet, PB_TRACK_PARENT_UUID, alias->uuid);
    kymo_proto_end(&linker->packet, start);
    end_packet(linker);
}

static void put_packet(struct kymo_linker *linker, struct sequence *sequence,
                       struct kymo_cursor packet)
{
    struct kymo_buffer *out = &linker->packet, *early = &sequence->early_defaults;
    const struct kymo_map *aliases = &sequence->scope->aliases;
    uint64_t described = 0;
    for (struct walk walk = { .rest = packet }; step(&walk);) {
        struct kymo_cursor bytes = walk.field.bytes;
        if (walk.field.number == PB_PACKET_TRACK_EVENT) {
            put_event(out, sequence->scope, &walk.field);
        } else if (walk.field.number == PB_PACKET_TRACK_DESCRIPTOR) {
            described = kymo_wire_parse(bytes).at[PB_TRACK_UUID].value;
            put_track(out, sequence->scope, described, bytes);
        } else if (walk.field.number == PB_PACKET_DEFAULTS) {
            put_defaults(out, sequence, bytes);
            early->size = 0;
            if (!kymo_map_get(aliases, sequence->default_uuid) &&
                kymo_cursor_left(&bytes) <= DEFAULTS_BYTES_MAX)
                kymo_buffer_append(early, bytes.at, kymo_cursor_left(&bytes));
        } else {
            copy_field(out, &walk);
        }
    }
    end_packet(linker);

    if (described)
        put_bridge(linker, sequence->scope, described);
    if (early->size && kymo_map_get(aliases, sequence->default_uuid)) {
        put_defaults(out, sequence, kymo_cursor_over(early->data, early->size));
        end_packet(linker);
        kymo_buffer_deinit(early);
    }
}

/* A track may be used, or be named as a parent, shortly before it is described. */
static void learn_tracks(struct kymo_linker *linker, struct scope *scope,
                         const struct kymo_packet_block *block, struct kymo_cursor packets)
{
    while (kymo_cursor_left(&packets)) {
        struct kymo_cursor packet = kymo_packets_next(&packets);
        KYMO_WIRE_FOREACH(field, &packet)
            if (field.number == PB_PACKET_TRACK_DESCRIPTOR)
                learn_track(linker, scope, block, field.bytes);
    }
}

/* Leaves the linked packets in the linker. False if the block needs no change. */
static bool rewrite(struct kymo_linker *linker, struct sequence *sequence,
                    const struct kymo_packet_block *block)
{
    struct kymo_cursor rest = kymo_cursor_over(block->packets, block->size);
    const uint8_t *copied = rest.at;
    while (kymo_cursor_left(&rest)) {
        struct kymo_cursor from_here = rest, packet = kymo_packets_next(&rest);
        if (!needs_rewriting(sequence->scope, packet))
            continue;
        if (copied == block->packets)
            learn_tracks(linker, sequence->scope, block, from_here);
        kymo_buffer_append(&linker->packets, copied, (size_t)(from_here.at - copied));
        put_packet(linker, sequence, packet);
        copied = rest.at;
    }
    if (copied != block->packets)
        kymo_buffer_append(&linker->packets, copied, (size_t)(rest.end - copied));
    return copied != block->packets;
}

/* The same block with the linker's packets; NULL when out of memory. */
static struct kymo_packet_block *replacement(const struct kymo_linker *linker,
                                             const struct kymo_packet_block *block)
{
    const struct kymo_buffer *packets = &linker->packets;
    struct kymo_packet_block *linked =
        packets->failed || linker->packet.failed ? NULL : kymo_packet_block_create(packets->size);
    if (!linked)
        return NULL;
    size_t bytes = linked->block.bytes;
    *linked = *block;
    linked->block.bytes = bytes;
    linked->size = packets->size;
    memcpy(linked->packets, packets->data, packets->size);
    return linked;
}

struct kymo_block *kymo_linker_link(struct kymo_linker *linker, struct kymo_block *header)
{
    struct kymo_packet_block *block = (void *)header, *linked = block;
    struct sequence *sequence = sequence_of(linker, block);
    if (!sequence || rewrite(linker, sequence, block))
        linked = sequence ? replacement(linker, block) : NULL;
    if (sequence && block->is_last)
        end_sequence(linker, block);
    linker->packets.size = 0;
    if (!linked || linker->packets.capacity > KYMO_MIB) {
        kymo_buffer_deinit(&linker->packets);
        kymo_buffer_deinit(&linker->packet);
    }

    if (!linked) {
        header->lost += header->events;
        header->events = block->size = 0;
        block->after_gap = true;
        return header;
    }
    if (linked != block)
        kymo_block_unref(header);
    return &linked->block;
}
