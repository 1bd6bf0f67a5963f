/* kymo doctor: starts every source on a command that never runs, and says what happened. */
#include <event2/event.h>
#include <sys/utsname.h>

#include "base/json.h"
#include "base/proc.h"
#include "cli/command.h"
#include "cli/launch.h"
#include "cli/wiring.h"
#include "recorder/recorder.h"
#include "sources/ftrace/selection.h"

static bool as_json, list_events;

static const struct kymo_option options[] = {
    { "events", 0, NULL,
      "list presets and tracepoints; with a pattern, the matches and their fields",
      kymo_option_flag, &list_events },
    { "json", 0, NULL, "print JSON", kymo_option_flag, &as_json },
    { 0 },
};

/* The triggers that depend on a source. Their subjects are never met. */
static const char *const trigger_texts[] = {
    "memory",       "oom",         "crash",           "app",
    "slow=kymo:1h", "runnable=1h", "blocked=kymo:1h", "busy=kymo:1h",
};

struct check {
    const struct kymo_wiring *wiring;
    struct kymo_source *source; /* NULL if nothing asked for it */
    struct kymo_error *failure;
    struct json_object *notes;
};

struct trial {
    struct event_base *loop;
    struct kymo_target target;
    struct kymo_rules rules;
    struct kymo_launch launch;
    struct kymo_recorder *recorder;
    struct check checks[KYMO_SOURCES_MAX];
    size_t count;
    uint32_t notes_taken;
};

static void trial_deinit(struct trial *trial)
{
    kymo_launch_cancel(&trial->launch);
    kymo_recorder_destroy(trial->recorder);
    for (size_t i = 0; i < trial->count; i++) {
        kymo_error_destroy(trial->checks[i].failure);
        json_object_put(trial->checks[i].notes);
    }
    kymo_rules_deinit(&trial->rules);
    free(trial->target.environment.items);
    if (trial->loop)
        event_base_free(trial->loop);
}

static struct kymo_error *trial_init(struct trial *trial)
{
    static char program[] = "true";
    static char *const argv[] = { program, NULL };
    trial->target = (struct kymo_target){ KYMO_TARGET_COMMAND, .argv = argv, .user = geteuid() };
    for (size_t i = 0; i < KYMO_COUNT(trigger_texts); i++) {
        struct kymo_error *err = kymo_rules_add(&trial->rules, trigger_texts[i]);
        if (err)
            return err;
    }
    trial->loop = event_base_new();
    if (!trial->loop)
        return kymo_error_from_errno(errno, "cannot create the event loop");
    struct kymo_recorder_options recorder = { trial->loop, &trial->target, &trial->rules };
    return kymo_recorder_create(&recorder, &trial->recorder);
}

/* What the recorder has noted since the last step is about this source. */
static void take_notes(struct trial *trial, struct check *check)
{
    const struct kymo_intern *notes = kymo_recorder_notes(trial->recorder);
    while (trial->notes_taken < notes->starts.count)
        kymo_json_append(check->notes,
                         kymo_json_string(kymo_intern_get(notes, ++trial->notes_taken, NULL)));
}

static struct kymo_error *trial_run(struct trial *trial)
{
    /* A source fails for a trigger that was asked for, and `events` has no other job here. */
    KYMO_ARRAY_FOREACH(rule, &trial->rules)
        rule->is_default = rule->kind != KYMO_RULE_OOM;
    for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++) {
        struct check *check = &trial->checks[trial->count++];
        *check = (struct check){ *wiring, .notes = json_object_new_array() };
        check->failure = (*wiring)->create(trial->recorder, &check->source);
        if (check->source)
            kymo_recorder_add(trial->recorder, check->source);
        take_notes(trial, check);
    }

    struct kymo_target *target = &trial->target;
    struct kymo_error *err =
        kymo_launch_fork(&trial->launch, target->argv, target->environment.items,
                         target->environment.count, &(struct kymo_user){ .uid = target->user });
    target->pid = trial->launch.pid;
    for (struct check *check = trial->checks; !err && check < trial->checks + trial->count;
         check++) {
        if (check->source)
            check->failure = kymo_recorder_start_source(trial->recorder, check->source);
        take_notes(trial, check);
    }
    return err;
}

static struct json_object *describe_source(const struct check *check)
{
    struct json_object *source = json_object_new_object();
    kymo_json_set_text(source, "name", check->wiring->name);
    kymo_json_set_text(source, "summary", check->wiring->summary);
    const char *state = json_object_array_length(check->notes) ? "limited" : "works";
    kymo_json_set_text(source, "state",
                       check->failure  ? "fails"
                       : check->source ? state
                                       : "unused");
    if (check->failure)
        kymo_json_set_text(source, "problem", check->failure->message);
    kymo_json_set(source, "notes", json_object_get(check->notes));
    return source;
}

