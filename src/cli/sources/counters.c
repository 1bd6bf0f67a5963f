#include "sources/perf/counters.h"
#include "cli/wiring.h"

static const char *list;
static uint64_t interval_ns;

static struct kymo_error *parse_interval(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_duration(text, place);
    if (!err && (interval_ns < KYMO_MILLISECOND || interval_ns > KYMO_TICK_NS))
        return kymo_error_format(KYMO_ERROR_LIMIT, "give from 1ms to 250ms");
    return err;
}

static const struct kymo_option options[] = {
    { "counters", 0, "LIST", "plot the rates of these events, such as cycles,page-faults",
      kymo_option_text, &list },
    { "counter-interval", 0, "DURATION", "read them this often (default: 10ms; watch: 250ms)",
      parse_interval, &interval_ns },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return list ? kymo_counters_create(recorder, list, interval_ns, out) : NULL;
}

const struct kymo_wiring kymo_wiring_counters = {
    .name = "counters",
    .rank = 75,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "rates of hardware and kernel counters",
    .options = options,
    .create = create,
};
