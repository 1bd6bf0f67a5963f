#include "sources/bpf/waits/block.h"

#include "sources/bpf/waits/text.h"
#include "sources/perf/stack_encoder.h"
#include "trace/track.h"

#define CATEGORY_IID 1

enum annotation {
    STACK = 1,
    CALLSTACK,
    STATE,
    WAKER_PID,
    WAKER_TID,
    WAKER_STACK,
    WAKER_CALLSTACK,
    BEGAN
};

static const char *const annotation_names[] = {
    [STACK] = "stack",
    [CALLSTACK] = "callstack",
    [STATE] = "state",
    [WAKER_PID] = "waker_pid",
    [WAKER_TID] = "waker_tid",
    [WAKER_STACK] = "waker_stack",
    [WAKER_CALLSTACK] = "waker_callstack",
    [BEGAN] = "kymo.began_ns",
};

struct wait_block {
    struct kymo_block header;
    struct kymo_stack_table *table;
    struct kymo_wait waits[];
};

/* A stack's id is also the iid of its text and of its slices' name. */
struct encoder {
    struct kymo_writer *writer;
    struct kymo_stack_encoder stacks;
    struct kymo_stack_sequence *sequence;
    uint64_t table_serial;
    struct kymo_map written; /* the ids of that table's stacks */
    struct kymo_map tracks;  /* by the thread's own */
    struct kymo_buffer text;
};

static size_t begin_packet(struct encoder *encoder, uint64_t time_ns)
{
    size_t packet = kymo_packet_begin(encoder->writer, encoder->sequence->id, time_ns);
    kymo_proto_uint(&encoder->writer->packets, PB_PACKET_SEQUENCE_FLAGS, PB_SEQUENCE_NEEDS_STATE);
    return packet;
}

static void intern_text(struct kymo_buffer *out, uint32_t field, uint64_t iid, const char *text)
{
    size_t entry = kymo_proto_begin(out, field);
    kymo_proto_uint(out, PB_INTERNED_IID, iid);
    kymo_proto_string(out, PB_INTERNED_TEXT, text);
    kymo_proto_end(out, entry);
}

static void intern_names(struct encoder *encoder)
{
    struct kymo_buffer *out = &encoder->writer->packets;
    size_t packet = begin_packet(encoder, 0);
    size_t interned = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA);
    intern_text(out, PB_INTERNED_CATEGORY, CATEGORY_IID, "kymo.wait");
    for (size_t iid = STACK; iid < KYMO_COUNT(annotation_names); iid++)
        intern_text(out, PB_INTERNED_ANNOTATION_NAME, iid, annotation_names[iid]);
    kymo_proto_end(out, interned);
    kymo_packet_end(encoder->writer, packet);
}

/* Two packets, since readers keep only one InternedData of each. */
static void intern_stack(struct encoder *encoder, const struct kymo_stack *stack)
{
    if (!stack || kymo_map_get_number(&encoder->written, stack->id))
        return;
    kymo_map_put_number(&encoder->written, stack->id, 1); /* writing it twice does no harm */
    size_t packet = begin_packet(encoder, 0);
    kymo_stack_sequence_intern(encoder->sequence, encoder->writer, stack);
    kymo_packet_end(encoder->writer, packet);

    struct kymo_buffer *out = &encoder->writer->packets;
    packet = begin_packet(encoder, 0);
    size_t interned = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA);
    intern_text(out, PB_INTERNED_EVENT_NAME, stack->id, kymo_wait_title(stack, &encoder->text));
    intern_text(out, PB_INTERNED_ANNOTATION_STRING, stack->id,
                kymo_wait_lines(stack, &encoder->text));
    kymo_proto_end(out, interned);
    kymo_packet_end(encoder->writer, packet);
    if (encoder->text.failed)
        kymo_writer_out_of_memory(encoder->writer);
}

static uint64_t track_of(struct encoder *encoder, const struct kymo_thread *thread)
{
    uint64_t uuid = kymo_map_get_number(&encoder->tracks, thread->track_uuid);
    if (uuid)
        return uuid;
    uuid = kymo_writer_new_uuid(encoder->writer);
    if (!kymo_map_put_number(&encoder->tracks, thread->track_uuid, uuid))
        kymo_writer_out_of_memory(encoder->writer);
    kymo_thread_describe(thread, encoder->writer);
    kymo_track_describe(encoder->writer, uuid, thread->track_uuid, "waits");
    return uuid;
}

static size_t begin_annotation(struct kymo_buffer *out, enum annotation name)
{
    size_t start = kymo_proto_begin(out, PB_EVENT_ANNOTATION);
    kymo_proto_uint(out, PB_ANNOTATION_NAME_IID, name);
    return start;
}

static void annotate(struct kymo_buffer *out, enum annotation name, uint32_t field, uint64_t value)
{
    size_t start = begin_annotation(out, name);
    kymo_proto_uint(out, field, value);
    kymo_proto_end(out, start);
}

