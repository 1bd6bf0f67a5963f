/* Spans that stay open past their block, and the slow= rules that watch spans. */
#include <stdio.h>

#include "sources/spans/reduce.h"

/* For one producer. Only garbage, or thousands of threads hundreds of spans deep, get here. */
#define OPEN_BYTES_MAX (32 * KYMO_MIB)

struct kymo_open_span *kymo_open_span_create(struct kymo_reducer *reducer,
                                             struct kymo_span_block *block, const uint64_t *record,
                                             uint64_t began_ns, struct kymo_open_span *parent)
{
    struct kymo_producer *producer = block->producer;
    size_t size = kymo_open_span_size(*record);
    bool has_room = producer->open_bytes < OPEN_BYTES_MAX;
    producer->hoards |= !has_room;
    struct kymo_open_span *span = has_room ? malloc(size) : NULL;
    if (!span)
        return NULL;
    bool is_shown = kymo_record_kind(*record) != KYMO_HIDDEN_BEGIN_;
    *span = (struct kymo_open_span){
        .references = 1,
        .depth = kymo_open_span_depth(parent) + is_shown,
        .parent = parent,
        .began_ns = began_ns,
        .serial = block->serial,
        .rule = is_shown ? kymo_slow_rule(reducer, producer->sites, record) : NULL,
    };
    memcpy(span->record, record, size - sizeof(*span));
    producer->open_bytes += size;
    block->block.bytes += size;
    return span;
}

struct kymo_open_span *kymo_open_span_close(struct kymo_producer *producer,
                                            struct kymo_open_span *span)
{
    struct kymo_open_span *parent = kymo_open_span_ref(span->parent);
    producer->open_bytes -= kymo_open_span_size(span->record[0]);
    kymo_open_span_unref(span);
    return parent;
}

const struct kymo_rule *kymo_slow_rule(struct kymo_reducer *reducer, struct kymo_sites *sites,
                                       const uint64_t *record)
{
    struct kymo_parsed_event event;
    if (reducer->slow_ns == UINT64_MAX || !kymo_record_parse(record, sites, &event))
        return NULL;
    const struct kymo_rule *shortest = NULL;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(reducer->source->recorder))
        if (rule->kind == KYMO_RULE_SLOW && strlen(rule->subject) == event.name.size &&
            memcmp(rule->subject, event.name.bytes, event.name.size) == 0 &&
            (!shortest || rule->duration_ns < shortest->duration_ns))
            shortest = rule;
    return shortest;
}

bool kymo_slow_check(struct kymo_reducer *reducer, const struct kymo_producer *producer, pid_t tid,
                     const struct kymo_rule *rule, uint64_t began_ns, uint64_t until_ns,
                     bool goes_on)
{
    if (!rule || kymo_clock_before(until_ns, began_ns) < rule->duration_ns)
        return false;
    char detail[400];
    snprintf(detail, sizeof(detail), "span %s of %s (pid %d) ran for %s or more", rule->subject,
             kymo_process_name(producer->process), producer->pid,
             kymo_duration_format(until_ns - began_ns).text);
    struct kymo_trigger trigger = {
        .rule = rule,
        .time_ns = began_ns + rule->duration_ns,
        .user = producer->user,
        .pid = producer->pid,
        .tid = tid,
        .detail = detail,
        .goes_on = goes_on,
    };
    return kymo_recorder_fire(reducer->source->recorder, &trigger);
}
