#include "analysis/why/why.h"

/* A part below this fraction of the whole needs no apology for a lack of detail. */
#define NOTABLE_SHARE 4

void kymo_why_deinit(struct kymo_why *why)
{
    for (size_t i = 0; i <= why->subject_count; i++) {
        struct kymo_subject *subject = i < why->subject_count ? &why->subjects[i] : &why->typical;
        kymo_account_destroy(subject->account);
        kymo_buffer_deinit(&subject->inquiry.arguments);
    }
    kymo_evidence_deinit(&why->evidence);
}

static void lack(struct kymo_why *why, const char *text)
{
    size_t at = 0;
    while (why->lacks[at] && why->lacks[at] != text)
        at++;
    if (at + 1 < KYMO_COUNT(why->lacks))
        why->lacks[at] = text;
}

static void note_lacks_of_cause(struct kymo_why *why, const struct kymo_cause *cause)
{
    const struct kymo_summary *summary = why->summary;
    if (cause->was_stopped || cause->is_unsampled)
        return;
    if (cause->part == KYMO_PART_UNKNOWN)
        lack(why, summary->cpu_basis == KYMO_CPU_FROM_SCHEDULING
                      ? "Scheduling was not recorded for all of this time."
                      : "The trace has no scheduling, so it cannot tell running from waiting. "
                        "Record with the sched source.");
    if (cause->part == KYMO_PART_RUNNING && !cause->stack)
        lack(why,
             summary->cpu_profile.count
                 ? "No stack sample fell in that running time: it was short, or outside the target."
                 : "The trace has no stack samples, so it cannot name what ran. Record with "
                   "the stacks source.");
    if ((cause->part == KYMO_PART_BLOCKED || cause->part == KYMO_PART_IO) && !cause->stack)
        lack(why,
             summary->wait_profile.count
                 ? "A wait has no stack if it is shorter than --min-wait, or outside the target."
                 : "The trace has no stacks of waits, so it cannot say where a thread "
                   "blocked. Record with the waits source.");
}

/* Along the main chain, since that is the answer. */
static void note_lacks(struct kymo_why *why)
{
    const struct kymo_summary *summary = why->summary;
    if (why->is_about_memory && !summary->growers.count)
        lack(why, "The trace shows no process growing. The system source records that.");
    if (why->is_about_memory && !summary->stallers.count)
        lack(why, "The trace shows no thread in reclaim. The system source records that, as root.");
    if (!why->subject_count && !why->is_about_memory)
        lack(why, "The trace has no trigger, spans or target to explain. Name a --thread or a "
                  "--process, and narrow the time with --from and --to.");
    if (why->subject_count && !why->subjects[0].thread)
        lack(why, "This span belongs to no one thread, so its time cannot be split. Ask about a "
                  "--thread, with --from and --to.");
    const struct kymo_account *account = why->subjects[0].account;
    for (; account && account->causes.count; account = account->causes.items[0].chain)
        KYMO_ARRAY_FOREACH(cause, &account->causes)
            if (cause->ns >= account->total_ns / NOTABLE_SHARE)
                note_lacks_of_cause(why, cause);
}

static void note_stuck(struct kymo_why *why)
{
    const struct kymo_account *account = why->subjects[0].account;
    if (!account)
        return;
    KYMO_ARRAY_FOREACH(cause, &account->causes) {
        if (cause->part == KYMO_PART_BLOCKED && !cause->was_woken && !cause->was_stopped)
            why->stuck = why->subjects[0].thread->process;
        if (cause->part != KYMO_PART_UNKNOWN)
            return;
    }
}

static bool account_for(struct kymo_why *why, struct kymo_subject *subject)
{
    const struct kymo_account *typical = why->typical.account;
    return !subject->inquiry.arguments.failed &&
           (!subject->thread ||
            kymo_account_create(&why->evidence, subject->thread->index, subject->inquiry.period,
                                typical, &subject->account));
}

struct kymo_error *kymo_why_explain(const struct kymo_query *query,
                                    const struct kymo_summary *summary,
                                    const struct kymo_question *question, struct kymo_why *why)
{
    why->summary = summary;
    struct kymo_error *err = kymo_why_choose(query, question, why);
    if (!err && why->subject_count) {
        struct kymo_inquiry *inquiries[KYMO_SLOWEST + 2] = { &why->typical.inquiry };
        for (size_t i = 0; i < why->subject_count; i++)
            inquiries[i + 1] = &why->subjects[i].inquiry;
        err = kymo_evidence_gather(query, summary, inquiries, &why->evidence);
    }
    if (err)
        return err;

    bool ok = account_for(why, &why->typical);
    for (size_t i = 0; ok && i < why->subject_count; i++)
        ok = account_for(why, &why->subjects[i]);
    note_lacks(why);
    note_stuck(why);
    return kymo_error_unless(ok);
}
