#include "trace/filter.h"

#include "base/array.h"
#include "trace/fields.h"
#include "trace/reader/wire.h"

/* A word of bytecode is a field's number, then three bits of these. */
enum opcode {
    END_OF_MESSAGE,
    FIELD,
    RANGE,        /* the next word is its length */
    NESTED,       /* the next word is the index of its message */
    STRING,       /* to be redacted; with no rules for that, it is any field */
    TYPED_STRING, /* the next word is its type */
};

#define WHOLE UINT32_MAX

struct rule {
    uint64_t first, end; /* numbers of fields */
    uint32_t message;    /* that filters the field's contents, or WHOLE */
};

struct kymo_filter {
    KYMO_ARRAY(struct rule) rules;
    KYMO_ARRAY(size_t) ends; /* of each message's rules; the first message is the trace */
};

static size_t start_of(const struct kymo_filter *filter, size_t message)
{
    return message ? filter->ends.items[message - 1] : 0;
}

static int compare_rules(const void *a, const void *b)
{
    const struct rule *first = a, *second = b;
    return (first->first >= second->end) - (second->first >= first->end);
}

static const struct rule *find_rule(const struct kymo_filter *filter, uint32_t message,
                                    uint64_t number)
{
    size_t start = start_of(filter, message);
    return bsearch(&(struct rule){ number, number + 1, 0 }, filter->rules.items + start,
                   filter->ends.items[message] - start, sizeof(struct rule), compare_rules);
}

/* The last word is the FNV-1a hash of the others. Cuts it off. */
static bool take_checksum(struct kymo_cursor *bytecode)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (struct kymo_cursor rest = *bytecode;;) {
        const uint8_t *start = rest.at;
        uint32_t word = (uint32_t)kymo_cursor_varint(&rest);
        if (rest.failed)
            return false;
        if (!kymo_cursor_left(&rest)) {
            bytecode->end = start;
            return word == (uint32_t)hash;
        }
        for (int shift = 0; shift < 32; shift += 8)
            hash = (hash ^ (uint8_t)(word >> shift)) * UINT64_C(0x100000001b3);
    }
}

static struct kymo_error *invalid(const char *why)
{
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "the filter's bytecode %s; make it again with proto_filter", why);
}

static struct kymo_error *read_word(struct kymo_filter *filter, struct kymo_cursor *bytecode)
{
    uint32_t word = (uint32_t)kymo_cursor_varint(bytecode), number = word >> 3;
    enum opcode opcode = word & 7;
    if (opcode == END_OF_MESSAGE)
        return KYMO_ARRAY_PUSH(&filter->ends, filter->rules.count) ? NULL : kymo_error_no_memory();
    uint32_t operand =
        opcode == FIELD || opcode == STRING ? 0 : (uint32_t)kymo_cursor_varint(bytecode);
    struct rule rule = { number, (uint64_t)number + (opcode == RANGE ? operand : 1),
                         opcode == NESTED ? operand : WHOLE };
    if (opcode > TYPED_STRING || !number || bytecode->failed ||
        (opcode == NESTED && operand == WHOLE))
        return invalid("has a word that means nothing");
    if (filter->rules.count > start_of(filter, filter->ends.count) &&
        number < filter->rules.items[filter->rules.count - 1].end)
        return invalid("has fields out of order");
    return KYMO_ARRAY_PUSH(&filter->rules, rule) ? NULL : kymo_error_no_memory();
}

static struct kymo_error *load(struct kymo_filter *filter, struct kymo_cursor bytecode)
{
    if (!take_checksum(&bytecode))
        return invalid("fails its checksum");
    while (kymo_cursor_left(&bytecode)) {
        struct kymo_error *err = read_word(filter, &bytecode);
        if (err)
            return err;
    }
    if (!filter->rules.count || start_of(filter, filter->ends.count) != filter->rules.count)
        return invalid("is cut short");
    KYMO_ARRAY_FOREACH(rule, &filter->rules)
        if (rule->message != WHOLE && rule->message >= filter->ends.count)
            return invalid("names a message that it lacks");
    const struct rule *packet = find_rule(filter, 0, PB_TRACE_PACKET);
    return packet && packet->message != WHOLE ? NULL : invalid("is not for a Trace");
}

struct kymo_error *kymo_filter_create(struct kymo_cursor bytecode, struct kymo_filter **out)
{
    struct kymo_filter *filter = calloc(1, sizeof(*filter));
    struct kymo_error *err = filter ? load(filter, bytecode) : kymo_error_no_memory();
    if (err)
        kymo_filter_destroy(filter);
    else
        *out = filter;
    return err;
}

void kymo_filter_destroy(struct kymo_filter *filter)
{
    if (!filter)
        return;
    free(filter->rules.items);
    free(filter->ends.items);
    free(filter);
}

static void apply(const struct kymo_filter *filter, uint32_t message, unsigned depth,
                  struct kymo_cursor bytes, struct kymo_buffer *out)
{
    struct kymo_wire_field field;
    for (const uint8_t *start = bytes.at; kymo_wire_next(&bytes, &field); start = bytes.at) {
        const struct rule *rule = find_rule(filter, message, field.number);
        if (rule && rule->message == WHOLE) {
            kymo_buffer_append(out, start, (size_t)(bytes.at - start));
        } else if (rule && (*start & 7) == KYMO_WIRE_BYTES && depth < KYMO_FILTER_DEPTH_MAX) {
            size_t nested = kymo_proto_begin(out, field.number);
            apply(filter, rule->message, depth + 1, field.bytes, out);
            kymo_proto_end(out, nested);
        }
    }
}

void kymo_filter_apply(const struct kymo_filter *filter, struct kymo_cursor trace,
                       struct kymo_buffer *out)
{
    apply(filter, 0, 0, trace, out);
}