static void describe_wait(struct kymo_buffer *out, const struct kymo_wait *wait)
{
    kymo_proto_uint(out, PB_EVENT_CATEGORY_IID, CATEGORY_IID);
    if (wait->stack) {
        kymo_proto_uint(out, PB_EVENT_NAME_IID, wait->stack->id);
        annotate(out, STACK, PB_ANNOTATION_STRING_IID, wait->stack->id);
        /* TrackEvent has a field for this, but older releases of Perfetto count it as an error. */
        annotate(out, CALLSTACK, PB_ANNOTATION_UINT, wait->stack->id);
    } else {
        kymo_proto_string(out, PB_EVENT_NAME, "wait");
    }
    size_t state = begin_annotation(out, STATE);
    kymo_proto_bytes(out, PB_ANNOTATION_STRING, wait->uninterruptible ? "D" : "S", 1);
    kymo_proto_end(out, state);
    if (wait->waker_tid) {
        annotate(out, WAKER_PID, PB_ANNOTATION_INT, (uint64_t)wait->waker_pid);
        annotate(out, WAKER_TID, PB_ANNOTATION_INT, (uint64_t)wait->waker_tid);
    }
    if (wait->waker_stack) {
        annotate(out, WAKER_STACK, PB_ANNOTATION_STRING_IID, wait->waker_stack->id);
        annotate(out, WAKER_CALLSTACK, PB_ANNOTATION_UINT, wait->waker_stack->id);
    }
}

static void write_edge(struct encoder *encoder, const struct kymo_wait *wait, unsigned type,
                       uint64_t time_ns)
{
    struct kymo_buffer *out = &encoder->writer->packets;
    uint64_t track = track_of(encoder, wait->thread);
    size_t packet = begin_packet(encoder, time_ns);
    size_t event = kymo_proto_begin(out, PB_PACKET_TRACK_EVENT);
    kymo_proto_uint(out, PB_EVENT_TYPE, type);
    kymo_proto_uint(out, PB_EVENT_TRACK_UUID, track);
    if (type == PB_TYPE_BEGIN)
        describe_wait(out, wait);
    if (type == PB_TYPE_BEGIN && time_ns != wait->blocked_ns)
        annotate(out, BEGAN, PB_ANNOTATION_INT, wait->blocked_ns);
    kymo_proto_end(out, event);
    kymo_packet_end(encoder->writer, packet);
}

static void encode(void *state, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct wait_block *block = (const struct wait_block *)header;
    struct encoder *encoder = state;
    encoder->writer = encoding->writer;
    encoder->sequence =
        kymo_stack_encoder_select(&encoder->stacks, encoder->writer, block->table, NULL);
    if (!encoder->sequence)
        return;
    uint64_t serial = kymo_stack_table_identity(block->table).serial;
    if (encoder->table_serial != serial) {
        encoder->table_serial = serial;
        kymo_map_deinit(&encoder->written);
        intern_names(encoder);
    }

    for (const struct kymo_wait *wait = block->waits; wait < block->waits + header->events;
         wait++) {
        /* It may be hours long, and would stretch the trace that far back. */
        if (wait->woken_ns && wait->woken_ns <= encoding->from_ns)
            continue;
        intern_stack(encoder, wait->stack);
        intern_stack(encoder, wait->waker_stack);
        write_edge(encoder, wait, PB_TYPE_BEGIN, KYMO_MAX(wait->blocked_ns, encoding->from_ns));
        if (wait->woken_ns)
            write_edge(encoder, wait, PB_TYPE_END, wait->woken_ns);
    }
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    struct encoder *encoder = state;
    kymo_stack_encoder_deinit(&encoder->stacks);
    kymo_map_deinit(&encoder->written);
    kymo_map_deinit(&encoder->tracks);
    kymo_buffer_deinit(&encoder->text);
}

static void release(struct kymo_block *header)
{
    struct wait_block *block = (struct wait_block *)header;
    for (size_t i = 0; i < header->events; i++)
        kymo_thread_unref(block->waits[i].thread);
    kymo_stack_table_unref(block->table);
}

static const struct kymo_block_type block_type = {
    .state_size = sizeof(struct encoder),
    .encode = encode,
    .finish = finish,
    .release = release,
};

struct kymo_block *kymo_wait_block_create(const struct kymo_wait *waits, size_t count,
                                          struct kymo_stack_table *table, uint64_t now_ns)
{
    struct wait_block *block =
        kymo_block_create(&block_type, sizeof(*block) + count * sizeof(*waits));
    if (!block)
        return NULL;
    block->table = kymo_stack_table_ref(table);
    memcpy(block->waits, waits, count * sizeof(*waits));

    struct kymo_block *header = &block->header;
    header->events = count;
    header->stream = (uint64_t)waits->thread->pid;
    header->user = kymo_thread_process(waits->thread)->user;
    header->first_ns = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        uint64_t time_ns = waits[i].woken_ns ?: now_ns;
        header->first_ns = KYMO_MIN(header->first_ns, time_ns);
        header->last_ns = KYMO_MAX(header->last_ns, time_ns);
    }
    return header;
}
