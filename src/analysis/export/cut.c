/* Cuts a Perfetto trace down to a window and some processes. */
#include "analysis/export/cut.h"

#include "analysis/export/common.h"
#include "trace/reader/fields.h"

#define BEGAN_ARGUMENT "kymo.began_ns"

/*
 * A slice that began before the window and reaches into it. Others may have begun on its track at
 * the same time and be over, so it is known by its ordinal too, and an entry of EVERY_ORDINAL
 * counts them.
 */
#define EVERY_ORDINAL UINT64_MAX
struct carried {
    uint32_t begins;  /* that the copying has met */
    bool tells_start; /* it does so already, having been cut by a dump */
};

struct track {
    const struct kymo_trace_track *read;
    bool is_unwanted, is_incremental;
    struct kymo_wire_field held; /* a counter's last value before the window, if it has a number */
};

struct cutter {
    struct kymo_cut cut;
    const struct kymo_selection *selection;
    struct kymo_intern carried_ids; /* of uuid, time and ordinal */
    KYMO_ARRAY(struct carried) carried;
    KYMO_ARRAY(struct track) tracks;
    struct kymo_map track_places;
    bool has_released;
};

static void cutter_deinit(struct cutter *cutter)
{
    struct kymo_cut *cut = &cutter->cut;
    kymo_writer_deinit(&cut->writer);
    kymo_map_deinit(&cut->pids);
    kymo_map_deinit(&cut->tids);
    free(cut->cpus.items);
    free(cut->switches.items);
    free(cut->names_read.items);
    kymo_intern_deinit(&cut->names_written);
    for (size_t i = 0; i < KYMO_COUNT(cut->columns); i++)
        kymo_buffer_deinit(&cut->columns[i]);
    KYMO_ARRAY_FOREACH(sequence, &cut->sequences) {
        kymo_map_deinit(&sequence->build_ids);
        kymo_map_deinit(&sequence->mappings);
        kymo_map_deinit(&sequence->held_strings);
    }
    kymo_intern_deinit(&cut->held_strings);
    kymo_buffer_deinit(&cut->other_interned);
    kymo_intern_deinit(&cutter->carried_ids);
    free(cutter->carried.items);
    free(cutter->tracks.items);
    free(cut->sequences.items);
    kymo_map_deinit(&cutter->track_places);
    kymo_map_deinit(&cut->sequence_places);
}

static struct carried *add_carried(struct cutter *cutter, const struct kymo_slice *slice,
                                   uint64_t ordinal)
{
    uint64_t key[] = { slice->track->uuid, slice->begin_ns, ordinal };
    uint32_t id = kymo_intern_add(&cutter->carried_ids, key, sizeof(key), NULL);
    return id ? KYMO_ARRAY_SLOT(&cutter->carried, id) : NULL;
}

static struct carried *find_carried(const struct cutter *cutter, uint64_t uuid, uint64_t time_ns,
                                    uint64_t ordinal)
{
    uint64_t key[] = { uuid, time_ns, ordinal };
    uint32_t id = kymo_intern_find(&cutter->carried_ids, key, sizeof(key));
    return id ? &cutter->carried.items[id] : NULL;
}

static struct kymo_error *note_slice(void *context, const struct kymo_slice *slice)
{
    struct cutter *cutter = context;
    if (slice->begin_ns >= cutter->selection->from_ns)
        return NULL;
    struct carried *carried = add_carried(cutter, slice, EVERY_ORDINAL)
                                  ? add_carried(cutter, slice, slice->ordinal)
                                  : NULL;
    if (carried)
        carried->tells_start =
            kymo_arguments_number(cutter->cut.trace, slice->arguments, BEGAN_ARGUMENT) != 0;
    return kymo_error_unless(carried);
}

