/* The rules that give each moment of a thread to one cause. */
#include "analysis/why/ledger.h"

#include "base/clock.h"

#define AFTER_RECLAIM_NS KYMO_MILLISECOND
/* Fewer samples than this may be missing by chance. */
#define MISSING_SAMPLES_MIN 8

struct queueing {
    struct kymo_period period;
    uint64_t cpu;
};

void kymo_ledger_deinit(struct kymo_ledger *ledger)
{
    kymo_intern_deinit(&ledger->keys);
    kymo_map_deinit(&ledger->stack_counts);
    kymo_map_deinit(&ledger->shown);
    kymo_periods_deinit(&ledger->queueings);
}

/*
 * Adds time to the cause that is like `like`, and returns it until the next call; or NULL.
 * `detail` tells apart causes of one part and thread.
 */
static struct kymo_cause *charge(struct kymo_ledger *ledger, struct kymo_cause like,
                                 uint64_t detail, uint64_t ns)
{
    uint64_t key[] = { like.part, (uintptr_t)like.thread, detail,
                       like.was_woken | like.was_stopped << 1 | like.is_unsampled << 2 };
    bool is_new;
    uint32_t id = kymo_intern_add(&ledger->keys, key, sizeof(key), &is_new);
    struct kymo_cause *cause = id ? KYMO_ARRAY_SLOT(&ledger->account->causes, id - 1) : NULL;
    if (!cause) {
        ledger->failed = true;
        return NULL;
    }
    if (is_new)
        *cause = like;
    cause->ns += ns;
    cause->count++;
    return cause;
}

/* Returns the time that the period's samples stand for. */
static uint64_t count_samples(struct kymo_ledger *ledger, struct kymo_period period)
{
    const struct kymo_trace *trace = &ledger->evidence->trace;
    const struct kymo_seen_thread *seen = ledger->seen;
    uint64_t weight_ns = 0;
    for (const struct kymo_seen_sample *sample = KYMO_FIRST_AFTER(&seen->samples, period.begin_ns);
         sample && sample < seen->samples.items + seen->samples.count &&
         sample->period.begin_ns < period.end_ns;
         sample++) {
        kymo_stack_id stack = sample->stack;
        struct kymo_cause *cause = charge(ledger, (struct kymo_cause){ .part = KYMO_PART_RUNNING },
                                          stack ? kymo_stack_frame(trace, stack)->function : 0, 0);
        uint64_t count = kymo_map_get_number(&ledger->stack_counts, stack) + 1;
        ledger->failed |= !kymo_map_put_number(&ledger->stack_counts, stack, count);
        if (cause && count > cause->stack_count) {
            cause->stack = stack;
            cause->stack_count = count;
        }
        ledger->samples++;
        weight_ns += sample->weight_ns;
    }
    ledger->sampled_ns += weight_ns;
    return weight_ns;
}

static bool is_io_function(const char *name)
{
    static const char *const marks[] = {
        "io_schedule",     "fsync",         "fdatasync",           "sys_sync",   "sys_msync",
        "submit_bio_wait", "folio_wait_",   "balance_dirty_pages", "jbd2_",      "xlog_",
        "wait_on_page_",   "rpc_wait_bit_", "wb_wait_for_",        "p9_client_",
    };
    for (size_t i = 0; i < KYMO_COUNT(marks); i++)
        if (strstr(name, marks[i]))
            return true;
    return false;
}

/* The kernel may make a thread wait for memory outside the events that mark reclaim. */
static const struct {
    const char *function, *name;
} memory_waits[] = {
    { "try_to_free_pages", "direct reclaim" },
    { "try_to_free_mem_cgroup_pages", "cgroup reclaim" },
    { "mem_cgroup_handle_over_high", "a pause for passing memory.high" },
    { "try_to_compact_pages", "compaction" },
};

/* What a stack's kernel frames show, but for the places of `memory_waits`, which count from 1. */
enum {
    SHOWS_IO = KYMO_COUNT(memory_waits) + 1,
    SHOWS_NOTHING
};

static uint64_t search_kernel_frames(const struct kymo_trace *trace, kymo_stack_id stack)
{
    bool has_io = false;
    KYMO_STACK_FOREACH(at, trace, stack) {
        const struct kymo_trace_frame *frame = kymo_stack_frame(trace, at);
        if (!frame->in_kernel)
            continue;
        const char *name = kymo_trace_text(trace, frame->function);
        for (size_t i = 0; i < KYMO_COUNT(memory_waits); i++)
            if (strstr(name, memory_waits[i].function))
                return i + 1;
        has_io = has_io || is_io_function(name);
    }
    return has_io ? SHOWS_IO : SHOWS_NOTHING;
}

