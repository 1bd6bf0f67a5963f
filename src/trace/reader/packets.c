#include "trace/reader/packets.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libdeflate.h>
#include <sys/stat.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "trace/fields.h"
#include "trace/reader/wire.h"

#define PACKET_TAG KYMO_PROTO_TAG(PB_TRACE_PACKET, KYMO_WIRE_BYTES)
#define READ_SIZE (256 * KYMO_KIB)
#define GZIP_FIRST_BYTE 0x1f

enum inflation {
    INFLATED,
    NEEDS_ROOM,
    CORRUPT,
};

struct kymo_error *kymo_packets_open(struct kymo_packets *packets, const char *path)
{
    KYMO_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        return kymo_error_from_errno(errno, "cannot open %s", path);
    if (!S_ISREG(status.st_mode))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 S_ISDIR(status.st_mode)
                                     ? "%s is a folder; name one of the traces in it"
                                     : "%s is not a regular file; save the trace to one first",
                                 path);
    if (!status.st_size)
        return kymo_error_format(KYMO_ERROR_INVALID, "%s is empty; make a trace with `kymo record`",
                                 path);
    *packets = (struct kymo_packets){ .fd = kymo_take_fd(&fd),
                                      .path = path,
                                      .file_size = (uint64_t)status.st_size };
    return NULL;
}

struct kymo_error *kymo_packets_close(struct kymo_packets *packets)
{
    kymo_close_fd(&packets->fd);
    kymo_buffer_deinit(&packets->window);
    kymo_buffer_deinit(&packets->inflated);
    libdeflate_free_decompressor(packets->deflate);
    ZSTD_freeDCtx(packets->zstd);
    return packets->failure;
}

static bool fail(struct kymo_packets *packets, struct kymo_error *err)
{
    packets->failure = kymo_error_first(packets->failure, err);
    return false;
}

static bool stop(struct kymo_packets *packets, enum kymo_trace_ending ending)
{
    packets->ending = ending;
    return false;
}

/* Tries to have `size` unread bytes at hand. */
static bool fill(struct kymo_packets *packets, size_t size)
{
    struct kymo_buffer *window = &packets->window;
    window->size = kymo_cursor_left(&packets->unread);
    if (window->size)
        memmove(window->data, packets->unread.at, window->size);
    size_t room = KYMO_MAX(size, READ_SIZE);
    if (!kymo_buffer_reserve(window, room))
        return fail(packets, kymo_error_no_memory());
    while (window->size < size) {
        ssize_t got = read(packets->fd, window->data + window->size, room - window->size);
        if (got < 0)
            return fail(packets, kymo_error_from_errno(errno, "cannot read %s", packets->path));
        if (!got)
            break;
        window->size += (size_t)got;
    }
    packets->unread = kymo_cursor_over(window->data, window->size);
    return true;
}

/* Takes one whole packet from `bytes`, or leaves them as they are. */
static inline bool take(struct kymo_cursor *bytes, struct kymo_cursor *packet)
{
    struct kymo_cursor rest = *bytes;
    if (kymo_cursor_u8(&rest) != PACKET_TAG)
        return false;
    *packet = kymo_cursor_slice(&rest, kymo_cursor_varint(&rest));
    if (rest.failed)
        return false;
    bytes->at = rest.at;
    return true;
}

static bool refill_and_take(struct kymo_packets *packets, struct kymo_cursor *packet)
{
    if (!fill(packets, 1 + KYMO_VARINT_MAX) || !kymo_cursor_left(&packets->unread))
        return false;
    struct kymo_cursor head = packets->unread;
    uint8_t tag = kymo_cursor_u8(&head);
    if (tag == GZIP_FIRST_BYTE && !packets->position)
        return fail(packets,
                    kymo_error_format(KYMO_ERROR_INVALID,
                                      "%s looks like a gzip file; gunzip it first", packets->path));
    if (tag != PACKET_TAG)
        return stop(packets, KYMO_TRACE_DAMAGED);
    uint64_t size = kymo_cursor_varint(&head);
    if (head.failed || size > packets->file_size)
        return stop(packets, KYMO_TRACE_TRUNCATED);
    if (size > KYMO_PACKET_LIMIT)
        return fail(packets,
                    kymo_error_format(KYMO_ERROR_LIMIT,
                                      "%s has a packet of more than %s, the limit; to read what "
                                      "comes before, cut a copy there with `head -c %" PRIu64 "`",
                                      packets->path, kymo_size_format(KYMO_PACKET_LIMIT).text,
                                      packets->position));
    return fill(packets, (size_t)(head.at - packets->unread.at) + size) &&
           (take(&packets->unread, packet) || stop(packets, KYMO_TRACE_TRUNCATED));
}

