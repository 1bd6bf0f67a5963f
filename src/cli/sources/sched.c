#include "cli/wiring.h"
#include "sources/perf/switches.h"
#include "sources/sched/ftrace.h"

/* Without --sched-backend, the first of these that can run is used. */
static const struct backend {
    const char *name;
    struct kymo_error *(*create)(struct kymo_recorder *recorder, struct kymo_source **out);
    const char *lacks; /* what the user should know when it stands in for the first; or NULL */
} backends[] = {
    { "ftrace", kymo_ftrace_sched_create, NULL },
    { "perf", kymo_perf_sched_create, "shows only the target's threads, with no wakings" },
};

static const struct backend *chosen;

static struct kymo_error *parse_backend(const char *text, KYMO_UNUSED void *place)
{
    const char *names[KYMO_COUNT(backends) + 1] = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(backends); i++)
        names[i] = backends[i].name;
    size_t index;
    struct kymo_error *err = kymo_option_choose(text, names, &index);
    if (!err)
        chosen = &backends[index];
    return err;
}

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    if (chosen)
        return chosen->create(recorder, out);
    struct kymo_error *first = NULL;
    for (size_t i = 0; i < KYMO_COUNT(backends); i++) {
        struct kymo_error *err = backends[i].create(recorder, out);
        if (!err && first && backends[i].lacks)
            kymo_recorder_note(recorder, "sched %s (%s)", backends[i].lacks, first->message);
        if (!err) {
            kymo_error_destroy(first);
            return NULL;
        }
        first = kymo_error_first(first, err);
    }
    return first;
}

static const struct kymo_option options[] = {
    { "sched-backend", 0, "NAME", "ftrace or perf (default: the first that can run)", parse_backend,
      NULL },
    { 0 },
};

const struct kymo_wiring kymo_wiring_sched = {
    .name = "sched",
    .rank = 30,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "when each thread ran, slept and was woken",
    .options = options,
    .create = create,
};
