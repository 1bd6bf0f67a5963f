#include "trace/writer.h"

#include <assert.h>
#include <libdeflate.h>
#include <zstd.h>

#include "base/cursor.h"
#include "base/file.h"

/* Higher levels cost several times the CPU and gain little on packets this regular. */
enum {
    COMPRESSION_LEVEL = 1
};

struct kymo_error *kymo_writer_init(struct kymo_writer *writer, int fd, const char *name,
                                    enum kymo_compression compression)
{
    *writer = (struct kymo_writer){
        .fd = fd, .name = name, .last_sequence = KYMO_SEQUENCE_PLAIN, .last_uuid = 1
    };
    if (compression == KYMO_COMPRESS_DEFLATE)
        writer->deflate = libdeflate_alloc_compressor(COMPRESSION_LEVEL);
    if (compression == KYMO_COMPRESS_ZSTD)
        writer->zstd = ZSTD_createCCtx();
    if (compression != KYMO_COMPRESS_NONE && !writer->deflate && !writer->zstd)
        return kymo_error_no_memory();
    return NULL;
}

void kymo_writer_deinit(struct kymo_writer *writer)
{
    kymo_buffer_deinit(&writer->packets);
    kymo_buffer_deinit(&writer->filtered);
    kymo_buffer_deinit(&writer->compressed);
    kymo_buffer_deinit(&writer->mended);
    kymo_buffer_deinit(&writer->kept);
    libdeflate_free_compressor(writer->deflate);
    ZSTD_freeCCtx(writer->zstd);
    kymo_error_destroy(writer->failure);
    *writer = (struct kymo_writer){ 0 };
}

/* Makes `compressed` one packet that holds all of `in`. */
static void compress(struct kymo_writer *writer, const struct kymo_buffer *in)
{
    struct kymo_buffer *out = &writer->compressed;
    out->size = 0;
    size_t packet = kymo_proto_begin(out, PB_TRACE_PACKET);
    size_t payload = kymo_proto_begin(out, writer->zstd ? PB_PACKET_ZSTD : PB_PACKET_DEFLATED);

    size_t bound = writer->zstd ? ZSTD_compressBound(in->size)
                                : libdeflate_zlib_compress_bound(writer->deflate, in->size);
    uint8_t *at = kymo_buffer_reserve(out, bound);
    if (!at)
        return;
    size_t size =
        writer->zstd
            ? ZSTD_compressCCtx(writer->zstd, at, bound, in->data, in->size, COMPRESSION_LEVEL)
            : libdeflate_zlib_compress(writer->deflate, in->data, in->size, at, bound);
    if (size > bound) { /* zstd's error codes; with this much room, only memory can lack */
        out->failed = true;
        return;
    }
    out->size += size;
    kymo_proto_end(out, payload);
    kymo_proto_end(out, packet);
}

static struct kymo_error *keep(struct kymo_writer *writer, struct kymo_buffer *batch)
{
    writer->bytes_written += batch->size;
    if (writer->kept.size) {
        kymo_buffer_append(&writer->kept, batch->data, batch->size);
        return writer->kept.failed ? kymo_error_no_memory() : NULL;
    }
    struct kymo_buffer spare = writer->kept;
    writer->kept = *batch;
    *batch = spare;
    return NULL;
}

/* The size of the first packets that fit in `room`, which is less than all. */
static size_t fitting_size(const struct kymo_buffer *batch, size_t room)
{
    size_t size = 0;
    for (struct kymo_cursor rest = kymo_cursor_over(batch->data, room); !rest.failed;) {
        size = room - kymo_cursor_left(&rest);
        kymo_cursor_u8(&rest);
        kymo_cursor_bytes(&rest, kymo_cursor_varint(&rest));
    }
    return size;
}

/* False, with errno set, on failure. */
static bool write_whole(const struct kymo_writer *writer, const struct kymo_buffer *batch)
{
    for (size_t done = 0; done < batch->size;) {
        ssize_t wrote =
            TEMP_FAILURE_RETRY(write(writer->fd, batch->data + done, batch->size - done));
        if (wrote >= 0)
            done += (size_t)wrote;
        else if (!writer->make_room || !writer->make_room(writer->room_context))
            return false;
    }
    return true;
}

static struct kymo_error *put(struct kymo_writer *writer, struct kymo_buffer *batch)
{
    if (writer->fd < 0)
        return keep(writer, batch);

    bool is_full = writer->limit && batch->size > writer->limit - writer->bytes_written;
    if (is_full)
        batch->size = fitting_size(batch, writer->limit - writer->bytes_written);
    off_t whole = lseek(writer->fd, 0, SEEK_CUR);
    if (write_whole(writer, batch)) {
        writer->bytes_written += batch->size;
        return is_full ? kymo_error_format(KYMO_ERROR_LIMIT, "%s is full", writer->name) : NULL;
    }
    int errnum = errno;
    bool is_torn = whole >= 0 && ftruncate(writer->fd, whole) < 0;
    return kymo_error_from_errno(errnum, "cannot write %s%s", writer->name,
                                 is_torn && errno != EINVAL ? ", which ends in part of a packet"
                                                            : "");
}

static struct kymo_error *write_batch(struct kymo_writer *writer)
{
    struct kymo_buffer *batch = &writer->packets;
    if (writer->filter && !batch->failed) {
        writer->filtered.size = 0;
        kymo_filter_apply(writer->filter, kymo_cursor_over(batch->data, batch->size),
                          &writer->filtered);
        batch = &writer->filtered;
    }
    if (batch->size && !batch->failed && (writer->deflate || writer->zstd)) {
        compress(writer, batch);
        batch = &writer->compressed;
    }
    return batch->failed ? kymo_error_no_memory() : put(writer, batch);
}

void kymo_writer_emit(struct kymo_writer *writer)
{
    if (!writer->failure)
        writer->failure = write_batch(writer);
    writer->packets.size = 0;
}

struct kymo_error *kymo_writer_flush(struct kymo_writer *writer)
{
    kymo_writer_emit(writer);
    if (!writer->failure)
        return NULL;
    return kymo_error_format(writer->failure->code, "%s", writer->failure->message);
}

struct kymo_error *kymo_writer_put_batches(struct kymo_writer *writer, struct kymo_buffer *batches)
{
    assert(!writer->filter);
    kymo_writer_emit(writer);
    if (!writer->failure)
        writer->failure = put(writer, batches);
    return kymo_writer_flush(writer);
}

struct kymo_text kymo_writer_mend_text(struct kymo_writer *writer, struct kymo_text text)
{
    writer->mended.size = 0;
    kymo_text_append_utf8(&writer->mended, text.bytes, text.size);
    if (!writer->mended.failed)
        return (struct kymo_text){ writer->mended.data, writer->mended.size };
    kymo_writer_out_of_memory(writer);
    return kymo_text_of("");
}

size_t kymo_packet_begin(struct kymo_writer *writer, uint32_t sequence, uint64_t time_ns)
{
    size_t packet = kymo_proto_begin(&writer->packets, PB_TRACE_PACKET);
    if (time_ns)
        kymo_proto_uint(&writer->packets, PB_PACKET_TIMESTAMP, time_ns);
    kymo_proto_uint(&writer->packets, PB_PACKET_SEQUENCE, sequence);
    return packet;
}
