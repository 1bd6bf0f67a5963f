/*
 * Explains why something took as long as it did: a span, the life of a process, a stretch of one
 * thread, or whatever a dump's trigger was about. It reads the trace a second time.
 */
#pragma once

#include "analysis/render.h"
#include "analysis/why/account.h"

/* Either may be NULL. With neither, the trace decides. */
struct kymo_question {
    const char *span;   /* or the name of a program */
    const char *thread; /* a name or a tid */
};

enum kymo_subject_kind {
    KYMO_SUBJECT_SPAN,
    KYMO_SUBJECT_LIFE,
    KYMO_SUBJECT_THREAD,
};

struct kymo_subject {
    struct kymo_inquiry inquiry;
    const struct kymo_trace_thread *thread; /* of the summary's trace; NULL for an async span */
    struct kymo_period life; /* of a process, of which the thread may have had only a part */
    bool finished;
    struct kymo_account *account; /* NULL if there is no thread */
};

/* It starts zeroed, must not move, and must be deinitialised whatever the result. */
struct kymo_why {
    const struct kymo_summary *summary; /* borrowed */
    bool is_about_memory;
    const char *choice; /* why these subjects were picked, or NULL */
    enum kymo_subject_kind kind;
    kymo_string_id name; /* of the span, in the summary's trace */
    struct kymo_subject subjects[KYMO_SLOWEST], typical;
    size_t subject_count;
    bool has_typical;
    const kymo_string_id *open_spans; /* a trigger's, or NULL */
    /* If the answer is a wait that never ended, that thread's process, in the summary's trace. */
    const struct kymo_trace_process *stuck;
    const char *lacks[8]; /* what the trace lacks for a full answer; ends with NULL */
    struct kymo_evidence evidence;
};

/* `summary` must have been read with `query`. */
struct kymo_error *kymo_why_explain(const struct kymo_query *query,
                                    const struct kymo_summary *summary,
                                    const struct kymo_question *question, struct kymo_why *why);
void kymo_why_deinit(struct kymo_why *why);

void kymo_why_print(const struct kymo_why *why, struct kymo_sheet *sheet);
struct json_object *kymo_why_json(const struct kymo_why *why, size_t rows);

/* Appends a cause in words that follow "it was": "running parse < main". */
void kymo_cause_describe(const struct kymo_trace *trace, const struct kymo_cause *cause,
                         struct kymo_buffer *out);

/* Picks the subjects, for kymo_why_explain(). Finding none is not an error, but a wrong name is. */
struct kymo_error *kymo_why_choose(const struct kymo_query *query,
                                   const struct kymo_question *question, struct kymo_why *why);
