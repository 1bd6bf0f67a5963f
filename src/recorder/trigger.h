/* The conditions that make a flight recorder save its history, and reports that one was met. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "base/array.h"
#include "base/error.h"

enum kymo_rule_kind {
    KYMO_RULE_MEMORY,   /* memory[=PERCENT%] */
    KYMO_RULE_OOM,      /* oom */
    KYMO_RULE_CRASH,    /* crash */
    KYMO_RULE_SLOW,     /* slow=SPAN:DURATION */
    KYMO_RULE_RUNNABLE, /* runnable=DURATION */
    KYMO_RULE_BLOCKED,  /* blocked=THREAD:DURATION */
    KYMO_RULE_BUSY,     /* busy=THREAD:DURATION */
    KYMO_RULE_EVENT,    /* event=GROUP/NAME */
    KYMO_RULE_EXIT,     /* exit */
    KYMO_RULE_APP,      /* app */
    KYMO_RULE_SNAP,     /* always on */
    KYMO_RULE_KINDS
};

struct kymo_rule {
    enum kymo_rule_kind kind;
    const char *text;     /* as the user wrote it */
    char *subject;        /* the span, thread or tracepoint; NULL for other kinds */
    uint64_t duration_ns; /* for slow, runnable and blocked */
    double percent;       /* for memory: the share of time stalled; 0 fires on the first event */
    bool is_default;      /* the user did not ask for it, so it may go unwatched */
    bool watched;         /* set, once it has started, by the source that watches for it */
};

struct kymo_rules {
    struct kymo_rule *items;
    size_t count, capacity;
};

struct kymo_trigger {
    const struct kymo_rule *rule;
    uint64_t time_ns;
    uid_t user;         /* whose cooldown it uses: the owner of the process concerned, else 0 */
    pid_t pid, tid;     /* those concerned, or 0 */
    const char *detail; /* one line for people, such as "redis (pid 7) died of SIGSEGV" */
    bool goes_on;       /* the span, wait or spell has not ended, so it can wait out a cooldown */
    bool is_outside;    /* it concerns what is not the target, and has a cooldown apart */
    uint64_t repeats;   /* further hits that the source folded into this one */
};

/* Parses the argument of --on, which stays borrowed, and appends the rule if it is new. */
struct kymo_error *kymo_rules_add(struct kymo_rules *rules, const char *text);
void kymo_rules_deinit(struct kymo_rules *rules);

/* The first rule of a kind, or NULL. */
struct kymo_rule *kymo_rules_find(const struct kymo_rules *rules, enum kymo_rule_kind kind);

const char *kymo_rule_kind_name(enum kymo_rule_kind kind);

/* What must be there for a kind to be watched, such as "the spans source". */
const char *kymo_rule_kind_needs(enum kymo_rule_kind kind);
