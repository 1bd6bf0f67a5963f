#include "fuzz/support/perf_records.h"

#include <zstd.h>

#include "import/perf_file.h"

enum field {
    WORD = 1,
    BYTES,
    COUNTED,
    RECORD,
    COMPRESSED,
    TYPE,
    MISC,
    AUX,
};

#define AUX_FIELDS_SIZE 32

static void append_record(struct kymo_buffer *out, uint64_t type, uint64_t misc, const void *body,
                          size_t size)
{
    struct perf_event_header header = { (uint32_t)type, (uint16_t)misc,
                                        (uint16_t)(sizeof(header) + size) };
    kymo_buffer_append(out, &header, sizeof(header));
    kymo_buffer_append(out, body, size);
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the input, which is short */
void fuzz_perf_append(struct kymo_buffer *out, struct kymo_cursor message)
{
    KYMO_WIRE_FOREACH(field, &message) {
        KYMO_AUTO_BUFFER struct kymo_buffer inner = { 0 };
        if ((field.number >= COUNTED && field.number <= COMPRESSED) || field.number == AUX)
            fuzz_perf_append(&inner, field.bytes);
        if (field.number == WORD) {
            kymo_buffer_append(out, &field.value, sizeof(field.value));
        } else if (field.number == BYTES) {
            kymo_buffer_append(out, field.bytes.at, kymo_cursor_left(&field.bytes));
        } else if (field.number == COUNTED) {
            kymo_buffer_append(out, &(uint64_t){ inner.size }, sizeof(uint64_t));
            kymo_buffer_append(out, inner.data, inner.size);
        } else if (field.number == RECORD) {
            struct kymo_wire_message record = kymo_wire_parse(field.bytes);
            kymo_buffer_append(&inner, &(uint64_t){ 0 }, -inner.size % sizeof(uint64_t));
            append_record(out, record.at[TYPE].value, record.at[MISC].value, inner.data,
                          inner.size);
        } else if (field.number == AUX && inner.size >= AUX_FIELDS_SIZE) {
            struct perf_event_header header = { KYMO_PERF_RECORD_AUXTRACE, 0,
                                                AUX_FIELDS_SIZE + 2 * sizeof(uint64_t) };
            kymo_buffer_append(out, &header, sizeof(header));
            kymo_buffer_append(out, &(uint64_t){ inner.size - AUX_FIELDS_SIZE }, sizeof(uint64_t));
            kymo_buffer_append(out, inner.data, inner.size);
        } else if (field.number == COMPRESSED) {
            size_t room = ZSTD_compressBound(inner.size);
            KYMO_AUTO_FREE uint8_t *packed = malloc(room);
            size_t size = ZSTD_compress(packed, room, inner.data, inner.size, 1);
            CHECK(!ZSTD_isError(size));
            append_record(out, KYMO_PERF_RECORD_COMPRESSED, 0, packed, size);
        }
    }
}