static bool note_selection(struct cutter *cutter)
{
    struct kymo_cut *cut = &cutter->cut;
    const struct kymo_selection *selection = cutter->selection;
    bool ok = true;
    cut->is_narrowed = selection->processes;
    KYMO_ARRAY_FOREACH(process, &cut->trace->processes)
        if (kymo_selection_has_process(selection, *process))
            ok = ok && kymo_map_put_number(&cut->pids, (uint32_t)(*process)->pid, true);
    KYMO_ARRAY_FOREACH(thread, &cut->trace->threads)
        if (kymo_selection_has_thread(selection, *thread))
            ok = ok && kymo_map_put_number(&cut->tids, (uint32_t)(*thread)->tid, true);
    if (!cut->is_narrowed && !cut->from_ns)
        return ok; /* no track is left out, and none has a value to hold */
    for (size_t i = 0; i < cut->trace->track_count; i++) {
        const struct kymo_trace_track *read = kymo_trace_track_at(cut->trace, i);
        struct track *track = KYMO_ARRAY_BY_KEY(&cutter->tracks, &cutter->track_places, read->uuid);
        const struct kymo_trace_process *process = kymo_track_process(read);
        if (!track)
            return false;
        if (!read->uuid)
            continue;
        track->read = read;
        track->is_unwanted = process && !kymo_selection_has_process(selection, process);
    }
    return ok;
}

static struct track *find_track(const struct cutter *cutter, uint64_t uuid)
{
    size_t place = kymo_map_get_number(&cutter->track_places, uuid);
    return place ? &cutter->tracks.items[place - 1] : NULL;
}

/* Writes what the window inherits: the value of each counter, and the thread on each CPU. */
static void release_held(struct cutter *cutter)
{
    struct kymo_cut *cut = &cutter->cut;
    struct kymo_buffer *out = &cut->writer.packets;
    cutter->has_released = true;
    kymo_cut_release_switches(cut);
    KYMO_ARRAY_FOREACH(track, &cutter->tracks) {
        if (!track->held.number || !track->read)
            continue;
        size_t packet = kymo_packet_begin(&cut->writer, KYMO_SEQUENCE_PLAIN, cut->from_ns);
        size_t event = kymo_proto_begin(out, PB_PACKET_TRACK_EVENT);
        kymo_proto_uint(out, PB_EVENT_TYPE, PB_TYPE_COUNTER);
        kymo_proto_uint(out, PB_EVENT_TRACK_UUID, track->read->uuid);
        if (track->held.number == PB_EVENT_COUNTER_DOUBLE)
            kymo_proto_fixed64(out, PB_EVENT_COUNTER_DOUBLE, track->held.value);
        else
            kymo_proto_uint(out, PB_EVENT_COUNTER_VALUE, track->held.value);
        kymo_proto_end(out, event);
        kymo_packet_end(&cut->writer, packet);
        track->held.number = 0;
    }
}

static bool is_text(struct kymo_cursor bytes, const char *text)
{
    return kymo_cursor_left(&bytes) == strlen(text) && memcmp(bytes.at, text, strlen(text)) == 0;
}

struct event {
    uint64_t type, uuid;
    struct kymo_wire_field value;
    struct kymo_cursor name, category;
};

static inline struct event parse_event(struct kymo_cursor bytes, uint64_t default_track)
{
    struct event event = { .uuid = default_track };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_EVENT_TYPE)
            event.type = field.value;
        else if (field.number == PB_EVENT_TRACK_UUID)
            event.uuid = field.value;
        else if (field.number == PB_EVENT_NAME)
            event.name = field.bytes;
        else if (field.number == PB_EVENT_CATEGORY)
            event.category = field.bytes;
        else if (field.number == PB_EVENT_COUNTER_VALUE || field.number == PB_EVENT_COUNTER_DOUBLE)
            event.value = field;
    }
    return event;
}

/* Whether an event outside the window moves to its edge, and if so whether to note its time. */
static bool is_carried(struct cutter *cutter, const struct event *event, uint64_t time_ns,
                       bool *note_time)
{
    *note_time = true;
    /* What the recorder says of the whole recording holds for any part of it. */
    if (event->type == PB_TYPE_INSTANT)
        return is_text(event->category, KYMO_CATEGORY_RECORDER) &&
               !is_text(event->name, "trigger") && !is_text(event->name, "loss");
    if (event->type != PB_TYPE_BEGIN || time_ns > cutter->cut.to_ns)
        return false;
    struct carried *all = find_carried(cutter, event->uuid, time_ns, EVERY_ORDINAL);
    const struct carried *carried =
        all ? find_carried(cutter, event->uuid, time_ns, all->begins++) : NULL;
    *note_time = carried && !carried->tells_start;
    return carried;
}

