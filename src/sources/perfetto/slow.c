#include "sources/perfetto/slow.h"

#include <stdio.h>

#include "base/map_values.h"
#include "sources/perfetto/packet.h"

enum {
    SEQUENCE_CLOCKS = 4,  /* an SDK uses the first two */
    OPEN_SPANS_MAX = 512, /* watched ones, on one track */
    ENTRIES_MAX = 65536,  /* of any map here */
};

struct sequence_clock {
    uint64_t value, unit_ns, offset_ns;
    bool is_incremental;
};

struct sequence {
    uint64_t next_number;
    bool has_state;
    uint32_t default_clock;
    uint64_t default_track;
    pid_t pid, tid;
    struct sequence_clock clocks[SEQUENCE_CLOCKS];
    struct kymo_map rules; /* by the iid of an event's name */
};

struct open_span {
    const struct kymo_rule *rule; /* NULL once it has fired */
    uint64_t begin_ns, sequence;
    size_t depth;
    uid_t user;
    pid_t pid, tid;
};

/*
 * A thread's own track is known only while a watched span is open on it, and counts depth from that
 * one. Any other is known while any span is, so that an end whose begin is missing stands out.
 */
struct track {
    size_t depth;
    KYMO_ARRAY(struct open_span) spans;
};

struct kymo_slow_packets {
    struct kymo_recorder *recorder;
    struct kymo_map sequences, tracks;
    /* A span that one thread begins and another ends may be read end first. By track: that time. */
    struct kymo_map early_ends;
    uint64_t monotonic_offset_ns;
};

/* The fields of a packet that matter here. */
struct packet {
    uint64_t time, flags;
    uint32_t clock;
    bool has_time;
    struct kymo_cursor event, interned, defaults, snapshot, descriptor;
};

struct kymo_slow_packets *kymo_slow_packets_create(struct kymo_recorder *recorder)
{
    struct kymo_slow_packets *slow = calloc(1, sizeof(*slow));
    if (slow)
        slow->recorder = recorder;
    return slow;
}

static void destroy_sequence(struct sequence *sequence)
{
    kymo_map_deinit(&sequence->rules);
    free(sequence);
}

static void destroy_track(struct track *track)
{
    free(track->spans.items);
    free(track);
}

void kymo_slow_packets_destroy(struct kymo_slow_packets *slow)
{
    if (!slow)
        return;
    KYMO_MAP_FOREACH(entry, &slow->sequences)
        destroy_sequence(entry->pointer);
    KYMO_MAP_FOREACH(entry, &slow->tracks)
        destroy_track(entry->pointer);
    kymo_map_deinit(&slow->sequences);
    kymo_map_deinit(&slow->tracks);
    kymo_map_deinit(&slow->early_ends);
    free(slow);
}

/* The strictest rule for spans of this name, or NULL. */
static struct kymo_rule *rule_for(struct kymo_slow_packets *slow, struct kymo_cursor name)
{
    struct kymo_rule *best = NULL;
    size_t size = kymo_cursor_left(&name);
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(slow->recorder))
        if (rule->kind == KYMO_RULE_SLOW && size && strlen(rule->subject) == size &&
            !memcmp(rule->subject, name.at, size) &&
            (!best || rule->duration_ns < best->duration_ns))
            best = rule;
    return best;
}

static void fire_if_slow(struct kymo_slow_packets *slow, struct open_span *span, uint64_t time_ns,
                         bool goes_on)
{
    uint64_t duration_ns = kymo_clock_before(time_ns, span->begin_ns);
    if (!span->rule || duration_ns < span->rule->duration_ns)
        return;
    char detail[256];
    snprintf(detail, sizeof(detail), "span %s of pid %d ran for %s or more", span->rule->subject,
             span->pid, kymo_duration_format(duration_ns).text);
    struct kymo_trigger trigger = {
        .rule = span->rule,
        .time_ns = KYMO_MIN(span->begin_ns + span->rule->duration_ns, kymo_clock_now()),
        .user = span->user,
        .pid = span->pid,
        .tid = span->tid,
        .detail = detail,
        .goes_on = goes_on,
    };
    if (kymo_recorder_fire(slow->recorder, &trigger))
        span->rule = NULL;
}

static void begin_span(struct kymo_slow_packets *slow, uint64_t uuid, struct open_span span,
                       bool is_shared)
{
    uint64_t early_end_ns = kymo_map_get_number(&slow->early_ends, uuid);
    if (early_end_ns > span.begin_ns) {
        kymo_map_remove(&slow->early_ends, uuid);
        fire_if_slow(slow, &span, early_end_ns, false);
        return;
    }
    /* Half of the room is kept for watched spans. */
    size_t room = span.rule ? ENTRIES_MAX : is_shared ? ENTRIES_MAX / 2 : 0;
    struct track *track = slow->tracks.count < room
                              ? kymo_map_get_or_add(&slow->tracks, uuid, sizeof(*track))
                              : kymo_map_get(&slow->tracks, uuid);
    if (!track)
        return;
    span.depth = ++track->depth;
    if (span.rule && track->spans.count < OPEN_SPANS_MAX && KYMO_ARRAY_RESERVE(&track->spans, 1))
        track->spans.items[track->spans.count++] = span;
}

