#include "sources/perfetto/wish.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "sources/perfetto/packet.h"

#define MATCH_MEMORY_KIB 1024

static void filter_deinit(struct kymo_producer_filter *filter)
{
    kymo_intern_deinit(&filter->names);
    KYMO_ARRAY_FOREACH(pattern, &filter->patterns)
        pcre2_code_free(*pattern);
    free(filter->patterns.items);
}

static struct kymo_error *add_pattern(struct kymo_producer_filter *filter, const char *text)
{
    if (strlen(text) > KYMO_PATTERN_BYTES_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "shorten the pattern '%.32s...' to %d bytes",
                                 text, KYMO_PATTERN_BYTES_MAX);
    if (!KYMO_ARRAY_RESERVE(&filter->patterns, 1))
        return kymo_error_no_memory();
    int code;
    size_t offset;
    pcre2_code *pattern =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED,
                      PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_NEVER_UTF, &code, &offset, NULL);
    if (pattern) {
        filter->patterns.items[filter->patterns.count++] = pattern;
        return NULL;
    }
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof(reason));
    return kymo_error_format(KYMO_ERROR_INVALID, "bad pattern of producers '%s': %s", text, reason);
}

struct kymo_error *kymo_wish_set_filter(struct kymo_wish *wish,
                                        const struct kymo_port_request *request)
{
    KYMO_AUTO(filter_deinit) struct kymo_producer_filter filter = { 0 };
    for (size_t i = 0; i < request->producer_name_count; i++) {
        const char *name = request->producer_names[i];
        if (!kymo_intern_add(&filter.names, name, strlen(name), NULL))
            return kymo_error_no_memory();
    }
    for (size_t i = 0; i < request->producer_pattern_count; i++) {
        struct kymo_error *err = add_pattern(&filter, request->producer_patterns[i]);
        if (err)
            return err;
    }
    struct kymo_producer_filter old = wish->filter;
    wish->filter = filter;
    filter = old;
    return NULL;
}

struct kymo_error *kymo_wish_init(struct kymo_wish *wish, const struct kymo_port_request *request,
                                  uint16_t buffer_id)
{
    if (request->config_size > KYMO_IPC_REPLY_MAX - KYMO_KIB)
        return kymo_error_format(KYMO_ERROR_LIMIT, "the config of %s does not fit in %s",
                                 request->name, kymo_size_format(KYMO_IPC_FRAME_MAX).text);
    wish->name = strdup(request->name);
    wish->buffer = request->buffer;
    /* Of a field that is given twice, the last counts. */
    kymo_buffer_append(&wish->config, request->config, request->config_size);
    kymo_proto_uint(&wish->config, SDK_CONFIG_TARGET_BUFFER, buffer_id);
    return wish->name && !wish->config.failed ? kymo_wish_set_filter(wish, request)
                                              : kymo_error_no_memory();
}

void kymo_wish_deinit(struct kymo_wish *wish)
{
    free(wish->name);
    kymo_buffer_deinit(&wish->config);
    filter_deinit(&wish->filter);
}

static bool pattern_matches(const pcre2_code *pattern, const char *name)
{
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    pcre2_match_data *found = limits ? pcre2_match_data_create(1, NULL) : NULL;
    bool matches = false;
    if (found) {
        pcre2_set_match_limit(limits, KYMO_PATTERN_STEPS_MAX);
        pcre2_set_heap_limit(limits, MATCH_MEMORY_KIB);
        matches =
            pcre2_match(pattern, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, found, limits) >= 0;
    }
    pcre2_match_data_free(found);
    pcre2_match_context_free(limits);
    return matches;
}

bool kymo_wish_matches(const struct kymo_wish *wish, const char *producer, const char *data_source)
{
    const struct kymo_producer_filter *filter = &wish->filter;
    if (strcmp(wish->name, data_source) != 0)
        return false;
    KYMO_ARRAY_FOREACH(pattern, &filter->patterns)
        if (pattern_matches(*pattern, producer))
            return true;
    return kymo_intern_find(&filter->names, producer, strlen(producer)) ||
           (!filter->names.starts.count && !filter->patterns.count);
}