static struct json_object *describe(const struct trial *trial)
{
    struct utsname system;
    uname(&system);
    struct json_object *report = json_object_new_object();
    kymo_json_set_text(report, "version", KYMO_VERSION);
    kymo_json_set_text(report, "kernel", system.release);
    kymo_json_set_uint(report, "uid", geteuid());
    kymo_json_set(report, "pid_namespace",
                  json_object_new_boolean(!kymo_namespaces()->kernel_pids));

    struct json_object *sources = json_object_new_array(), *triggers = json_object_new_array();
    for (size_t i = 0; i < trial->count; i++)
        kymo_json_append(sources, describe_source(&trial->checks[i]));
    KYMO_ARRAY_FOREACH(rule, &trial->rules) {
        struct json_object *trigger = json_object_new_object();
        kymo_json_set_text(trigger, "name", kymo_rule_kind_name(rule->kind));
        kymo_json_set_text(trigger, "state", rule->watched ? "works" : "fails");
        kymo_json_append(triggers, trigger);
    }
    kymo_json_set(report, "sources", sources);
    kymo_json_set(report, "triggers", triggers);
    return report;
}

static void print_source(struct json_object *source)
{
    static const char format[] = "  %-14s %-8s %s";
    kymo_print_line(format, kymo_json_text(source, "name"), kymo_json_text(source, "state"),
                    kymo_json_text(source, "summary"));
    if (*kymo_json_text(source, "problem"))
        kymo_print_line(format, "", "", kymo_json_text(source, "problem"));
    struct json_object *notes = json_object_object_get(source, "notes");
    for (size_t i = 0; notes && i < json_object_array_length(notes); i++)
        kymo_print_line(format, "", "",
                        json_object_get_string(json_object_array_get_idx(notes, i)));
}

static void print_triggers(struct json_object *triggers, const char *state, const char *heading)
{
    KYMO_AUTO_BUFFER struct kymo_buffer names = { 0 };
    for (size_t i = 0; i < json_object_array_length(triggers); i++) {
        struct json_object *trigger = json_object_array_get_idx(triggers, i);
        if (strcmp(kymo_json_text(trigger, "state"), state) == 0)
            kymo_buffer_printf(&names, "%s%s", names.size ? ", " : "",
                               kymo_json_text(trigger, "name"));
    }
    if (names.size)
        kymo_print_line("%s: %s", heading, kymo_buffer_text(&names));
}

static struct kymo_error *print_report(struct json_object *report)
{
    struct json_object *sources = json_object_object_get(report, "sources");
    struct json_object *triggers = json_object_object_get(report, "triggers");
    if (!sources || !triggers)
        return kymo_error_no_memory();
    if (as_json) {
        puts(json_object_to_json_string_ext(report, JSON_C_TO_STRING_PRETTY |
                                                        JSON_C_TO_STRING_NOSLASHESCAPE));
        return NULL;
    }
    kymo_print_line("kymo %s on Linux %s, as user %u%s", KYMO_VERSION,
                    kymo_json_text(report, "kernel"), geteuid(),
                    kymo_namespaces()->kernel_pids ? "" : ", in a pid namespace");
    putchar('\n');
    for (size_t i = 0; i < json_object_array_length(sources); i++)
        print_source(json_object_array_get_idx(sources, i));
    putchar('\n');
    print_triggers(triggers, "works", "Triggers that work");
    print_triggers(triggers, "fails", "Triggers that need one of the remedies above");
    return NULL;
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    const char *pattern = list_events && *operands ? *operands++ : NULL;
    if (*operands)
        return kymo_error_format(KYMO_ERROR_INVALID, "unexpected argument '%s'", *operands);
    if (list_events && as_json)
        return kymo_error_format(KYMO_ERROR_INVALID, "give --events or --json, not both");
    if (list_events)
        return kymo_events_print(pattern, stdout);

    KYMO_AUTO_CLOSE int signal_fd = -1;
    KYMO_AUTO(trial_deinit) struct trial trial = { 0 };
    struct kymo_error *err = kymo_launch_prepare(&signal_fd);
    if (!err)
        err = trial_init(&trial);
    if (!err)
        err = trial_run(&trial);
    if (err)
        return err;
    KYMO_AUTO_JSON struct json_object *report = describe(&trial);
    return print_report(report);
}

const struct kymo_command kymo_command_doctor = {
    .name = "doctor",
    .rank = 90,
    .usage = "[OPTION]... | --events [PATTERN]",
    .summary = "check which sources work here, and how to get the others",
    .description =
        "Starts each source for a moment, on a command that is never run. A source works, is\n"
        "limited or fails, with the cause and the remedy; it is unused if only an option of its\n"
        "own turns it on, so give that option to check it.\n",
    .examples = "  kymo doctor\n"
                "  sudo kymo doctor --sched-backend ftrace\n"
                "  sudo kymo doctor --events 'block/*'\n",
    .options = { options },
    .uses_sources = true,
    .run = run,
};
