#include "recorder/clocks.h"

#include <event2/event.h>
#include <pthread.h>
#include <sys/timerfd.h>

#include "base/clock.h"

/* Clocks that moved apart by less have not jumped. A reading that took longer shows nothing. */
#define JUMP_NS KYMO_MILLISECOND
#define READING_NS (JUMP_NS / 8)

enum {
    BOOT,
    WALL,
    MONOTONIC,
    RAW, /* drifts, and stops when the monotonic clock does */
    CLOCKS
};

static const struct {
    clockid_t clock;
    unsigned id;
} clocks[CLOCKS] = {
    [BOOT] = { CLOCK_BOOTTIME, PB_CLOCK_BOOTTIME },
    [WALL] = { CLOCK_REALTIME, PB_CLOCK_REALTIME },
    [MONOTONIC] = { CLOCK_MONOTONIC, PB_CLOCK_MONOTONIC },
    [RAW] = { CLOCK_MONOTONIC_RAW, PB_CLOCK_MONOTONIC_RAW },
};

struct reading {
    uint64_t ns[CLOCKS];
};

/* The lock is a leaf. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct reading history[KYMO_CLOCK_JUMPS_MAX + 1]; /* the first, then one after each jump */
static uint64_t count;

static struct reading *entry(uint64_t index)
{
    return &history[index % KYMO_COUNT(history)];
}

static bool has_jumped(const struct reading *from, const struct reading *to, int clock)
{
    uint64_t moved_ns = (to->ns[clock] - from->ns[clock]) - (to->ns[BOOT] - from->ns[BOOT]);
    return moved_ns + JUMP_NS > 2 * JUMP_NS;
}

/* Call with the lock, which keeps the history in order. */
static struct reading observe(void)
{
    struct reading now;
    bool is_sharp = false;
    for (int tries = 0; !is_sharp && tries < 8; tries++) {
        for (int i = 0; i < CLOCKS; i++)
            now.ns[i] = kymo_clock_read(clocks[i].clock);
        is_sharp = kymo_clock_now() - now.ns[BOOT] < READING_NS;
    }
    const struct reading *last = entry(count - 1);
    if (!count || (is_sharp && (has_jumped(last, &now, MONOTONIC) || has_jumped(last, &now, WALL))))
        *entry(count++) = now;
    return now;
}

static void write_snapshot(struct kymo_writer *writer, const struct reading *reading)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t snapshot = kymo_proto_begin(out, PB_PACKET_CLOCK_SNAPSHOT);
    for (size_t i = 0; i < CLOCKS; i++) {
        size_t clock = kymo_proto_begin(out, PB_SNAPSHOT_CLOCK);
        kymo_proto_uint(out, PB_CLOCK_ID, clocks[i].id);
        kymo_proto_uint(out, PB_CLOCK_TIMESTAMP, reading->ns[i]);
        kymo_proto_end(out, clock);
    }
    kymo_proto_uint(out, PB_SNAPSHOT_PRIMARY_CLOCK, PB_CLOCK_BOOTTIME);
    kymo_proto_end(out, snapshot);
    kymo_proto_end(out, packet); /* with no commit, which might write under the lock */
}

void kymo_clocks_write(struct kymo_writer *writer, uint64_t *written)
{
    pthread_mutex_lock(&lock);
    struct reading now = observe();
    uint64_t oldest = count - KYMO_MIN(count, KYMO_COUNT(history));
    for (uint64_t i = KYMO_MAX(*written, oldest); count > 1 && i < count; i++)
        write_snapshot(writer, entry(i));
    if (!*written)
        write_snapshot(writer, &now);
    *written = count;
    pthread_mutex_unlock(&lock);
}

int kymo_resume_alarm_create(void)
{
    static const struct itimerspec never = { .it_value.tv_sec = INT64_MAX / KYMO_SECOND };
    KYMO_AUTO_CLOSE int fd = timerfd_create(CLOCK_REALTIME, TFD_CLOEXEC | TFD_NONBLOCK);
    if (fd < 0 || timerfd_settime(fd, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, &never, NULL))
        return -1;
    return kymo_take_fd(&fd);
}

static void on_jump(evutil_socket_t timer, KYMO_UNUSED short what, KYMO_UNUSED void *context)
{
    /* The read fails, and makes the timer ready for the next jump. */
    KYMO_UNUSED ssize_t size = read(timer, &(uint64_t){ 0 }, sizeof(uint64_t));
    pthread_mutex_lock(&lock);
    observe();
    pthread_mutex_unlock(&lock);
}

struct kymo_error *kymo_clock_watch_create(struct event_base *loop, struct event **out)
{
    KYMO_AUTO_CLOSE int timer = kymo_resume_alarm_create();
    if (timer < 0)
        return kymo_error_from_errno(errno, "cannot watch the clocks");
    on_jump(timer, 0, NULL);
    if (!(*out = event_new(loop, timer, EV_READ | EV_PERSIST, on_jump, NULL)))
        return kymo_error_no_memory();
    kymo_take_fd(&timer);
    return event_add(*out, NULL) ? kymo_error_no_memory() : NULL;
}

void kymo_clock_watch_destroy(struct event *watch)
{
    if (!watch)
        return;
    int timer = event_get_fd(watch);
    event_free(watch);
    close(timer);
}
