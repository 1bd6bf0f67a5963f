#include "serve/readout.h"

#include "serve/notes.h"

/* After this many replies, producers and other consumers get a turn. */
#define REPLIES_PER_TURN 8

/* ReadBuffersResponse. Its slices are written by hand, since there is one for every packet. */
enum {
    TAG_SLICE = KYMO_PROTO_TAG(2, KYMO_WIRE_BYTES),
    TAG_DATA = KYMO_PROTO_TAG(1, KYMO_WIRE_BYTES),
    TAG_ENDS_PACKET = KYMO_PROTO_TAG(2, KYMO_WIRE_VARINT),
    SLICE_OVERHEAD = 10,
};

void kymo_readout_deinit(struct kymo_readout *readout)
{
    uint64_t bytes;
    if (readout->state != KYMO_READOUT_NEW)
        kymo_error_destroy(kymo_output_finish(&readout->output, 0, &bytes));
    kymo_buffer_deinit(&readout->reply);
    *readout = (struct kymo_readout){ 0 };
}

static void encode(struct kymo_readout *readout, struct kymo_block *block)
{
    if (block)
        kymo_output_encode(&readout->output, block);
    else
        kymo_writer_out_of_memory(&readout->output.writer);
    kymo_block_unref(block);
}

static void encode_ending(struct kymo_readout *readout, struct kymo_tracing *tracing)
{
    struct kymo_output *output = &readout->output;
    for (unsigned i = 0; i < KYMO_SOURCE_OWN; i++)
        kymo_output_lose(output, i, kymo_tracing_take_lost(tracing, i), output->last_ns);
    encode(readout, kymo_tracing_notes(tracing, true));
    kymo_output_advance(output, 0);
    if (tracing->stage == KYMO_TRACING_ENDED &&
        kymo_store_watermark(&tracing->store) == UINT64_MAX) {
        kymo_output_end(output, tracing->end_ns);
        readout->state = KYMO_READOUT_FINISHED;
    }
    kymo_writer_emit(&output->writer);
    readout->all_encoded = true;
}

/* Encodes until the writer has a batch to send, or there is nothing more. */
static void refill(struct kymo_readout *readout, struct kymo_tracing *tracing)
{
    struct kymo_writer *writer = &readout->output.writer;
    if (readout->sent < writer->kept.size)
        return;
    readout->sent = writer->kept.size = 0;
    while (!writer->kept.size && !readout->all_encoded) {
        uint64_t watermark_ns;
        struct kymo_block *block =
            readout->blocks_left ? kymo_store_take(&tracing->store, &watermark_ns) : NULL;
        if (block) {
            readout->blocks_left--;
            kymo_output_advance(&readout->output, watermark_ns);
            encode(readout, block);
        } else {
            encode_ending(readout, tracing);
        }
    }
}

/* Turns kept packets into slices, until the reply is full. Returns its size. */
static size_t slice(struct kymo_readout *readout, uint8_t *reply)
{
    const struct kymo_buffer *kept = &readout->output.writer.kept;
    struct kymo_cursor rest = kymo_cursor_over(kept->data, kept->size);
    kymo_cursor_bytes(&rest, readout->sent);
    uint8_t *at = reply, *full = reply + KYMO_IPC_REPLY_MAX - SLICE_OVERHEAD;
    size_t left = readout->packet_left;
    while (at < full && kymo_cursor_left(&rest)) {
        if (!left) {
            kymo_cursor_u8(&rest);
            left = kymo_cursor_varint(&rest);
        }
        size_t size = KYMO_MIN(left, (size_t)(full - at));
        left -= size;
        *at++ = TAG_SLICE;
        at = kymo_varint_put(at, 1 + kymo_varint_size(size) + size + 2);
        *at++ = TAG_DATA;
        at = mempcpy(kymo_varint_put(at, size), rest.at, size);
        rest.at += size;
        *at++ = TAG_ENDS_PACKET;
        *at++ = !left;
    }
    readout->packet_left = left;
    readout->sent = kept->size - kymo_cursor_left(&rest);
    return (size_t)(at - reply);
}

void kymo_readout_continue(struct kymo_readout *readout, struct kymo_tracing *tracing)
{
    const struct kymo_writer *writer = &readout->output.writer;
    for (int turn = 0; readout->call.peer && !kymo_ipc_unsent(readout->call.peer); turn++) {
        if (turn == REPLIES_PER_TURN) {
            kymo_tracing_poke(tracing);
            return;
        }
        refill(readout, tracing);
        uint8_t *reply = kymo_buffer_reserve(&readout->reply, KYMO_IPC_REPLY_MAX);
        bool failed = !reply || writer->failure, has_more = !failed && writer->kept.size;
        if (failed)
            kymo_ipc_fail(readout->call);
        else
            kymo_ipc_reply_bytes(readout->call, reply, slice(readout, reply), has_more);
        if (!has_more)
            readout->call.peer = NULL;
    }
}

void kymo_readout_begin(struct kymo_readout *readout, struct kymo_tracing *tracing,
                        struct kymo_ipc_call call)
{
    if (readout->call.peer) {
        kymo_ipc_fail(call);
        return;
    }
    if (tracing->options.destination || !tracing->prepared ||
        kymo_tracing_awaits_trigger(tracing) || readout->state == KYMO_READOUT_FINISHED) {
        kymo_ipc_reply(call, NULL);
        return;
    }
    kymo_tracing_collect(tracing);
    if (readout->state == KYMO_READOUT_NEW) {
        struct kymo_output_options options = kymo_tracing_output(tracing);
        struct kymo_error *err = kymo_output_init(&readout->output, -1, "the trace", &options);
        if (err) {
            kymo_error_destroy(err);
            kymo_ipc_fail(call);
            return;
        }
        readout->state = KYMO_READOUT_OPEN;
    }
    readout->call = call;
    readout->all_encoded = false;
    readout->blocks_left = 0;
    for (size_t i = 0; i < tracing->store.count; i++)
        readout->blocks_left += kymo_store_blocks_held(&tracing->store.buffers[i]);
    encode(readout, kymo_tracing_notes(tracing, false));
    kymo_readout_continue(readout, tracing);
}
