#include "recorder/mark.h"

#include "recorder/preamble.h"

struct mark {
    struct kymo_block block;
    struct kymo_trigger trigger;
    uint64_t suppressed;
    char detail[];
};

static void encode(KYMO_UNUSED void *state, const struct kymo_block *block,
                   struct kymo_encoding *encoding)
{
    const struct mark *mark = (const struct mark *)block;
    const struct kymo_trigger *trigger = &mark->trigger;
    const char *subject = trigger->rule->subject;
    struct kymo_figure wall_time = kymo_wall_time(trigger->time_ns, KYMO_ISO_8601);
    struct kymo_annotation annotations[] = {
        { "name", .text = kymo_rule_kind_name(trigger->rule->kind) },
        { "subject", .text = subject ? subject : "" },
        { "detail", .text = mark->detail },
        { "pid", .number = trigger->pid },
        { "tid", .number = trigger->tid },
        { "wall_time", .text = wall_time.text },
        { "suppressed", .number = (int64_t)mark->suppressed },
    };
    kymo_own_event_write(encoding, "trigger", trigger->time_ns, annotations,
                         KYMO_COUNT(annotations));
}

struct kymo_block *kymo_mark_create(const struct kymo_trigger *trigger, uint64_t suppressed)
{
    static const struct kymo_block_type type = { .encode = encode };
    const char *detail = trigger->detail ? trigger->detail : "";
    size_t length = strnlen(detail, KYMO_DETAIL_MAX);
    struct mark *mark = kymo_block_create(&type, sizeof(*mark) + length + 1);
    if (!mark)
        return NULL;
    mark->block.first_ns = mark->block.last_ns = trigger->time_ns;
    mark->trigger = *trigger;
    mark->trigger.detail = mark->detail;
    mark->suppressed = suppressed;
    *(char *)mempcpy(mark->detail, detail, length) = '\0';
    return &mark->block;
}
