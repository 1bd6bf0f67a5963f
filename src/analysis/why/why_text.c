/* An explanation in words: the answer first, then the figures behind it. */
#include "analysis/why/why.h"

#define NAMES 3
/* A cause below this fraction of the whole gets no line of its own. */
#define SHOWN_SHARE 50
/* Likewise of a waker's time. */
#define CHAIN_SHARE 6
/* A linker's command would fill the screen. */
#define COMMAND_BYTES 200

static void describe_wait(const struct kymo_trace *trace, const struct kymo_cause *cause,
                          struct kymo_buffer *out)
{
    kymo_buffer_printf(out, "%s%s", cause->part == KYMO_PART_IO ? "waiting for I/O" : "blocked",
                       cause->stack ? " in " : "");
    kymo_stack_describe(trace, cause->stack, NAMES + 1, out);
    if (cause->part == KYMO_PART_IO)
        return;
    if (cause->thread) {
        kymo_buffer_printf(out, ", until woken by ");
        kymo_thread_label(trace, cause->thread, out);
    } else if (cause->was_woken) {
        kymo_buffer_printf(out, ", until a timer, the network or a device woke it");
    } else {
        kymo_buffer_printf(out, ", with no wake-up in the trace");
    }
}

static void describe_queueing(const struct kymo_trace *trace, const struct kymo_cause *cause,
                              struct kymo_buffer *out)
{
    if (cause->name) {
        kymo_buffer_printf(out, "held back by the CPU quota of cgroup %s", cause->name);
    } else if (cause->thread) {
        kymo_buffer_printf(out, "queued for a CPU behind ");
        kymo_thread_label(trace, cause->thread, out);
    } else {
        kymo_buffer_printf(out, "queued for a CPU that was idle, or in use by an unseen thread");
    }
}

void kymo_cause_describe(const struct kymo_trace *trace, const struct kymo_cause *cause,
                         struct kymo_buffer *out)
{
    if (cause->is_unsampled) {
        kymo_buffer_printf(out, "running unsampled, as in the kernel without root, or in a pause");
    } else if (cause->was_stopped) {
        kymo_buffer_printf(out, "stopped by a signal or a debugger%s",
                           cause->thread ? ", until continued by " : "");
        if (cause->thread)
            kymo_thread_label(trace, cause->thread, out);
    } else if (cause->part == KYMO_PART_RUNNING) {
        kymo_buffer_printf(out, cause->stack ? "running " : "running");
        kymo_stack_describe_running(trace, cause->stack, NAMES, out);
    } else if (cause->part == KYMO_PART_RUNNABLE) {
        describe_queueing(trace, cause, out);
    } else if (cause->part == KYMO_PART_RECLAIM) {
        kymo_buffer_printf(out, "stalled for memory, in %s", cause->name);
    } else if (cause->part == KYMO_PART_UNKNOWN) {
        kymo_buffer_printf(out, "doing what the trace does not show");
    } else {
        describe_wait(trace, cause, out);
    }
}

static void describe_subject(const struct kymo_why *why, const struct kymo_subject *subject,
                             struct kymo_buffer *out)
{
    const struct kymo_trace *trace = &why->summary->trace;
    struct kymo_period period = subject->inquiry.period;
    struct kymo_figure length = kymo_duration_format(kymo_period_length(period));
    if (why->kind == KYMO_SUBJECT_SPAN) {
        kymo_buffer_printf(out, "\"%s\" %s %s", kymo_trace_text(trace, why->name),
                           subject->finished ? "took" : "was still open after", length.text);
        if (subject->thread) {
            kymo_buffer_printf(out, " on ");
            kymo_thread_label(trace, subject->thread, out);
        }
    } else if (kymo_period_length(subject->life) > kymo_period_length(period)) {
        kymo_process_label(trace, subject->thread->process, out);
        kymo_buffer_printf(out, " %s %s. This follows its longest thread, ",
                           subject->finished ? "took" : "was there for",
                           KYMO_DURATION(kymo_period_length(subject->life)));
        kymo_thread_label(trace, subject->thread, out);
        kymo_buffer_printf(out, ", for %s", length.text);
    } else {
        kymo_thread_label(trace, subject->thread, out);
        kymo_buffer_printf(out, "%s %s",
                           why->kind == KYMO_SUBJECT_LIFE && subject->finished ? " took" : ", for",
                           length.text);
    }
    kymo_buffer_printf(out, ", from %s", kymo_moment_format(trace, period.begin_ns).text);
    if (subject->inquiry.began_ns)
        kymo_buffer_printf(out, " (and %s before the trace)",
                           KYMO_DURATION(period.begin_ns - subject->inquiry.began_ns));
}

