#include "sources/ftrace/events.h"
#include "cli/wiring.h"
#include "recorder/queries.h"

static KYMO_ARRAY(struct kymo_event_request) requests;

static struct kymo_error *parse_event(const char *text, KYMO_UNUSED void *place)
{
    return KYMO_ARRAY_PUSH(&requests, (struct kymo_event_request){ text, NULL })
               ? NULL
               : kymo_error_no_memory();
}

static struct kymo_error *parse_filter(const char *text, KYMO_UNUSED void *place)
{
    if (!requests.count || requests.items[requests.count - 1].filter)
        return kymo_error_format(
            KYMO_ERROR_INVALID,
            "put one filter after each -e that it applies to; join conditions with &&");
    requests.items[requests.count - 1].filter = text;
    return NULL;
}

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    const struct kymo_events_options options = { requests.items, requests.count,
                                                 kymo_recorder_has_source(recorder, "sched") };
    return kymo_events_create(recorder, &options, out);
}

static const struct kymo_option options[] = {
    { "event", 'e', "GROUP/EVENT",
      "record a tracepoint, glob or @preset (see kymo doctor --events)", parse_event, NULL },
    { "filter", 0, "CONDITION", "have the kernel filter the -e before it, as in 'bytes > 4096'",
      parse_filter, NULL },
    { 0 },
};

const struct kymo_wiring kymo_wiring_events = {
    .name = "events",
    .rank = 72,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "tracepoints, and the oom and event= triggers",
    .options = options,
    .create = create,
};
