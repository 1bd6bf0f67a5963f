#include "sources/procfs/system.h"
#include "cli/wiring.h"

static uint64_t period_ns;

static struct kymo_error *parse_period(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_duration(text, place);
    if (!err && period_ns < 10 * KYMO_MILLISECOND)
        return kymo_error_format(KYMO_ERROR_LIMIT, "give a period of at least 10ms");
    return err;
}

static const struct kymo_option options[] = {
    { "poll", 0, "DURATION", "read the system's counters this often (default: 250ms; watch: 1s)",
      parse_period, &period_ns },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_system_create(recorder, period_ns, out);
}

const struct kymo_wiring kymo_wiring_system = {
    .name = "system",
    .rank = 60,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "memory, CPU, pressure, disk and cgroup counters",
    .options = options,
    .create = create,
};