/* Whether the main cause is one of many, such as one function of a flat profile. */
static bool is_spread(const struct kymo_account *account)
{
    const struct kymo_cause *cause = &account->causes.items[0];
    return cause->part <= KYMO_PART_RUNNABLE && cause->ns < account->parts_ns[cause->part] / 4 * 3;
}

/* The main cause, and the main cause of that, to the end of the chain. */
static void print_answer(const struct kymo_trace *trace, const struct kymo_account *first,
                         struct kymo_sheet *sheet)
{
    struct kymo_buffer *line = &sheet->line;
    for (const struct kymo_account *account = first; account && account->causes.count;
         account = account->causes.items[0].chain) {
        const struct kymo_cause *cause = &account->causes.items[0];
        uint64_t ns = is_spread(account) ? account->parts_ns[cause->part] : cause->ns;
        if (account == first) {
            kymo_buffer_printf(line, "Main cause: for %s (%s) it was ", KYMO_DURATION(ns),
                               kymo_share_format(ns, first->total_ns).text);
        } else {
            kymo_buffer_printf(line, "  For %s of that, ", KYMO_DURATION(ns));
            kymo_thread_label(trace, account->thread, line);
            kymo_buffer_printf(line, " was ");
        }
        if (is_spread(account))
            kymo_buffer_printf(line, "%s; the largest piece is %s ",
                               cause->part == KYMO_PART_RUNNING ? "running" : "runnable",
                               KYMO_DURATION(cause->ns));
        kymo_cause_describe(trace, cause, line);
        if (account->span)
            kymo_buffer_printf(line, " (in span \"%s\")", kymo_trace_text(trace, account->span));
        kymo_sheet_say(sheet, ".");
    }
}

static void start_row(struct kymo_sheet *sheet, const char *ns, const char *typical, unsigned depth)
{
    kymo_buffer_printf(&sheet->line, "%9s %9s  %*s", ns, typical, (int)depth * 2, "");
}

/* What the waker's stack and its command add to the line above. */
static void print_waker(const struct kymo_trace *trace, const struct kymo_cause *cause,
                        unsigned depth, struct kymo_sheet *sheet)
{
    const struct kymo_trace_thread *waker = cause->thread;
    if (waker->born && waker->process->main_thread == waker && waker->process->command) {
        const char *command = kymo_trace_text(trace, waker->process->command);
        start_row(sheet, "", "", depth);
        kymo_sheet_row(sheet, "which is: %.*s%s", COMMAND_BYTES, command,
                       strlen(command) > COMMAND_BYTES ? "..." : "");
    } else if (cause->waker_stack) {
        start_row(sheet, "", "", depth);
        kymo_buffer_printf(&sheet->line, "which did so from ");
        kymo_stack_describe(trace, cause->waker_stack, NAMES + 1, &sheet->line);
        kymo_sheet_end_row(sheet);
    }
}