static void end_span(struct kymo_slow_packets *slow, uint64_t uuid, uint64_t time_ns,
                     bool is_shared)
{
    struct track *track = kymo_map_get(&slow->tracks, uuid);
    if (!track) {
        if (is_shared && time_ns && slow->early_ends.count < ENTRIES_MAX)
            kymo_map_put_number(&slow->early_ends, uuid, time_ns);
        return;
    }
    if (track->spans.count && track->spans.items[track->spans.count - 1].depth == track->depth)
        fire_if_slow(slow, &track->spans.items[--track->spans.count], time_ns, false);
    if (!--track->depth)
        destroy_track(kymo_map_remove(&slow->tracks, uuid));
}

static void read_event(struct kymo_slow_packets *slow, const struct kymo_packet_block *block,
                       const struct sequence *sequence, struct kymo_cursor event, uint64_t time_ns)
{
    uint64_t type = 0, uuid = sequence->default_track;
    const struct kymo_rule *rule = NULL;
    KYMO_WIRE_FOREACH(field, &event) {
        if (field.number == PB_EVENT_TYPE)
            type = field.value;
        else if (field.number == PB_EVENT_TRACK_UUID)
            uuid = field.value;
        else if (field.number == PB_EVENT_NAME_IID)
            rule = kymo_map_get(&sequence->rules, field.value);
        else if (field.number == PB_EVENT_NAME)
            rule = rule_for(slow, field.bytes);
    }
    bool is_shared = uuid != sequence->default_track;
    if (type == PB_TYPE_END)
        end_span(slow, uuid, time_ns, is_shared);
    else if (type == PB_TYPE_BEGIN)
        begin_span(slow, uuid,
                   (struct open_span){ rule, time_ns, block->sequence, 0, block->block.user,
                                       sequence->tid ? sequence->pid : block->pid, sequence->tid },
                   is_shared);
}

/* 0 for a clock that kymo cannot relate to its own. */
static uint64_t convert(const struct kymo_slow_packets *slow, struct sequence *sequence,
                        uint64_t clock_id, uint64_t time)
{
    if (!clock_id || clock_id == PB_CLOCK_BOOTTIME)
        return time;
    if (clock_id == PB_CLOCK_MONOTONIC)
        return time + slow->monotonic_offset_ns;
    if (clock_id - PB_CLOCK_FIRST_OF_SEQUENCE >= SEQUENCE_CLOCKS)
        return 0;
    struct sequence_clock *clock = &sequence->clocks[clock_id - PB_CLOCK_FIRST_OF_SEQUENCE];
    clock->value = time + (clock->is_incremental ? clock->value : 0);
    return clock->value * clock->unit_ns + clock->offset_ns;
}

static void read_snapshot(const struct kymo_slow_packets *slow, struct sequence *sequence,
                          struct kymo_cursor snapshot)
{
    uint64_t now_ns = 0;
    for (int pass = 0; pass < 2; pass++) {
        struct kymo_cursor rest = snapshot;
        KYMO_WIRE_FOREACH(field, &rest) {
            struct kymo_wire_message clock = kymo_wire_parse(field.bytes);
            uint64_t id = clock.at[PB_CLOCK_ID].value, time = clock.at[PB_CLOCK_TIMESTAMP].value;
            uint64_t unit_ns = KYMO_MAX(clock.at[PB_CLOCK_UNIT_NS].value, 1);
            if (id == PB_CLOCK_BOOTTIME || id == PB_CLOCK_MONOTONIC)
                now_ns = convert(slow, sequence, id, time);
            else if (pass && now_ns && id - PB_CLOCK_FIRST_OF_SEQUENCE < SEQUENCE_CLOCKS)
                sequence->clocks[id - PB_CLOCK_FIRST_OF_SEQUENCE] =
                    (struct sequence_clock){ time, unit_ns, now_ns - time * unit_ns,
                                             clock.at[PB_CLOCK_IS_INCREMENTAL].value };
        }
    }
}

