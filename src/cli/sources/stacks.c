#include "sources/perf/stacks.h"
#include "base/units.h"
#include "cli/sources/paused.h"
#include "cli/wiring.h"
#include "sources/perf/event.h"

bool kymo_starts_paused;

static struct kymo_stacks_options chosen;

/* Checked here, so that a mistake is an error and does not just leave the source out. */
static struct kymo_error *parse_event(const char *text, void *place)
{
    if (strchr(text, ','))
        return kymo_error_format(KYMO_ERROR_INVALID, "give one event; --counters takes a list");
    struct kymo_perf_events events = { 0 };
    struct kymo_error *err = kymo_perf_events_parse(text, KYMO_PMU_FOLDER, &events);
    for (size_t i = 0; !err && i < events.count; i++) {
        events.items[i].attr.sample_period = INT32_MAX;
        err = kymo_perf_event_check(&events.items[i], KYMO_TARGET_COMMAND);
    }
    free(events.items);
    return err ? err : kymo_option_text(text, place);
}

static struct kymo_error *parse_rate(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_count(text, place);
    if (!err && chosen.frequency && chosen.period)
        return kymo_error_format(KYMO_ERROR_INVALID, "give -F or --sample-period, not both");
    return err ? err : kymo_stacks_check_frequency(chosen.frequency);
}

static struct kymo_error *parse_stack_size(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_size(text, place);
    if (!err && (!chosen.stack_size || chosen.stack_size > 64 * KYMO_KIB))
        return kymo_error_format(KYMO_ERROR_LIMIT, "give from 1 byte to 64K, the kernel's limit");
    return err;
}

static const struct kymo_option options[] = {
    { "frequency", 'F', "HZ", "samples a second on each busy CPU (default: 999; watch: 49)",
      parse_rate, &chosen.frequency },
    { "sample-event", 0, "EVENT",
      "sample on this, such as cycles or page-faults (default: cpu-clock)", parse_event,
      &chosen.event },
    { "sample-period", 0, "COUNT", "take a sample every COUNT events, in place of -F", parse_rate,
      &chosen.period },
    { "stack-size", 0, "SIZE", "copy this much of the stack to unwind (default: up to 64K)",
      parse_stack_size, &chosen.stack_size },
    { "paused", 0, NULL, "sample and count nothing until kymo_resume() or SIGUSR1",
      kymo_option_flag, &kymo_starts_paused },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    chosen.paused = kymo_starts_paused;
    return kymo_stacks_create(recorder, &chosen, out);
}

const struct kymo_wiring kymo_wiring_stacks = {
    .name = "stacks",
    .rank = 40,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "samples of where CPU time goes",
    .options = options,
    .create = create,
};
