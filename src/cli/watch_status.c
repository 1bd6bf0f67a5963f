#include "cli/watch_status.h"

#include <stdio.h>

#include "base/file.h"
#include "base/shortage.h"

static struct json_object *describe_sources(const struct kymo_session *session,
                                            const struct kymo_flight_status *flight)
{
    struct json_object *sources = json_object_new_array();
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++) {
        struct kymo_counts counts = kymo_recorder_counts(session->recorder, i);
        if (!kymo_preamble_lists(&session->preamble, i, counts))
            continue;
        struct json_object *source = json_object_new_object();
        kymo_json_set_text(source, "name", session->preamble.sources[i]->name);
        kymo_json_set_fraction(source, "history_seconds",
                               (double)flight->history_ns[i] / KYMO_SECOND);
        kymo_json_set_uint(source, "history_bytes", flight->history_bytes[i]);
        kymo_json_set_uint(source, "events", counts.events);
        kymo_json_set_uint(source, "lost", counts.lost);
        kymo_json_append(sources, source);
    }
    return sources;
}

static struct json_object *describe_triggers(const struct kymo_rules *rules,
                                             const struct kymo_flight_status *flight)
{
    struct json_object *triggers = json_object_new_array();
    for (size_t i = 0; i < rules->count; i++) {
        if (!rules->items[i].watched)
            continue;
        struct json_object *trigger = json_object_new_object();
        kymo_json_set_text(trigger, "name", kymo_rule_kind_name(rules->items[i].kind));
        kymo_json_set_text(trigger, "rule", rules->items[i].text);
        kymo_json_set_uint(trigger, "fired", flight->rules[i].marked);
        kymo_json_set_uint(trigger, "suppressed", flight->rules[i].suppressed);
        kymo_json_append(triggers, trigger);
    }
    return triggers;
}

static struct json_object *describe_notes(const struct kymo_intern *notes)
{
    struct json_object *array = json_object_new_array();
    for (uint32_t id = 1; id <= notes->starts.count; id++)
        kymo_json_append(array, kymo_json_string(kymo_intern_get(notes, id, NULL)));
    if (kymo_shortage_count()) {
        char text[128];
        snprintf(text, sizeof(text), KYMO_SHORTAGE_FORMAT, kymo_shortage_since(0));
        kymo_json_append(array, kymo_json_string(text));
    }
    return array;
}

static uint64_t resident_bytes(void)
{
    KYMO_AUTO_BUFFER struct kymo_buffer sizes = { 0 };
    kymo_error_destroy(kymo_file_read(AT_FDCWD, "/proc/self/statm", KYMO_KIB, &sizes));
    const char *second = strchrnul(kymo_buffer_text(&sizes), ' ');
    return strtoull(second, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}

struct json_object *kymo_watch_status(const struct kymo_session *session,
                                      const struct kymo_flight *flight, const char *dir)
{
    struct kymo_flight_status held = kymo_flight_status(flight);
    double uptime_ns = (double)(kymo_clock_now() - kymo_recorder_start_ns(session->recorder));
    double cpu_ns = (double)kymo_clock_read(CLOCK_PROCESS_CPUTIME_ID);
    KYMO_AUTO_BUFFER struct kymo_buffer target = { 0 };
    kymo_target_describe(&session->target, &target);
    target.size = KYMO_MIN(target.size, KYMO_KIB);

    struct json_object *status = json_object_new_object();
    kymo_json_set_uint(status, "pid", (uint64_t)getpid());
    kymo_json_set_text(status, "dir", dir);
    kymo_json_set_text(status, "target", kymo_buffer_text(&target));
    kymo_json_set_uint(status, "target_pid", (uint64_t)session->target.pid);
    kymo_json_set_fraction(status, "uptime_seconds", uptime_ns / KYMO_SECOND);
    kymo_json_set_fraction(status, "cpu_seconds", cpu_ns / KYMO_SECOND);
    kymo_json_set_fraction(status, "cpu_percent", 100 * cpu_ns / uptime_ns);
    kymo_json_set_uint(status, "resident_bytes", resident_bytes());
    kymo_json_set_uint(status, "dumps", held.dumps);
    kymo_json_set_uint(status, "failed_dumps", held.failed_dumps);
    kymo_json_set(status, "sources", describe_sources(session, &held));
    kymo_json_set(status, "triggers",
                  describe_triggers(kymo_recorder_rules(session->recorder), &held));
    kymo_json_set(status, "notes", describe_notes(kymo_recorder_notes(session->recorder)));
    return status;
}
