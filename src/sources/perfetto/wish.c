#include "sources/perfetto/wish.h"

#include "sources/perfetto/packet.h"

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
    if (!wish->name || wish->config.failed ||
        !KYMO_ARRAY_RESERVE(&wish->producer_patterns, request->producer_pattern_count))
        return kymo_error_no_memory();

    for (size_t i = 0; i < request->producer_name_count; i++) {
        const char *name = request->producer_names[i];
        if (!kymo_intern_add(&wish->producer_names, name, strlen(name), NULL))
            return kymo_error_no_memory();
    }
    for (size_t i = 0; i < request->producer_pattern_count; i++) {
        regex_t *pattern = &wish->producer_patterns.items[i];
        int code = regcomp(pattern, request->producer_patterns[i], REG_EXTENDED);
        if (code) {
            char reason[128];
            regerror(code, pattern, reason, sizeof(reason));
            return kymo_error_format(KYMO_ERROR_INVALID, "bad pattern of producers '%s': %s",
                                     request->producer_patterns[i], reason);
        }
        wish->producer_patterns.count++;
    }
    return NULL;
}

void kymo_wish_deinit(struct kymo_wish *wish)
{
    free(wish->name);
    kymo_buffer_deinit(&wish->config);
    kymo_intern_deinit(&wish->producer_names);
    KYMO_ARRAY_FOREACH(pattern, &wish->producer_patterns)
        regfree(pattern);
    free(wish->producer_patterns.items);
}

bool kymo_wish_matches(const struct kymo_wish *wish, const char *producer, const char *data_source)
{
    if (strcmp(wish->name, data_source) != 0)
        return false;
    KYMO_ARRAY_FOREACH(pattern, &wish->producer_patterns) {
        regmatch_t match;
        if (regexec(pattern, producer, 1, &match, 0) == 0 && !match.rm_so && !producer[match.rm_eo])
            return true;
    }
    return kymo_intern_find(&wish->producer_names, producer, strlen(producer)) ||
           (!wish->producer_names.starts.count && !wish->producer_patterns.count);
}
