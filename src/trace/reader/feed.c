#include "trace/reader/feed.h"

#include "base/thread.h"

#include "trace/reader/fields.h"
#include "trace/reader/wire.h"

/* A group is full at either of these. */
#define GROUP_PACKETS 4096
#define GROUP_BYTES (64 * KYMO_KIB)
/* No other is filled while one of this size waits, so that very long packets cannot pile up. */
#define LARGE_GROUP_BYTES KYMO_MIB
/* The caller fills this many itself, so that a short file needs no thread. */
#define CALLERS_GROUPS 2

static bool note_uuid(struct kymo_packet_group *group, struct kymo_cursor descriptor)
{
    KYMO_WIRE_FOREACH(field, &descriptor)
        if (field.number == PB_TRACK_UUID)
            return KYMO_ARRAY_PUSH(&group->uuids, field.value);
    return true;
}

/* `packet` has only its place so far. Returns the bytes of its payload. */
static inline struct kymo_cursor split(struct kymo_cursor bytes, struct kymo_packet *packet)
{
    const uint8_t *start = bytes.at;
    struct kymo_cursor payload = { 0 };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_PACKET_TIMESTAMP) {
            packet->time = field.value;
            packet->has_time = true;
        } else if (field.number == PB_PACKET_SEQUENCE) {
            packet->sequence_id = field.value;
        } else if (field.number == PB_PACKET_SEQUENCE_FLAGS) {
            packet->clears_state |= (field.value & PB_SEQUENCE_CLEARED) != 0;
            packet->needs_state |= (field.value & PB_SEQUENCE_NEEDS_STATE) != 0;
        } else if (field.number == PB_PACKET_TIMESTAMP_CLOCK) {
            packet->clock = (uint32_t)field.value;
        } else if (field.number == PB_PACKET_INTERNED_DATA || field.number == PB_PACKET_DEFAULTS) {
            packet->has_state = true;
        } else if (field.number == RD_PACKET_STATE_CLEARED) {
            packet->clears_state |= field.value != 0;
        } else if (field.number == PB_PACKET_PREVIOUS_DROPPED) {
            packet->follows_loss = field.value;
        } else if (field.number == PB_PACKET_KYMO_WATERMARK) {
            packet->kind = field.number;
            packet->watermark_ns = field.value;
        } else if (field.bytes.at) {
            /* Any other number is a remark about the packet, such as who wrote it. */
            packet->kind = field.number;
            packet->payload.offset = packet->whole.offset + (uint32_t)(field.bytes.at - start);
            packet->payload.size = (uint32_t)kymo_cursor_left(&field.bytes);
            payload = field.bytes;
        }
    }
    packet->is_malformed = bytes.failed;
    return payload;
}

static inline bool add_packet(struct kymo_packet_group *group, struct kymo_cursor bytes)
{
    size_t size = kymo_cursor_left(&bytes);
    uint8_t *copy = kymo_buffer_reserve(&group->bytes, size);
    if (!copy || !KYMO_ARRAY_RESERVE(&group->packets, 1))
        return false;
    struct kymo_packet *packet = &group->packets.items[group->packets.count++];
    *packet = (struct kymo_packet){ .whole = { (uint32_t)group->bytes.size, (uint32_t)size } };
    /* From the original: to read the copy would wait for lines in the other thread's cache. */
    struct kymo_cursor payload = split(bytes, packet);
    kymo_buffer_advance_to(&group->bytes, mempcpy(copy, bytes.at, size));
    return packet->kind != PB_PACKET_TRACK_DESCRIPTOR || note_uuid(group, payload);
}

/* False if it is the last. */
static bool fill(struct kymo_packets *file, struct kymo_packet_group *group)
{
    group->packets.count = group->uuids.count = group->bytes.size = 0;
    bool has_more = true;
    while (has_more && group->packets.count < GROUP_PACKETS && group->bytes.size < GROUP_BYTES) {
        struct kymo_cursor bytes;
        has_more = kymo_packets_next(file, &bytes);
        if (has_more && !add_packet(group, bytes)) {
            file->failure = kymo_error_no_memory();
            has_more = false;
        }
    }
    group->position = file->position;
    return has_more;
}

static struct kymo_packet_group *group_at(struct kymo_feed *feed, size_t number)
{
    return &feed->groups[number % KYMO_FEED_GROUPS];
}

/* Called with the lock. */
static void fill_next(struct kymo_feed *feed)
{
    struct kymo_packet_group *group = group_at(feed, feed->filled);
    pthread_mutex_unlock(&feed->lock);
    bool has_more = fill(&feed->file, group);
    pthread_mutex_lock(&feed->lock);
    feed->filled++;
    feed->is_over |= !has_more;
    pthread_cond_signal(&feed->changed);
}

static bool is_large(const struct kymo_packet_group *group)
{
    return group->bytes.size > LARGE_GROUP_BYTES;
}

static void *work_ahead(void *argument)
{
    struct kymo_feed *feed = argument;
    pthread_mutex_lock(&feed->lock);
    while (!feed->is_over) {
        size_t waiting = feed->filled - feed->released;
        if (waiting == KYMO_FEED_GROUPS || (waiting && is_large(group_at(feed, feed->filled - 1))))
            pthread_cond_wait(&feed->changed, &feed->lock);
        else
            fill_next(feed);
    }
    pthread_mutex_unlock(&feed->lock);
    return NULL;
}

struct kymo_error *kymo_feed_open(struct kymo_feed *feed, const char *path)
{
    *feed = (struct kymo_feed){ .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER };
    return kymo_packets_open(&feed->file, path);
}

const struct kymo_packet_group *kymo_feed_next(struct kymo_feed *feed)
{
    pthread_mutex_lock(&feed->lock);
    if (feed->taken && is_large(group_at(feed, feed->taken - 1)))
        kymo_buffer_deinit(&group_at(feed, feed->taken - 1)->bytes);
    feed->released = feed->taken;
    pthread_cond_signal(&feed->changed);
    if (feed->taken == CALLERS_GROUPS && !feed->is_over) {
        struct kymo_error *err = kymo_thread_start("kymo-read", work_ahead, feed, &feed->thread);
        feed->has_thread = !err; /* without it, the caller goes on */
        kymo_error_destroy(err);
    }
    while (feed->taken == feed->filled && !feed->is_over) {
        if (feed->has_thread)
            pthread_cond_wait(&feed->changed, &feed->lock);
        else
            fill_next(feed);
    }
    bool has_group = feed->taken < feed->filled;
    pthread_mutex_unlock(&feed->lock);
    return has_group ? group_at(feed, feed->taken++) : NULL;
}

struct kymo_error *kymo_feed_close(struct kymo_feed *feed)
{
    pthread_mutex_lock(&feed->lock);
    feed->is_over = true;
    pthread_cond_signal(&feed->changed);
    pthread_mutex_unlock(&feed->lock);
    if (feed->has_thread)
        pthread_join(feed->thread, NULL);
    for (size_t i = 0; i < KYMO_FEED_GROUPS; i++) {
        free(feed->groups[i].packets.items);
        free(feed->groups[i].uuids.items);
        kymo_buffer_deinit(&feed->groups[i].bytes);
    }
    return kymo_packets_close(&feed->file);
}