/* A flat profile has no large cause, and may still be most of a waker's time. */
static void print_leftovers(const uint64_t *parts_ns, unsigned depth, uint64_t least_ns,
                            struct kymo_sheet *sheet)
{
    static const char *const doings[] = { "running",         "queued for a CPU",   "blocked",
                                          "waiting for I/O", "stalled for memory", "not recorded" };
    for (size_t part = 0; part < KYMO_PARTS; part++) {
        if (parts_ns[part] <= least_ns)
            continue;
        start_row(sheet, KYMO_DURATION(parts_ns[part]), "", depth);
        kymo_sheet_row(sheet, "%s, in smaller pieces", doings[part]);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): chains are short */
static void print_cause(const struct kymo_trace *trace, const struct kymo_cause *cause,
                        unsigned depth, uint64_t least_ns, struct kymo_sheet *sheet)
{
    start_row(sheet, KYMO_DURATION(cause->ns), "", depth);
    kymo_cause_describe(trace, cause, &sheet->line);
    if (cause->count > 1 || (cause->count && cause->part == KYMO_PART_RUNNING))
        kymo_buffer_printf(&sheet->line, " (%s %s%s)", KYMO_NUMBER(cause->count),
                           cause->part == KYMO_PART_RUNNING ? "sample" : "time",
                           cause->count > 1 ? "s" : "");
    kymo_sheet_end_row(sheet);
    if (!cause->chain)
        return;
    print_waker(trace, cause, depth + 1, sheet);
    uint64_t rest_ns[KYMO_PARTS] = { 0 };
    KYMO_ARRAY_FOREACH(inner, &cause->chain->causes) {
        bool is_large = inner->ns >= cause->chain->total_ns / CHAIN_SHARE;
        if (inner->ns >= least_ns && (is_large || inner == cause->chain->causes.items))
            print_cause(trace, inner, depth + 1, least_ns, sheet);
        else
            rest_ns[inner->part] += inner->ns;
    }
    print_leftovers(rest_ns, depth + 1, least_ns, sheet);
}

static void print_part(const struct kymo_why *why, const struct kymo_account *account,
                       enum kymo_part part, struct kymo_sheet *sheet)
{
    static const char *const titles[] = { "RUNNING", "RUNNABLE", "BLOCKED",
                                          "I/O",     "RECLAIM",  "NOT RECORDED" };
    const struct kymo_account *typical = why->typical.account;
    start_row(sheet, KYMO_DURATION(account->parts_ns[part]),
              typical ? KYMO_DURATION(typical->parts_ns[part]) : "", 0);
    kymo_sheet_row(sheet, "%s", titles[part]);

