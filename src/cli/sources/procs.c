#include "sources/procfs/procs.h"
#include "cli/wiring.h"

static size_t feed;

static struct kymo_error *parse_feed(const char *text, void *place)
{
    static const char *const names[] = {
        [KYMO_PROCS_ANY] = "any",
        [KYMO_PROCS_PERF] = "perf",
        [KYMO_PROCS_CONNECTOR] = "connector",
        [KYMO_PROCS_POLL] = "poll",
        NULL,
    };
    return kymo_option_choose(text, names, place);
}

static const struct kymo_option options[] = {
    { "procs-feed", 0, "FEED", "follow processes by perf, connector or poll (default: any)",
      parse_feed, &feed },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_procs_create(recorder, (enum kymo_procs_feed)feed, out);
}

const struct kymo_wiring kymo_wiring_procs = {
    .name = "procs",
    .rank = 10,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "processes, threads and their names",
    .options = options,
    .create = create,
};