static void read_state(struct kymo_slow_packets *slow, struct sequence *sequence,
                       struct packet *packet)
{
    KYMO_WIRE_FOREACH(field, &packet->defaults) {
        if (field.number == PB_DEFAULTS_TIMESTAMP_CLOCK)
            sequence->default_clock = (uint32_t)field.value;
        else if (field.number == PB_DEFAULTS_TRACK_EVENT)
            sequence->default_track = kymo_wire_parse(field.bytes).at[PB_EVENT_TRACK_UUID].value;
    }
    KYMO_WIRE_FOREACH(field, &packet->interned) {
        if (field.number != PB_INTERNED_EVENT_NAME)
            continue;
        struct kymo_wire_message name = kymo_wire_parse(field.bytes);
        struct kymo_rule *rule = rule_for(slow, name.at[PB_INTERNED_TEXT].bytes);
        if (rule && sequence->rules.count < OPEN_SPANS_MAX)
            kymo_map_put(&sequence->rules, name.at[PB_INTERNED_IID].value, rule);
    }
    if (!packet->descriptor.at)
        return;
    struct kymo_wire_message track = kymo_wire_parse(packet->descriptor);
    if (track.at[PB_TRACK_UUID].value == sequence->default_track) {
        struct kymo_wire_message thread = kymo_wire_parse(track.at[PB_TRACK_THREAD].bytes);
        sequence->pid = (pid_t)thread.at[PB_TRACK_THREAD_PID].value;
        sequence->tid = (pid_t)thread.at[PB_TRACK_THREAD_TID].value;
    }
}

static struct packet parse_packet(struct kymo_cursor bytes)
{
    struct packet packet = { 0 };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_PACKET_TIMESTAMP) {
            packet.time = field.value;
            packet.has_time = true;
        } else if (field.number == PB_PACKET_SEQUENCE_FLAGS) {
            packet.flags |= field.value;
        } else if (field.number == RD_PACKET_STATE_CLEARED && field.value) {
            packet.flags |= PB_SEQUENCE_CLEARED;
        } else if (field.number == PB_PACKET_TRACK_EVENT) {
            packet.event = field.bytes;
        } else if (field.number == PB_PACKET_TIMESTAMP_CLOCK) {
            packet.clock = (uint32_t)field.value;
        } else if (field.number == PB_PACKET_INTERNED_DATA) {
            packet.interned = field.bytes;
        } else if (field.number == PB_PACKET_DEFAULTS) {
            packet.defaults = field.bytes;
        } else if (field.number == PB_PACKET_CLOCK_SNAPSHOT) {
            packet.snapshot = field.bytes;
        } else if (field.number == PB_PACKET_TRACK_DESCRIPTOR) {
            packet.descriptor = field.bytes;
        }
    }
    return packet;
}

static void read_packet(struct kymo_slow_packets *slow, const struct kymo_packet_block *block,
                        struct sequence *sequence, struct kymo_cursor bytes)
{
    struct packet packet = parse_packet(bytes);
    if (packet.flags & PB_SEQUENCE_CLEARED) {
        kymo_map_deinit(&sequence->rules);
        sequence->default_clock = 0;
        sequence->default_track = 0;
        sequence->has_state = true;
    }
    if (packet.flags & PB_SEQUENCE_NEEDS_STATE && !sequence->has_state)
        return;
    read_state(slow, sequence, &packet);
    if (packet.snapshot.at) {
        read_snapshot(slow, sequence, packet.snapshot);
    } else if (packet.has_time) {
        uint64_t time_ns = convert(
            slow, sequence, packet.clock ? packet.clock : sequence->default_clock, packet.time);
        if (time_ns && packet.event.at)
            read_event(slow, block, sequence, packet.event, time_ns);
    }
}

static bool drop_if_begun_by(struct kymo_map_entry *entry, void *sequence)
{
    struct track *track = entry->pointer;
    if (track->spans.count && track->spans.items[0].sequence != *(uint64_t *)sequence)
        return false;
    destroy_track(track);
    return true;
}

void kymo_slow_packets_read(struct kymo_slow_packets *slow, const struct kymo_packet_block *block)
{
    uint64_t id = block->sequence;
    struct sequence *sequence = kymo_map_get_or_add(&slow->sequences, id, sizeof(*sequence));
    if (!sequence)
        return;
    /* The ends of its spans may be among the lost, or will never come. */
    if (block->after_gap || block->is_last || block->number != sequence->next_number) {
        kymo_map_remove_if(&slow->tracks, drop_if_begun_by, &id);
        sequence->has_state = false;
    }
    sequence->next_number = block->number + 1;
    slow->monotonic_offset_ns = kymo_clock_now() - kymo_clock_read(CLOCK_MONOTONIC);
    struct kymo_cursor packets = kymo_cursor_over(block->packets, block->size);
    while (kymo_cursor_left(&packets))
        read_packet(slow, block, sequence, kymo_packets_next(&packets));
    if (block->is_last)
        destroy_sequence(kymo_map_remove(&slow->sequences, id));
}

static bool is_older(struct kymo_map_entry *entry, void *time_ns)
{
    return entry->number < *(uint64_t *)time_ns;
}

void kymo_slow_packets_check(struct kymo_slow_packets *slow, uint64_t time_ns)
{
    KYMO_MAP_FOREACH(entry, &slow->tracks)
        KYMO_ARRAY_FOREACH(span, &((struct track *)entry->pointer)->spans)
            fire_if_slow(slow, span, time_ns, true);
    kymo_map_remove_if(&slow->early_ends, is_older, &time_ns);
}