static uint64_t kernel_frames_show(struct kymo_ledger *ledger, kymo_stack_id stack)
{
    uint64_t shown = kymo_map_get_number(&ledger->shown, stack);
    if (!shown) {
        shown = search_kernel_frames(&ledger->evidence->trace, stack);
        ledger->failed |= !kymo_map_put_number(&ledger->shown, stack, shown);
    }
    return shown;
}

/*
 * The kernel's frames tell best. Without them, a sleep that signals cannot end is I/O if an
 * interrupt or one of the kernel's workers, such as "kworker/0:1" or "jbd2/sda1-8", ended it.
 */
static bool is_io(struct kymo_ledger *ledger, const struct kymo_cause *cause,
                  bool is_uninterruptible)
{
    const struct kymo_trace *trace = &ledger->evidence->trace;
    if (kernel_frames_show(ledger, cause->stack) == SHOWS_IO)
        return true;
    const struct kymo_trace_frame *innermost =
        cause->stack ? kymo_stack_frame(trace, cause->stack) : NULL;
    if (!is_uninterruptible || (innermost && innermost->in_kernel && innermost->named))
        return false;
    return !cause->thread || strchr(kymo_trace_text(trace, cause->thread->name), '/');
}

static const char *memory_wait(struct kymo_ledger *ledger, const struct kymo_cause *cause)
{
    uint64_t shown = kernel_frames_show(ledger, cause->stack);
    if (shown < SHOWS_IO)
        return memory_waits[shown - 1].name;
    const char *waker =
        cause->thread ? kymo_trace_text(&ledger->evidence->trace, cause->thread->name) : "";
    return strncmp(waker, "kswapd", strlen("kswapd")) == 0 ? "direct reclaim" : NULL;
}

/* In a memory dump, what follows reclaim is a pause for memory.high, or thrashing. */
static bool follows_reclaim(const struct kymo_ledger *ledger, uint64_t time_ns)
{
    const struct kymo_seen_slice *reclaim =
        KYMO_FIRST_AFTER(&ledger->seen->reclaims, kymo_clock_before(time_ns, AFTER_RECLAIM_NS));
    return reclaim && reclaim->period.begin_ns <= time_ns &&
           kymo_summary_is_about_memory(ledger->evidence->summary);
}

static void enter_reclaim(struct kymo_ledger *ledger, struct kymo_period period, const char *name)
{
    charge(ledger, (struct kymo_cause){ .part = KYMO_PART_RECLAIM, .name = name },
           kymo_hash_bytes(name, strlen(name)), kymo_period_length(period));
}

/* Either of `stretch` and `wait` may be NULL. */
static void enter_blocked(struct kymo_ledger *ledger, struct kymo_period period,
                          const struct kymo_seen_stretch *stretch,
                          const struct kymo_seen_slice *wait)
{
    const struct kymo_trace *trace = &ledger->evidence->trace;
    struct kymo_cause like = { .was_woken = stretch && stretch->was_woken,
                               .was_stopped = stretch && stretch->was_stopped };
    if (stretch && stretch->waker)
        like.thread = trace->threads.items[stretch->waker - 1];
    if (wait) {
        like.stack = wait->stack;
        like.waker_stack = wait->waker_stack;
        like.was_woken |= wait->finished;
        if (!like.thread && wait->waker_tid)
            like.thread = kymo_trace_find_thread(trace, wait->waker_tid, wait->period.end_ns);
    }
    bool is_uninterruptible = stretch && stretch->state == KYMO_STATE_UNINTERRUPTIBLE;
    const char *stall = memory_wait(ledger, &like);
    if (is_uninterruptible && !like.stack && follows_reclaim(ledger, period.begin_ns))
        stall = "a wait just after reclaim";
    if (stall) {
        enter_reclaim(ledger, period, stall);
        return;
    }
    like.part = is_io(ledger, &like, is_uninterruptible) ? KYMO_PART_IO : KYMO_PART_BLOCKED;
    if (like.part == KYMO_PART_IO) /* which of the kernel's workers finished it says nothing */
        like = (struct kymo_cause){ .part = KYMO_PART_IO, .stack = like.stack };
    struct kymo_cause *cause =
        charge(ledger, like, kymo_stack_place(trace, like.stack), kymo_period_length(period));
    if (cause && like.thread)
        ledger->failed |= !kymo_periods_add(&cause->periods, period, 0);
}

