#include "sources/perf/stack_encoder.h"

enum kind {
    MODULE = 1,
    FRAME = 2,
    STACK = 4,
};

void kymo_stack_encoder_deinit(struct kymo_stack_encoder *encoder)
{
    KYMO_MAP_FOREACH(entry, &encoder->sequences) {
        struct kymo_stack_sequence *sequence = entry->pointer;
        kymo_buffer_deinit(&sequence->written);
        free(sequence);
    }
    kymo_map_deinit(&encoder->sequences);
}

struct kymo_stack_sequence *kymo_stack_encoder_select(struct kymo_stack_encoder *encoder,
                                                      struct kymo_writer *writer,
                                                      const struct kymo_stack_table *table,
                                                      const struct kymo_buffer *defaults)
{
    struct kymo_stack_table_identity identity = kymo_stack_table_identity(table);
    struct kymo_stack_sequence *sequence = kymo_map_get(&encoder->sequences, identity.lineage);
    if (!sequence) {
        sequence = calloc(1, sizeof(*sequence));
        if (!sequence || !kymo_map_put(&encoder->sequences, identity.lineage, sequence)) {
            free(sequence);
            kymo_writer_out_of_memory(writer);
            return NULL;
        }
        sequence->id = kymo_writer_new_sequence(writer);
    }
    if (sequence->serial != identity.serial) {
        sequence->serial = identity.serial;
        sequence->written.size = 0;
        size_t packet = kymo_packet_begin(writer, sequence->id, 0);
        kymo_proto_uint(&writer->packets, PB_PACKET_SEQUENCE_FLAGS, PB_SEQUENCE_CLEARED);
        if (defaults)
            kymo_proto_bytes(&writer->packets, PB_PACKET_DEFAULTS, defaults->data, defaults->size);
        kymo_packet_end(writer, packet);
    }
    return sequence;
}

/* Whether this is the first time that the sequence meets the thing. */
static bool is_new(struct kymo_stack_sequence *sequence, enum kind kind, uint32_t id)
{
    struct kymo_buffer *written = &sequence->written;
    if (id >= written->size) {
        size_t extra = id + 1 - written->size;
        uint8_t *at = kymo_buffer_reserve(written, extra);
        if (!at)
            return true; /* writing it twice does no harm */
        memset(at, 0, extra);
        written->size += extra;
    }
    bool met = written->data[id] & kind;
    written->data[id] |= kind;
    return !met;
}

static void write_text(struct kymo_buffer *out, uint32_t field, uint64_t iid, const char *text)
{
    size_t entry = kymo_proto_begin(out, field);
    kymo_proto_uint(out, PB_INTERNED_IID, iid);
    kymo_proto_string(out, PB_INTERNED_TEXT, text);
    kymo_proto_end(out, entry);
}

/* Addresses are the binary's own, so one mapping with no start or bias serves every process. */
static void write_module(struct kymo_buffer *out, const struct kymo_stack_module *module)
{
    /* Readers put a slash before each part of a path. */
    write_text(out, PB_INTERNED_MAPPING_PATH, module->id, module->path + (module->path[0] == '/'));
    size_t entry = kymo_proto_begin(out, PB_INTERNED_BUILD_ID);
    kymo_proto_uint(out, PB_INTERNED_IID, module->id);
    kymo_proto_bytes(out, PB_INTERNED_TEXT, module->build_id.bytes, module->build_id.size);
    kymo_proto_end(out, entry);

    entry = kymo_proto_begin(out, PB_INTERNED_MAPPING);
    kymo_proto_uint(out, PB_INTERNED_IID, module->id);
    kymo_proto_uint(out, PB_MAPPING_BUILD_ID, module->id);
    kymo_proto_uint(out, PB_MAPPING_PATH, module->id);
    kymo_proto_end(out, entry);
}

static void write_frame(struct kymo_buffer *out, const struct kymo_stack_frame *frame)
{
    if (frame->name)
        write_text(out, PB_INTERNED_FUNCTION_NAME, frame->id, frame->name);
    size_t entry = kymo_proto_begin(out, PB_INTERNED_FRAME);
    kymo_proto_uint(out, PB_INTERNED_IID, frame->id);
    if (frame->name)
        kymo_proto_uint(out, PB_FRAME_FUNCTION_NAME, frame->id);
    kymo_proto_uint(out, PB_FRAME_MAPPING, frame->module->id);
    /* A trace is shared, and a kernel address would tell where the running kernel is loaded. */
    bool secret = frame->module->kind == KYMO_BINARY_KERNEL;
    kymo_proto_uint(out, PB_FRAME_REL_PC, secret ? 0 : frame->address);
    kymo_proto_end(out, entry);
}

void kymo_stack_sequence_intern(struct kymo_stack_sequence *sequence, struct kymo_writer *writer,
                                const struct kymo_stack *stack)
{
    if (!is_new(sequence, STACK, stack->id))
        return;
    struct kymo_buffer *out = &writer->packets;
    size_t interned = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA);
    for (uint32_t i = 0; i < stack->depth; i++) {
        const struct kymo_stack_frame *frame = stack->frames[i];
        if (!is_new(sequence, FRAME, frame->id))
            continue;
        if (is_new(sequence, MODULE, frame->module->id))
            write_module(out, frame->module);
        write_frame(out, frame);
    }
    size_t entry = kymo_proto_begin(out, PB_INTERNED_CALLSTACK);
    kymo_proto_uint(out, PB_INTERNED_IID, stack->id);
    for (uint32_t i = 0; i < stack->depth; i++)
        kymo_proto_uint(out, PB_CALLSTACK_FRAME, stack->frames[i]->id);
    kymo_proto_end(out, entry);
    kymo_proto_end(out, interned);
}
