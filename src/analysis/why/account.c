/* Makes accounts, and follows the chain of wakers from their largest waits. */
#include "analysis/why/ledger.h"

#define CHAIN_DEPTH 8
#define CHAIN_BRANCHES 2
/* A wait is followed if it is at least this fraction of the first account. */
#define CHAIN_SHARE 20

struct quest {
    const struct kymo_evidence *evidence;
    uint64_t least_ns;
};

void kymo_account_destroy(struct kymo_account *account) /* NOLINT(misc-no-recursion): CHAIN_DEPTH */
{
    if (!account)
        return;
    KYMO_ARRAY_FOREACH(cause, &account->causes) {
        kymo_account_destroy(cause->chain);
        kymo_periods_deinit(&cause->periods);
    }
    free(account->causes.items);
    free(account);
}

static int by_rank(const void *left, const void *right)
{
    const struct kymo_cause *a = left, *b = right;
    return a->rank != b->rank ? KYMO_COMPARE(a->rank, b->rank) : KYMO_COMPARE(b->ns, a->ns);
}

static void rank_causes(struct kymo_account *account, const struct kymo_account *typical)
{
    int64_t excess[KYMO_PARTS];
    KYMO_ARRAY_FOREACH(cause, &account->causes)
        account->parts_ns[cause->part] += cause->ns;
    for (size_t part = 0; part < KYMO_PARTS; part++)
        excess[part] = (int64_t)(account->parts_ns[part] - (typical ? typical->parts_ns[part] : 0));
    KYMO_ARRAY_FOREACH(cause, &account->causes)
        for (size_t part = 0; part < KYMO_PARTS; part++)
            cause->rank += excess[part] > excess[cause->part] ||
                           (excess[part] == excess[cause->part] && part < cause->part);
    KYMO_ARRAY_SORT(&account->causes, by_rank);
}

/* Spans come inner before outer. The first account's own span, and those around it, say nothing. */
static kymo_string_id main_span(const struct kymo_seen_thread *seen,
                                const struct kymo_periods *periods, uint64_t total_ns,
                                bool is_first)
{
    KYMO_ARRAY_FOREACH(span, &seen->spans) {
        if (kymo_period_length(span->period) <= total_ns / 2)
            continue;
        uint64_t covered_ns = 0;
        struct kymo_periods_reader entry = { .periods = periods };
        for (bool has_entry = kymo_periods_seek(&entry, span->period.begin_ns);
             has_entry && entry.period.begin_ns < span->period.end_ns;
             has_entry = kymo_periods_next(&entry))
            covered_ns += kymo_period_length(kymo_period_overlap(entry.period, span->period));
        if (covered_ns > total_ns / 2 && !(is_first && covered_ns == total_ns))
            return span->name;
    }
    return 0;
}

static bool fill(const struct kymo_evidence *evidence, const struct kymo_periods *periods,
                 bool is_first, struct kymo_account *account)
{
    const struct kymo_trace_thread *thread = account->thread;
    const struct kymo_seen_thread *seen = &evidence->threads.items[thread->index];
    KYMO_AUTO(kymo_ledger_deinit)
    struct kymo_ledger ledger = {
        .evidence = evidence, .seen = seen, .account = account, .stretch.periods = &seen->stretches
    };
    /* A waker may not have lived through all of a wait. */
    struct kymo_period life = { thread->born && !is_first ? thread->first_ns : 0, UINT64_MAX };
    KYMO_PERIODS_FOREACH(entry, periods) {
        struct kymo_period lived = kymo_period_overlap(entry.period, life);
        account->total_ns += kymo_period_length(lived);
        kymo_ledger_enter(&ledger, lived);
    }
    kymo_ledger_settle(&ledger);
    account->span = main_span(seen, periods, account->total_ns, is_first);
    return !ledger.failed;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by CHAIN_DEPTH */
static bool create(const struct quest *quest, const struct kymo_trace_thread *thread,
                   const struct kymo_periods *periods, const struct kymo_account *typical,
                   unsigned depth, struct kymo_account **out)
{
    struct kymo_account *account = *out = calloc(1, sizeof(*account));
    if (!account)
        return false;
    account->thread = thread;
    if (!fill(quest->evidence, periods, !depth, account))
        return false;
    rank_causes(account, typical);

    unsigned branches = depth < CHAIN_DEPTH ? CHAIN_BRANCHES : 0;
    KYMO_ARRAY_FOREACH(cause, &account->causes) {
        bool is_large = cause->ns >= quest->least_ns || (!depth && cause == account->causes.items);
        if (!branches || cause->part != KYMO_PART_BLOCKED || !cause->thread || cause->was_stopped ||
            !is_large)
            continue;
        branches--;
        if (!create(quest, cause->thread, &cause->periods, NULL, depth + 1, &cause->chain))
            return false;
        kymo_periods_deinit(&cause->periods);
    }
    return true;
}

bool kymo_account_create(const struct kymo_evidence *evidence, uint32_t thread_index,
                         struct kymo_period period, const struct kymo_account *typical,
                         struct kymo_account **out)
{
    struct quest quest = { evidence, kymo_period_length(period) / CHAIN_SHARE };
    KYMO_AUTO(kymo_periods_deinit) struct kymo_periods periods = { 0 };
    return kymo_periods_add(&periods, period, 0) &&
           create(&quest, evidence->trace.threads.items[thread_index], &periods, typical, 0, out);
}