static bool cut_event(struct cutter *cutter, struct kymo_cut_packet *packet)
{
    struct kymo_cut *cut = &cutter->cut;
    struct kymo_buffer *out = &cut->writer.packets;
    struct kymo_cursor bytes = packet->payload.bytes;
    uint64_t time_ns = packet->time_ns;
    bool note_time = false;
    if (cut->is_narrowed || time_ns <= cut->from_ns || time_ns > cut->to_ns) {
        struct event event = parse_event(bytes, packet->sequence->default_track);
        struct track *track = find_track(cutter, event.uuid);
        if (track && track->is_unwanted)
            return false;
        bool is_early_value = track && event.type == PB_TYPE_COUNTER && time_ns <= cut->from_ns;
        if (is_early_value && !track->is_incremental) {
            track->held = event.value;
            return false;
        }
        if (!kymo_cut_has_time(cut, time_ns) && !is_early_value &&
            !is_carried(cutter, &event, time_ns, &note_time))
            return false;
    }
    kymo_buffer_append(out, bytes.at, kymo_cursor_left(&bytes));
    packet->time_ns = KYMO_MIN(KYMO_MAX(time_ns, cut->from_ns), cut->to_ns);
    if (note_time) {
        size_t annotation = kymo_proto_begin(out, PB_EVENT_ANNOTATION);
        kymo_proto_string(out, PB_ANNOTATION_NAME, BEGAN_ARGUMENT);
        kymo_proto_uint(out, PB_ANNOTATION_INT, time_ns);
        kymo_proto_end(out, annotation);
    }
    return true;
}

static bool wants_descriptor(const struct cutter *cutter, struct kymo_cursor bytes)
{
    struct kymo_wire_message fields = kymo_wire_parse(bytes);
    struct track *track = find_track(cutter, fields.at[PB_TRACK_UUID].value);
    const struct track *parent = find_track(cutter, fields.at[PB_TRACK_PARENT_UUID].value);
    if (!track)
        return true;
    track->is_incremental =
        kymo_wire_parse(fields.at[PB_TRACK_COUNTER].bytes).at[RD_COUNTER_IS_INCREMENTAL].value;
    track->is_unwanted |= parent && parent->is_unwanted;
    return !track->is_unwanted;
}

/* In the process tree and in process statistics, each entry starts with a pid or a tid. */
static void cut_tasks(struct kymo_cut *cut, struct kymo_cursor list, bool has_threads)
{
    const uint8_t *start;
    KYMO_CUT_FOREACH(entry, start, &list)
    {
        uint64_t id = kymo_wire_parse(entry.bytes).at[PB_TREE_PROCESS_PID].value;
        bool is_thread = has_threads && entry.number == PB_TREE_THREAD;
        if (!cut->is_narrowed || !entry.bytes.at ||
            kymo_map_get_number(is_thread ? &cut->tids : &cut->pids, id))
            kymo_cut_copy(cut, start, &list);
    }
}

/* Writes the payload's fields, and may move the packet's time. False if it is not wanted. */
static bool cut_payload(struct cutter *cutter, struct kymo_cut_packet *packet)
{
    struct kymo_cut *cut = &cutter->cut;
    struct kymo_cursor bytes = packet->payload.bytes;
    bool wanted = !packet->has_time || kymo_cut_has_time(cut, packet->time_ns);
    switch (packet->payload.number) {
    case PB_PACKET_TRACK_EVENT:
        return cut_event(cutter, packet);
    case PB_PACKET_FTRACE_EVENTS:
        return kymo_cut_bundle(cut, bytes);
    case PB_PACKET_PROCESS_TREE:
        cut_tasks(cut, bytes, true);
        return true;
    case PB_PACKET_PROCESS_STATS:
        cut_tasks(cut, bytes, false);
        return wanted;
    case PB_PACKET_PERF_SAMPLE:
        wanted &= kymo_cut_has_tid(cut, kymo_wire_parse(bytes).at[PB_SAMPLE_TID].value);
        break;
    case PB_PACKET_TRACK_DESCRIPTOR:
        wanted = !cutter->tracks.count || wants_descriptor(cutter, bytes);
        break;
    case RD_PACKET_SERVICE_EVENT: /* the others make Perfetto refuse what is moved in time */
        wanted = kymo_wire_parse(bytes).at[RD_SERVICE_TRACING_STARTED].value;
        break;
    case PB_PACKET_SYSTEM_INFO:
    case PB_PACKET_FTRACE_STATS:
    case RD_PACKET_CPU_INFO:
    case RD_PACKET_TRACE_CONFIG:
    case RD_PACKET_TRACE_STATS:
        wanted = true;
        break;
    case RD_PACKET_UUID: /* the UI caches traces by it */
        return false;
    default:
        break;
    }
    if (wanted)
        kymo_buffer_append(&cut->writer.packets, bytes.at, kymo_cursor_left(&bytes));
    return wanted;
}

