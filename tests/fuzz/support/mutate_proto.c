/* Mutates protobuf with no schema: bytes that parse as a message are taken for one. */
#include "fuzz/support/fuzz.h"

#define GROWTH 64

static unsigned roll(unsigned *seed, size_t bound)
{
    return (unsigned)((size_t)rand_r(seed) % bound);
}

/* 0 if it is not a message. */
static size_t count_fields(struct kymo_cursor message)
{
    size_t count = 0;
    KYMO_WIRE_FOREACH(field, &message)
        count++;
    return message.failed ? 0 : count;
}

/* The bytes of a field chosen at random, with its tag. */
static struct kymo_cursor choose_field(struct kymo_cursor message, size_t count, unsigned *seed,
                                       struct kymo_wire_field *field)
{
    const uint8_t *start = message.at;
    for (size_t left = 1 + roll(seed, count); left; left--) {
        start = message.at;
        kymo_wire_next(&message, field);
    }
    return (struct kymo_cursor){ start, message.at, false };
}

static void append_mutated(struct kymo_buffer *out, struct kymo_cursor bytes, size_t growth)
{
    size_t size = kymo_cursor_left(&bytes), start = out->size;
    kymo_buffer_append(out, bytes.at, size);
    CHECK(kymo_buffer_reserve(out, growth));
    out->size = start + LLVMFuzzerMutate(out->data + start, size, size + growth);
}

static uint64_t mutate_number(uint64_t value, unsigned *seed)
{
    switch (roll(seed, 4)) {
    case 0:
        return value + roll(seed, 9) - 4;
    case 1:
        return roll(seed, 128);
    case 2:
        return (UINT64_C(2) << roll(seed, 64)) - roll(seed, 3);
    default:
        LLVMFuzzerMutate((uint8_t *)&value, sizeof(value), sizeof(value));
        return value;
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the input, which is short */
static void mutate(struct kymo_buffer *out, struct kymo_cursor message, unsigned *seed)
{
    size_t count = count_fields(message);
    if (!count || !roll(seed, 24)) {
        append_mutated(out, message, GROWTH);
        return;
    }
    struct kymo_wire_field field, other;
    struct kymo_cursor old = choose_field(message, count, seed, &field);
    unsigned wire_type = *old.at & 7, choice = roll(seed, 24);
    kymo_buffer_append(out, message.at, (size_t)(old.at - message.at));
    if (choice == 0) {
        /* The field is dropped. */
    } else if (choice <= 2) {
        struct kymo_cursor copy = choose_field(message, count, seed, &other);
        for (unsigned times = choice == 1 ? 1 : 1 + roll(seed, 32); times; times--)
            kymo_buffer_append(out, copy.at, kymo_cursor_left(&copy));
        kymo_buffer_append(out, old.at, kymo_cursor_left(&old));
    } else if (wire_type == KYMO_WIRE_BYTES) {
        size_t start = kymo_proto_begin(out, choice == 3 ? 1 + roll(seed, 70) : field.number);
        mutate(out, field.bytes, seed);
        kymo_proto_end(out, start);
    } else if (wire_type == KYMO_WIRE_VARINT) {
        kymo_proto_uint(out, choice == 3 ? 1 + roll(seed, 70) : field.number,
                        mutate_number(field.value, seed));
    } else {
        kymo_proto_fixed64(out, field.number, mutate_number(field.value, seed));
    }
    kymo_buffer_append(out, old.end, (size_t)(message.end - old.end));
}

size_t fuzz_mutate_proto(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    KYMO_AUTO_BUFFER struct kymo_buffer out = { 0 };
    mutate(&out, kymo_cursor_over(data, size), &seed);
    if (!out.size || out.size > max_size)
        return LLVMFuzzerMutate(data, size, max_size);
    memcpy(data, out.data, out.size);
    return out.size;
}
