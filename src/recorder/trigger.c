#include "recorder/trigger.h"

#include <string.h>

#include "base/text.h"
#include "base/units.h"

#define DEFAULT_STALL_PERCENT 20
#define RULES_MAX 64

static const struct {
    const char *name, *example, *needs;
} kinds[KYMO_RULE_KINDS] = {
    [KYMO_RULE_MEMORY] = { "memory", "memory or memory=20%", "ftrace or PSI" },
    [KYMO_RULE_OOM] = { "oom", "oom", "ftrace" },
    [KYMO_RULE_CRASH] = { "crash", "crash",
                          "a command as the target, or the procs source as root" },
    [KYMO_RULE_SLOW] = { "slow", "slow=SPAN:50ms", "the spans source" },
    [KYMO_RULE_RUNNABLE] = { "runnable", "runnable=50ms", "the sched source" },
    [KYMO_RULE_BLOCKED] = { "blocked", "blocked=THREAD:1s", "the sched source" },
    [KYMO_RULE_BUSY] = { "busy", "busy=THREAD:50ms", "the sched source" },
    [KYMO_RULE_EVENT] = { "event", "event=GROUP/NAME", "ftrace" },
    [KYMO_RULE_EXIT] = { "exit", "exit", "nothing" },
    [KYMO_RULE_APP] = { "app", "app", "the spans source" },
    [KYMO_RULE_SNAP] = { "snap", "snap", "nothing" },
};

const char *kymo_rule_kind_needs(enum kymo_rule_kind kind)
{
    return kinds[kind].needs;
}

const char *kymo_rule_kind_name(enum kymo_rule_kind kind)
{
    return kinds[kind].name;
}

static bool parse_percent(const char *text, double *percent)
{
    char *end;
    *percent = strtod(text, &end);
    return end != text && (!*end || strcmp(end, "%") == 0) && *percent >= 0 && *percent <= 100;
}

/* `value` is what follows the '=', or NULL. */
static struct kymo_error *parse_value(const char *value, struct kymo_rule *rule)
{
    const char *colon = value ? strrchr(value, ':') : NULL; /* names may hold colons too */
    switch (rule->kind) {
    case KYMO_RULE_MEMORY:
        rule->percent = DEFAULT_STALL_PERCENT;
        if (!value || parse_percent(value, &rule->percent))
            return NULL;
        break;
    case KYMO_RULE_RUNNABLE:
        if (value)
            return kymo_duration_parse(value, &rule->duration_ns);
        break;
    case KYMO_RULE_SLOW:
    case KYMO_RULE_BLOCKED:
    case KYMO_RULE_BUSY:
        if (!colon || colon == value)
            break;
        rule->subject = strndup(value, (size_t)(colon - value));
        return rule->subject ? kymo_duration_parse(colon + 1, &rule->duration_ns)
                             : kymo_error_no_memory();
    case KYMO_RULE_EVENT:
        if (!value || !*value)
            break;
        rule->subject = strdup(value);
        return rule->subject ? NULL : kymo_error_no_memory();
    default:
        if (!value)
            return NULL;
    }
    return kymo_error_format(KYMO_ERROR_INVALID, "write this trigger as %s",
                             kinds[rule->kind].example);
}

struct kymo_error *kymo_rules_add(struct kymo_rules *rules, const char *text)
{
    KYMO_ARRAY_FOREACH(rule, rules)
        if (strcmp(rule->text, text) == 0)
            return NULL;
    if (rules->count == RULES_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "use fewer than %d triggers", RULES_MAX);
    const char *equals = strchrnul(text, '=');
    KYMO_AUTO_FREE char *name = strndup(text, (size_t)(equals - text));
    if (!name || !KYMO_ARRAY_RESERVE(rules, 1))
        return kymo_error_no_memory();

    struct kymo_nearest nearest = { .wanted = name };
    for (enum kymo_rule_kind kind = 0; kind < KYMO_RULE_KINDS; kind++) {
        kymo_nearest_offer(&nearest, kinds[kind].name);
        if (strcmp(name, kinds[kind].name) != 0)
            continue;

        struct kymo_rule rule = { .kind = kind, .text = text };
        struct kymo_error *err = parse_value(*equals ? equals + 1 : NULL, &rule);
        if (err)
            free(rule.subject);
        else
            rules->items[rules->count++] = rule;
        return err;
    }
    return kymo_error_format(KYMO_ERROR_INVALID, "there is no trigger '%s'; did you mean '%s'?",
                             name, nearest.best);
}

void kymo_rules_deinit(struct kymo_rules *rules)
{
    KYMO_ARRAY_FOREACH(rule, rules)
        free(rule->subject);
    free(rules->items);
    *rules = (struct kymo_rules){ 0 };
}

struct kymo_rule *kymo_rules_find(const struct kymo_rules *rules, enum kymo_rule_kind kind)
{
    KYMO_ARRAY_FOREACH(rule, rules)
        if (rule->kind == kind)
            return rule;
    return NULL;
}