    uint64_t least_ns = account->total_ns / SHOWN_SHARE, rest_ns = 0;
    size_t shown = 0, rest = 0;
    KYMO_ARRAY_FOREACH(cause, &account->causes) {
        if (cause->part != part || part == KYMO_PART_UNKNOWN ||
            !(cause->count || cause->is_unsampled))
            continue;
        if (shown < sheet->rows && (cause->ns >= least_ns || cause == account->causes.items)) {
            print_cause(&why->evidence.trace, cause, 1, least_ns, sheet);
            shown++;
        } else {
            rest_ns += cause->ns;
            rest++;
        }
    }
    if (shown && rest) {
        start_row(sheet, KYMO_DURATION(rest_ns), "", 1);
        kymo_sheet_row(sheet, "in %s smaller piece%s", KYMO_NUMBER(rest), rest > 1 ? "s" : "");
    }
}

static void print_account(const struct kymo_why *why, const struct kymo_account *account,
                          struct kymo_sheet *sheet)
{
    const struct kymo_account *typical = why->typical.account;
    bool printed[KYMO_PARTS] = { false };
    kymo_sheet_gap(sheet);
    kymo_sheet_row(sheet, "%9s %9s  WHERE THE TIME WENT", "TIME", typical ? "TYPICAL" : "");
    KYMO_ARRAY_FOREACH(cause, &account->causes) {
        if (!printed[cause->part])
            print_part(why, account, cause->part, sheet);
        printed[cause->part] = true;
    }
    for (unsigned part = 0; typical && part < KYMO_PARTS; part++)
        if (!printed[part] && typical->parts_ns[part])
            print_part(why, account, part, sheet);
    start_row(sheet, KYMO_DURATION(account->total_ns),
              typical ? KYMO_DURATION(typical->total_ns) : "", 0);
    kymo_sheet_row(sheet, "IN ALL");
}

/* In a deadlock, the other threads hold the answer. */
static void print_stuck(const struct kymo_why *why, struct kymo_sheet *sheet)
{
    size_t shown = 0;
    for (int idle = 0; idle < 2; idle++) {
        KYMO_ARRAY_FOREACH(row, &why->summary->waits) {
            if (row->finished || row->is_idle != idle || row->thread->process != why->stuck ||
                row->thread == why->subjects[0].thread || shown == sheet->rows)
                continue;
            if (!shown++)
                kymo_sheet_say(sheet, "Other threads of that process were blocked to the end too:");
            kymo_buffer_printf(&sheet->line, "%9s  ", KYMO_DURATION(row->waits.max_ns));
            kymo_wait_print(&why->summary->trace, row, sheet);
        }
    }
}

static void print_open_spans(const struct kymo_why *why, struct kymo_sheet *sheet)
{
    for (size_t i = 0; why->open_spans && i < KYMO_OPEN_SPANS && why->open_spans[i]; i++)
        kymo_buffer_printf(&sheet->line, "%s%s", i ? " < " : "Open spans: ",
                           kymo_trace_text(&why->summary->trace, why->open_spans[i]));
    if (sheet->line.size)
        kymo_sheet_end_row(sheet);
}

static void print_first(const struct kymo_why *why, struct kymo_sheet *sheet)
{
    const struct kymo_subject *subject = &why->subjects[0];
    const struct kymo_buffer *arguments = &subject->inquiry.arguments;
    kymo_sheet_gap(sheet);
    if (why->choice)
        kymo_sheet_say(sheet, "Explaining %s.", why->choice);
    describe_subject(why, subject, &sheet->line);
    if (why->has_typical)
        kymo_buffer_printf(&sheet->line, "; a typical one takes %s",
                           KYMO_DURATION(kymo_period_length(why->typical.inquiry.period)));
    kymo_sheet_say(sheet, ".");
    print_open_spans(why, sheet);
    if (arguments->size) {
        kymo_buffer_printf(&sheet->line, "Arguments: ");
        kymo_buffer_append(&sheet->line, arguments->data, arguments->size);
        kymo_sheet_end_row(sheet);
    }
    if (why->kind == KYMO_SUBJECT_LIFE && subject->thread->process->command)
        kymo_sheet_row(sheet, "Command: %s",
                       kymo_trace_text(&why->summary->trace, subject->thread->process->command));
    if (subject->account) {
        print_answer(&why->evidence.trace, subject->account, sheet);
        print_stuck(why, sheet);
        print_account(why, subject->account, sheet);
    }
}

static void print_next(const struct kymo_why *why, const struct kymo_subject *subject,
                       struct kymo_sheet *sheet)
{
    kymo_buffer_printf(&sheet->line, "Next: ");
    describe_subject(why, subject, &sheet->line);
    kymo_sheet_end_row(sheet);
    if (!subject->account || !subject->account->causes.count)
        return;
    const struct kymo_cause *cause = &subject->account->causes.items[0];
    kymo_buffer_printf(&sheet->line, "  %s ", KYMO_DURATION(cause->ns));
    kymo_cause_describe(&why->evidence.trace, cause, &sheet->line);
    kymo_sheet_end_row(sheet);
}

/* A process that grew and was killed tells more than one that grew further in another cgroup. */
static const struct kymo_process_row *find_victim(const struct kymo_summary *summary)
{
    KYMO_ARRAY_FOREACH(trigger, &summary->triggers) {
        if (strcmp(kymo_trace_text(&summary->trace, trigger->name), "oom") != 0)
            continue;
        KYMO_ARRAY_FOREACH(row, &summary->growers)
            if ((*row)->process->pid == trigger->pid)
                return *row;
        break;
    }
    return NULL;
}

static void print_memory_answer(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    if (summary->growers.count) {
        const struct kymo_process_row *victim = find_victim(summary);
        const struct kymo_process_row *row = victim ? victim : summary->growers.items[0];
        kymo_sheet_gap(sheet);
        kymo_process_label(&summary->trace, row->process, &sheet->line);
        kymo_sheet_say(sheet, "%s grew%s: from %s to %s.", victim ? ", which was killed," : "",
                       row == summary->growers.items[0] ? " most" : "",
                       KYMO_SIZE(row->memory_first), KYMO_SIZE(row->memory_peak));
    }
    kymo_summary_print_memory(summary, sheet);
}

void kymo_why_print(const struct kymo_why *why, struct kymo_sheet *sheet)
{
    kymo_sheet_heading(sheet, why->summary);
    if (why->is_about_memory)
        print_memory_answer(why->summary, sheet);
    if (why->subject_count)
        print_first(why, sheet);
    uint64_t usual_ns = kymo_period_length(why->typical.inquiry.period);
    for (size_t i = 1; i < why->subject_count; i++) {
        if (kymo_period_length(why->subjects[i].inquiry.period) < usual_ns + usual_ns / 2)
            break;
        if (i == 1)
            kymo_sheet_gap(sheet);
        print_next(why, &why->subjects[i], sheet);
    }
    if (why->lacks[0])
        kymo_sheet_gap(sheet);
    for (const char *const *lack = why->lacks; *lack; lack++)
        kymo_sheet_say(sheet, "%s", *lack);
}