static void enter_stretch(struct kymo_ledger *ledger, struct kymo_period period,
                          const struct kymo_seen_stretch *stretch)
{
    if (stretch->state == KYMO_STATE_RUNNING) {
        ledger->running_ns += kymo_period_length(period);
        count_samples(ledger, period);
    } else if (stretch->state == KYMO_STATE_RUNNABLE) {
        ledger->failed |= !kymo_periods_add(&ledger->queueings, period, stretch->cpu);
    } else {
        /* The two sources read the clock apart, so their ends differ a little. */
        uint64_t middle_ns = period.begin_ns + kymo_period_length(period) / 2;
        const struct kymo_seen_slice *wait = KYMO_FIRST_AFTER(&ledger->seen->waits, middle_ns);
        enter_blocked(ledger, period, stretch,
                      wait && wait->period.begin_ns <= middle_ns ? wait : NULL);
    }
}

/* With no word from the scheduler, samples still show about how long the thread ran. */
static void enter_unknown(struct kymo_ledger *ledger, struct kymo_period period)
{
    uint64_t sampled_ns = count_samples(ledger, period), ns = kymo_period_length(period);
    ledger->running_ns += KYMO_MIN(sampled_ns, ns);
    if (sampled_ns < ns)
        charge(ledger, (struct kymo_cause){ .part = KYMO_PART_UNKNOWN }, 0, ns - sampled_ns);
}

/* Shortens `piece` to where `next` begins or ends, and tells whether `next` covers it. */
static bool covers(const struct kymo_period *next, struct kymo_period *piece)
{
    if (!next)
        return false;
    bool has_begun = next->begin_ns <= piece->begin_ns;
    piece->end_ns = KYMO_MIN(piece->end_ns, has_begun ? next->end_ns : next->begin_ns);
    return has_begun;
}

void kymo_ledger_enter(struct kymo_ledger *ledger, struct kymo_period period)
{
    const struct kymo_seen_thread *seen = ledger->seen;
    for (struct kymo_period piece = period; piece.begin_ns < period.end_ns;
         piece = (struct kymo_period){ piece.end_ns, period.end_ns }) {
        const struct kymo_seen_slice *reclaim = KYMO_FIRST_AFTER(&seen->reclaims, piece.begin_ns);
        bool has_stretch = kymo_periods_seek(&ledger->stretch, piece.begin_ns);
        const struct kymo_seen_slice *wait = KYMO_FIRST_AFTER(&seen->waits, piece.begin_ns);
        if (covers(reclaim ? &reclaim->period : NULL, &piece)) {
            enter_reclaim(ledger, piece, kymo_trace_text(&ledger->evidence->trace, reclaim->name));
        } else if (covers(has_stretch ? &ledger->stretch.period : NULL, &piece)) {
            struct kymo_seen_stretch stretch = kymo_stretch_unpack(ledger->stretch.value);
            enter_stretch(ledger, piece, &stretch);
        } else if (covers(wait ? &wait->period : NULL, &piece)) {
            enter_blocked(ledger, piece, NULL, wait);
        } else {
            enter_unknown(ledger, piece);
        }
    }
}

/* Without root, samples leave out the kernel. The few that there are do not stand for that time. */
static uint64_t unsampled_ns(const struct kymo_ledger *ledger)
{
    if (!ledger->samples)
        return ledger->running_ns;
    uint64_t missing_ns = kymo_clock_before(ledger->running_ns, ledger->sampled_ns);
    bool is_most = ledger->sampled_ns && missing_ns > ledger->sampled_ns &&
                   missing_ns / MISSING_SAMPLES_MIN > ledger->sampled_ns / ledger->samples;
    return is_most ? missing_ns : 0;
}

/* Shares the running time out by samples. Rounding on running totals leaves nothing over. */
static void settle_running(struct kymo_ledger *ledger)
{
    uint64_t rest_ns = unsampled_ns(ledger);
    ledger->running_ns -= rest_ns;
    uint64_t samples = 0, given_ns = 0;
    KYMO_ARRAY_FOREACH(cause, &ledger->account->causes) {
        if (cause->part != KYMO_PART_RUNNING || !ledger->samples)
            continue;
        samples += cause->count;
        cause->ns = (uint64_t)((unsigned __int128)ledger->running_ns * samples / ledger->samples) -
                    given_ns;
        given_ns += cause->ns;
    }
    struct kymo_cause like = { .part = KYMO_PART_RUNNING, .is_unsampled = ledger->samples };
    struct kymo_cause *rest = rest_ns ? charge(ledger, like, 0, rest_ns) : NULL;
    if (rest)
        rest->count = 0;
}

