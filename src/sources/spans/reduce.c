#include "sources/spans/reduce.h"

#include "sources/spans/scan.h"

/* Adds a segment with no records for each thread that has spans open, or whose program ends. */
static void add_open_spans(struct kymo_span_block *block, enum kymo_segment_end ending)
{
    KYMO_MAP_FOREACH(entry, &block->producer->lanes) {
        const struct kymo_lane *lane = entry->pointer;
        if (!lane->top && ending == KYMO_SEGMENT_GOES_ON)
            continue;
        struct kymo_segment segment = kymo_lane_segment(lane, 0, block->ceiling_ns);
        segment.ending = ending;
        kymo_lane_add_segment(block, segment, lane, block->ceiling_ns);
    }
    kymo_async_carry_all(block->producer, block);
}

static void begin_block(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    block->serial = ++reducer->last_serial;
    block->process = kymo_process_ref(block->producer->process);
    block->sites = kymo_sites_ref(block->producer->sites);
    block->block.first_ns = block->ceiling_ns;
    block->block.user = block->producer->user;
    block->block.stream = block->producer->inode;
}

/* What would go when the block's threads and program end, but for the block. */
static size_t pinned_bytes(const struct kymo_reducer *reducer, const struct kymo_span_block *block)
{
    size_t bytes = block->is_last ? kymo_sites_bytes(block->sites) : 0;
    KYMO_ARRAY_FOREACH(segment, &block->segments)
        if (segment->thread && !block->block.snapshot_only)
            bytes += kymo_thread_charge(segment->thread, reducer->source->index);
    return bytes;
}

static void end_block(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    block->producer = NULL;
    block->block.last_ns = KYMO_MAX(block->block.last_ns, block->block.first_ns);
    block->block.bytes += block->segments.capacity * sizeof(struct kymo_segment) +
                          block->carried.capacity * sizeof(void *) + pinned_bytes(reducer, block);
    if (block->segments.count || block->carried.count || block->block.lost)
        kymo_source_publish(reducer->source, &block->block);
    else
        kymo_block_unref(&block->block);
}

void kymo_reduce_block(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    struct kymo_producer *producer = block->producer;
    producer->queued_bytes -= block->block.bytes;
    begin_block(reducer, block);

    kymo_scan_block(reducer, block);
    kymo_async_reduce(reducer, block);

    if (block->is_last) {
        add_open_spans(block, KYMO_SEGMENT_PROGRAM_ENDS);
        /* How much the garbage hid is unknown, but the trace must not look whole. */
        block->block.lost += producer->is_damaged;
    }
    end_block(reducer, block);
}

void kymo_reduce_snapshot(struct kymo_reducer *reducer, struct kymo_producer *producer)
{
    struct kymo_span_block *block = kymo_span_block_create(0, 0, 0);
    if (!block)
        return;
    block->producer = producer;
    block->ceiling_ns = kymo_clock_now();
    block->block.snapshot_only = true;
    begin_block(reducer, block);
    add_open_spans(block, KYMO_SEGMENT_GOES_ON);
    end_block(reducer, block);
}

void kymo_reduce_overdue(struct kymo_reducer *reducer, struct kymo_producer *producer,
                         uint64_t drained_ns)
{
    kymo_async_check(reducer, producer, drained_ns);
    if (reducer->slow_ns == UINT64_MAX)
        return;
    KYMO_MAP_FOREACH(entry, &producer->lanes) {
        const struct kymo_lane *lane = entry->pointer;
        for (struct kymo_open_span *span = lane->top; span; span = span->parent)
            if (kymo_slow_check(reducer, producer, kymo_lane_tid(lane), span->rule, span->began_ns,
                                drained_ns, true))
                span->rule = NULL;
    }
}

void kymo_reduce_forget(struct kymo_producer *producer)
{
    KYMO_MAP_FOREACH(entry, &producer->lanes) {
        kymo_lane_clear(producer, entry->pointer);
        free(entry->pointer);
    }
    kymo_map_deinit(&producer->lanes);
    kymo_async_forget(producer);
}

void kymo_reducer_start(struct kymo_reducer *reducer, struct kymo_source *source)
{
    reducer->source = source;
    reducer->slow_ns = UINT64_MAX;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(source->recorder)) {
        if (rule->kind == KYMO_RULE_SLOW)
            reducer->slow_ns = KYMO_MIN(reducer->slow_ns, rule->duration_ns);
        if (rule->kind == KYMO_RULE_SLOW || rule->kind == KYMO_RULE_APP)
            rule->watched = true;
    }
}
