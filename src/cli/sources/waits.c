#include "cli/wiring.h"
#include "sources/bpf/waits/source.h"

static uint64_t min_wait_ns = KYMO_MILLISECOND;

static const struct kymo_option options[] = {
    { "min-wait", 0, "DURATION", "record the waits that last at least this long (default: 1ms)",
      kymo_option_duration, &min_wait_ns },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_waits_create(recorder, min_wait_ns, out);
}

const struct kymo_wiring kymo_wiring_waits = {
    .name = "waits",
    .rank = 50,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "where threads blocked for long, and who woke them",
    .options = options,
    .create = create,
};