/* How far a polled total rose, from the last poll before a period to the first after it. */
static uint64_t growth_around(const struct kymo_series *series, struct kymo_period period)
{
    size_t ends[2];
    for (size_t side = 0; side < 2; side++) {
        uint64_t time_ns = side ? period.end_ns : period.begin_ns;
        size_t low = 0, high = series->count;
        while (low < high) {
            size_t middle = low + (high - low) / 2;
            if (series->items[middle].time_ns < time_ns)
                low = middle + 1;
            else
                high = middle;
        }
        ends[side] = low;
    }
    size_t first = ends[0] - (ends[0] > 0), end = KYMO_MIN(ends[1] + 1, series->count);
    return kymo_series_growth(&(struct kymo_series){ series->items + first, end - first, 0 });
}

static int by_length(const void *left, const void *right)
{
    const struct queueing *a = left, *b = right;
    return KYMO_COMPARE(kymo_period_length(b->period), kymo_period_length(a->period));
}

/*
 * The scheduler shows a throttled thread as runnable, and the cgroup tells only the sum between two
 * polls. Throttling comes in long stretches, so that sum goes to the longest that it can explain.
 */
static void settle_quota(struct kymo_ledger *ledger, const struct kymo_quota_row *quota,
                         struct kymo_period whole)
{
    uint64_t budget_ns = growth_around(&quota->throttled_ns, whole);
    if (!budget_ns)
        return;
    KYMO_ARRAY(struct queueing) sorted = { 0 };
    KYMO_PERIODS_FOREACH(entry, &ledger->queueings)
        ledger->failed |= !KYMO_ARRAY_PUSH(&sorted, (struct queueing){ entry.period, entry.value });
    KYMO_ARRAY_SORT(&sorted, by_length);
    kymo_periods_deinit(&ledger->queueings);
    const char *cgroup = kymo_trace_text(&ledger->evidence->summary->trace, quota->cgroup);
    KYMO_ARRAY_FOREACH(queueing, &sorted) {
        uint64_t growth_ns = growth_around(&quota->throttled_ns, queueing->period);
        uint64_t ns =
            KYMO_MIN(kymo_period_length(queueing->period), KYMO_MIN(growth_ns, budget_ns));
        if (ns)
            charge(ledger, (struct kymo_cause){ .part = KYMO_PART_RUNNABLE, .name = cgroup },
                   quota->cgroup + 1, ns);
        queueing->period.begin_ns += ns;
        budget_ns -= ns;
        ledger->failed |= !kymo_periods_add(&ledger->queueings, queueing->period, queueing->cpu);
    }
    free(sorted.items);
}

static void settle_quotas(struct kymo_ledger *ledger)
{
    const struct kymo_summary *summary = ledger->evidence->summary;
    struct kymo_periods_reader first = { .periods = &ledger->queueings };
    if (!kymo_periods_next(&first))
        return;
    struct kymo_period whole = { first.period.begin_ns, ledger->queueings.end_ns };
    KYMO_ARRAY_FOREACH(quota, &summary->quotas) {
        bool applies = false;
        KYMO_ARRAY_FOREACH(member, &summary->quota_members)
            applies |= member->cgroup == quota->cgroup &&
                       member->process->index == ledger->account->thread->process->index;
        if (applies)
            settle_quota(ledger, quota, whole);
    }
}

/* `run` reads what the CPU did. */
static void settle_queueing(struct kymo_ledger *ledger, struct kymo_period period,
                            struct kymo_periods_reader *run)
{
    for (struct kymo_period piece = period; piece.begin_ns < period.end_ns;
         piece = (struct kymo_period){ piece.end_ns, period.end_ns }) {
        struct kymo_cause like = { .part = KYMO_PART_RUNNABLE };
        if (kymo_periods_seek(run, piece.begin_ns) && covers(&run->period, &piece))
            like.thread = ledger->evidence->trace.threads.items[run->value];
        charge(ledger, like, 0, kymo_period_length(piece));
    }
}

void kymo_ledger_settle(struct kymo_ledger *ledger)
{
    settle_running(ledger);
    settle_quotas(ledger);
    struct kymo_periods_reader run = { 0 };
    KYMO_PERIODS_FOREACH(queueing, &ledger->queueings) {
        const struct kymo_periods *cpu = &ledger->evidence->cpus.items[queueing.value];
        if (run.periods != cpu)
            run = (struct kymo_periods_reader){ .periods = cpu };
        settle_queueing(ledger, queueing.period, &run);
    }
}
