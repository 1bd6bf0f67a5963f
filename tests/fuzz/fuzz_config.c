/* A TraceConfig, in text or binary, through all that is done with one before a session starts. */
#include "fuzz/support/fuzz.h"
#include "serve/config.h"
#include "sources/perfetto/wish.h"

static void check_patterns(const Kymo__Tc__DataSource *entry)
{
    KYMO_AUTO(kymo_wish_deinit) struct kymo_wish wish = { 0 };
    const struct kymo_port_request request = {
        .name = entry->config->name,
        .producer_names = entry->producer_name_filter,
        .producer_name_count = entry->n_producer_name_filter,
        .producer_patterns = entry->producer_name_regex_filter,
        .producer_pattern_count = entry->n_producer_name_regex_filter,
    };
    if (fuzz_refused(kymo_wish_init(&wish, &request, 1)))
        return;
    kymo_wish_matches(&wish, "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa.b-1", request.name);
    if (request.producer_name_count)
        CHECK(kymo_wish_matches(&wish, request.producer_names[0], request.name));
}

/* Filtering twice changes nothing more. Any message will do for a trace. */
static void check_filter(const Kymo__Tc__TraceConfig *config, const struct kymo_buffer *message)
{
    struct kymo_filter *filter = NULL;
    if (fuzz_refused(kymo_config_filter(config, &filter)))
        return;
    CHECK(!filter == !config->trace_filter);
    if (!filter)
        return;
    KYMO_AUTO_BUFFER struct kymo_buffer once = { 0 }, twice = { 0 };
    kymo_filter_apply(filter, kymo_cursor_over(message->data, message->size), &once);
    kymo_filter_apply(filter, kymo_cursor_over(kymo_buffer_text(&once), once.size), &twice);
    CHECK(once.size == twice.size && !memcmp(once.data, kymo_buffer_text(&twice), once.size));
    kymo_filter_destroy(filter);
}

static void use(const Kymo__Tc__TraceConfig *config, struct kymo_intern *warnings)
{
    /* A clone is made from the packed config, and must be as valid. */
    KYMO_AUTO_BUFFER struct kymo_buffer packed = { 0 };
    kymo_message_append(&packed, 0, &config->base);
    Kymo__Tc__TraceConfig *copy;
    CHECK_OK(kymo_config_unpack(packed.data, packed.size, &copy));
    CHECK_OK(kymo_config_check(copy));
    CHECK(kymo_config_memory(copy) == kymo_config_memory(config));
    kymo_config_destroy(copy);

    kymo_config_find_gaps(&config->base, warnings);
    for (size_t i = 0; i < config->n_data_sources; i++) {
        CHECK(kymo_config_buffer_of(config, config->data_sources[i]->config) < config->n_buffers);
        kymo_config_find_gaps(&config->data_sources[i]->config->base, warnings);
        check_patterns(config->data_sources[i]);
    }
    CHECK(warnings->starts.count <= KYMO_WARNINGS_MAX + 1);
    check_filter(config, &packed);
}

void fuzz_one(struct kymo_cursor input)
{
    KYMO_AUTO_BUFFER struct kymo_buffer contents = { 0 };
    KYMO_AUTO(kymo_intern_deinit) struct kymo_intern warnings = { 0 };
    kymo_buffer_append(&contents, input.at, kymo_cursor_left(&input));
    Kymo__Tc__TraceConfig *config = NULL;
    struct kymo_error *err = kymo_config_parse("name", &contents, &warnings, &config);
    /* A mistake in text has its place. */
    CHECK(!err || !strncmp(err->message, "name:", 5) || !strncmp(err->message, "name holds", 10));
    if (!fuzz_refused(err) && !fuzz_refused(kymo_config_check(config)))
        use(config, &warnings);
    kymo_config_destroy(config);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    bool is_binary = size && *data == '\n' && memchr(data, '\b', size);
    return is_binary ? fuzz_mutate_proto(data, size, max_size, seed)
                     : LLVMFuzzerMutate(data, size, max_size);
}