static void pass_watermark(struct cutter *cutter, uint64_t time_ns)
{
    struct kymo_cut *cut = &cutter->cut;
    if (time_ns <= cut->from_ns)
        return;
    if (!cutter->has_released)
        release_held(cutter);
    size_t packet = kymo_proto_begin(&cut->writer.packets, PB_TRACE_PACKET);
    kymo_proto_uint(&cut->writer.packets, PB_PACKET_KYMO_WATERMARK, KYMO_MIN(time_ns, cut->to_ns));
    kymo_packet_end(&cut->writer, packet);
}

static void cut_packet(struct cutter *cutter, const uint8_t *at, const uint8_t *end,
                       const uint64_t *time_ns)
{
    struct kymo_buffer *out = &cutter->cut.writer.packets;
    struct kymo_cut_packet packet = { .has_time = time_ns, .time_ns = time_ns ? *time_ns : 0 };
    size_t before_packet = out->size, message = kymo_proto_begin(out, PB_TRACE_PACKET);
    if (!kymo_cut_open_packet(&cutter->cut, at, end, &packet))
        return;
    if (packet.payload.number == PB_PACKET_KYMO_WATERMARK) {
        out->size = before_packet;
        pass_watermark(cutter, packet.payload.value);
        return;
    }
    size_t before_payload = out->size, payload = kymo_proto_begin(out, packet.payload.number);
    bool keeps_payload = packet.payload.number && cut_payload(cutter, &packet);
    if (keeps_payload) {
        kymo_proto_end(out, payload);
        if (time_ns)
            kymo_cut_write_time(out, &packet, packet.time_ns != *time_ns);
    } else if (packet.changes_state) {
        out->size = before_payload;
    } else {
        out->size = before_packet;
        return;
    }
    kymo_cut_write_interned(&cutter->cut, &packet, keeps_payload);
    kymo_packet_end(&cutter->cut.writer, message);
}

static void relay_progress(void *context, double share)
{
    const struct kymo_read_hooks *hooks = ((struct cutter *)context)->cut.hooks;
    if (hooks->progress)
        hooks->progress(hooks->context, share);
}

static struct kymo_error *on_packet(void *context, const uint8_t *at, const uint8_t *end,
                                    const uint64_t *time_ns)
{
    struct cutter *cutter = context;
    cut_packet(cutter, at, end, time_ns);
    struct kymo_writer *writer = &cutter->cut.writer;
    return KYMO_UNLIKELY(writer->failure) ? kymo_writer_flush(writer) : NULL;
}

struct kymo_error *kymo_export_perfetto(struct kymo_export *export)
{
    const struct kymo_query *query = export->query;
    KYMO_AUTO(cutter_deinit)
    struct cutter cutter = { .cut = { .trace = &export->summary.trace, .hooks = &query->hooks },
                             .selection = &export->summary.selection };
    struct kymo_visitor visitor = { .slice = query->from.is_set ? note_slice : NULL,
                                    .ignores_arguments = !query->from.is_set };
    struct kymo_error *err = kymo_export_walk(export, &visitor, &cutter);
    if (err)
        return err;
    cutter.cut.from_ns = query->from.is_set ? cutter.selection->from_ns : 0;
    cutter.cut.to_ns = query->to.is_set ? cutter.selection->to_ns : UINT64_MAX;
    if (!note_selection(&cutter))
        return kymo_error_no_memory();

    KYMO_AUTO_BUFFER struct kymo_buffer first = { 0 };
    kymo_buffer_append(&first, KYMO_EXPORT_PERFETTO_START, strlen(KYMO_EXPORT_PERFETTO_START));
    err = kymo_export_flush(export, &first);
    if (!err)
        err = kymo_writer_init(&cutter.cut.writer, export->fd, export->name, KYMO_COMPRESS_DEFLATE);
    KYMO_AUTO(kymo_trace_deinit) struct kymo_trace again = { 0 };
    struct kymo_read_hooks hooks = { .progress = relay_progress,
                                     .packet = on_packet,
                                     .context = &cutter };
    if (!err)
        err = kymo_trace_read(&again, query->path, &hooks, NULL, NULL);
    if (err)
        return err;
    release_held(&cutter);
    return kymo_writer_flush(&cutter.cut.writer);
}
