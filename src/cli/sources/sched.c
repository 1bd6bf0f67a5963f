#include "sources/bpf/sched.h"
#include "cli/wiring.h"
#include "sources/perf/switches.h"
#include "sources/sched/ftrace.h"

static struct kymo_error *create_bpf(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_bpf_sched_create(recorder, kymo_wiring_is_wanted("waits"), out);
}

/* Without --sched-backend, the first of these that can run is used. */
static const struct backend {
    const char *name;
    struct kymo_error *(*create)(struct kymo_recorder *recorder, struct kymo_source **out);
    const char *lacks; /* what the user should know when it stands in for the one before */
} backends[] = {
    { "bpf", create_bpf, NULL },
    { "ftrace", kymo_ftrace_sched_create, "used ftrace, which slows each switch more than BPF" },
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
    /* Each needs less than the one before, so the latest refusal has the easiest remedy. */
    struct kymo_error *refusal = NULL;
    for (size_t i = 0; i < KYMO_COUNT(backends); i++) {
        struct kymo_error *err = backends[i].create(recorder, out);
        if (!err && refusal)
            kymo_recorder_note(recorder, "sched %s (%s)", backends[i].lacks, refusal->message);
        kymo_error_destroy(refusal);
        refusal = err;
        if (!err)
            break;
    }
    return refusal;
}

static const struct kymo_option options[] = {
    { "sched-backend", 0, "NAME", "bpf, ftrace or perf (default: the first that can run)",
      parse_backend, NULL },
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