static enum inflation inflate(struct kymo_packets *packets, const struct kymo_wire_field *payload,
                              size_t room)
{
    struct kymo_buffer *out = &packets->inflated;
    const uint8_t *in = payload->bytes.at;
    size_t size = kymo_cursor_left(&payload->bytes);
    if (payload->number == PB_PACKET_ZSTD) {
        size_t result = ZSTD_decompressDCtx(packets->zstd, out->data, room, in, size);
        if (ZSTD_isError(result))
            return ZSTD_getErrorCode(result) == ZSTD_error_dstSize_tooSmall ? NEEDS_ROOM : CORRUPT;
        out->size = result;
        return INFLATED;
    }
    enum libdeflate_result result =
        (size && *in == GZIP_FIRST_BYTE ? libdeflate_gzip_decompress : libdeflate_zlib_decompress)(
            packets->deflate, in, size, out->data, room, &out->size);
    if (result == LIBDEFLATE_INSUFFICIENT_SPACE)
        return NEEDS_ROOM;
    return result == LIBDEFLATE_SUCCESS ? INFLATED : CORRUPT;
}

static bool refuse_bomb(struct kymo_packets *packets)
{
    return fail(packets,
                kymo_error_format(KYMO_ERROR_LIMIT,
                                  "%s expands further than any real trace, so it was not read "
                                  "(the limits are %s a batch, and %d times the file past %s); if "
                                  "it is one, record it with no compression",
                                  packets->path, kymo_size_format(KYMO_PACKET_LIMIT).text,
                                  KYMO_EXPANSION_RATIO,
                                  kymo_size_format(KYMO_EXPANSION_ALLOWANCE).text));
}

static bool open_batch(struct kymo_packets *packets, const struct kymo_wire_field *payload)
{
    if (!packets->deflate) {
        packets->deflate = libdeflate_alloc_decompressor();
        packets->zstd = ZSTD_createDCtx();
    }
    struct kymo_buffer *out = &packets->inflated;
    enum inflation result = NEEDS_ROOM;
    for (size_t room = KYMO_MAX(out->size * 2, KYMO_MIB); result == NEEDS_ROOM; room *= 4) {
        room = KYMO_MIN(room, KYMO_PACKET_LIMIT);
        out->size = 0;
        if (!packets->deflate || !packets->zstd || !kymo_buffer_reserve(out, room))
            return fail(packets, kymo_error_no_memory());
        result = inflate(packets, payload, room);
        if (result == NEEDS_ROOM && room == KYMO_PACKET_LIMIT)
            return refuse_bomb(packets);
    }
    if (result == CORRUPT)
        return stop(packets, KYMO_TRACE_DAMAGED);
    packets->inflated_total += out->size;
    if (packets->inflated_total >
        KYMO_EXPANSION_ALLOWANCE + KYMO_EXPANSION_RATIO * packets->position)
        return refuse_bomb(packets);
    packets->batch = kymo_cursor_over(out->data, out->size);
    return true;
}

static inline bool find_payload(struct kymo_cursor packet, struct kymo_wire_field *payload)
{
    /* Most packets open with their timestamp, and no batch has one. */
    if (kymo_cursor_left(&packet) &&
        *packet.at == KYMO_PROTO_TAG(PB_PACKET_TIMESTAMP, KYMO_WIRE_VARINT))
        return false;
    while (kymo_wire_next(&packet, payload))
        if (payload->number == PB_PACKET_DEFLATED || payload->number == PB_PACKET_ZSTD)
            return true;
    return false;
}

bool kymo_packets_next(struct kymo_packets *packets, struct kymo_cursor *packet)
{
    while (!kymo_cursor_left(&packets->batch)) {
        const uint8_t *start = packets->unread.at;
        if (!take(&packets->unread, packet)) {
            if (!refill_and_take(packets, packet))
                return false;
            start = packets->window.data;
        }
        packets->position += (size_t)(packet->end - start);
        struct kymo_wire_field payload;
        if (!find_payload(*packet, &payload))
            return true;
        if (!open_batch(packets, &payload))
            return false;
    }
    return take(&packets->batch, packet) || stop(packets, KYMO_TRACE_DAMAGED);
}
