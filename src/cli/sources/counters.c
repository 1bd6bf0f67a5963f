#include "sources/perf/counters.h"
#include "cli/sources/paused.h"
#include "cli/wiring.h"

static struct kymo_counters_options chosen;

static struct kymo_error *parse_interval(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_duration(text, place);
    if (!err && (chosen.interval_ns < KYMO_MILLISECOND || chosen.interval_ns > KYMO_TICK_NS))
        return kymo_error_format(KYMO_ERROR_LIMIT, "give from 1ms to 250ms");
    return err;
}

static const struct kymo_option options[] = {
    { "counters", 0, "LIST", "plot the rates of these events, such as cycles,page-faults",
      kymo_option_text, &chosen.list },
    { "counter-interval", 0, "DURATION", "read them this often (default: 10ms; watch: 250ms)",
      parse_interval, &chosen.interval_ns },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    chosen.paused = kymo_starts_paused;
    return chosen.list ? kymo_counters_create(recorder, &chosen, out) : NULL;
}

const struct kymo_wiring kymo_wiring_counters = {
    .name = "counters",
    .rank = 75,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "rates of hardware and kernel counters",
    .options = options,
    .create = create,
};
