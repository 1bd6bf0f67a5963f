#include "recorder/thread.h"

#include <event2/event.h>
#include <stdbool.h>
#include <sys/eventfd.h>

static void on_ring(evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_bell *bell = context;
    eventfd_t rings;
    eventfd_read(fd, &rings);
    bell->answer(bell->context);
}

struct kymo_error *kymo_bell_init(struct kymo_bell *bell, struct event_base *loop,
                                  void (*answer)(void *context), void *context)
{
    KYMO_AUTO_CLOSE int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot create an eventfd");
    struct event *event = event_new(loop, fd, EV_READ | EV_PERSIST, on_ring, bell);
    if (!event)
        return kymo_error_no_memory();
    *bell = (struct kymo_bell){ answer, context, kymo_take_fd(&fd), event };
    return event_add(event, NULL) ? kymo_error_no_memory() : NULL;
}

void kymo_bell_deinit(struct kymo_bell *bell)
{
    if (bell->event) {
        event_free(KYMO_TAKE_PTR(bell->event));
        kymo_close_fd(&bell->fd);
    }
}

void kymo_bell_ring(struct kymo_bell *bell)
{
    eventfd_write(bell->fd, 1);
}

/* libevent's heap of timers grows when one is armed, and never shrinks. */
static bool reserve_timers(struct event_base *loop)
{
    enum {
        TIMERS = 1024
    };
    size_t size = event_get_struct_event_size(), armed = 0;
    KYMO_AUTO_FREE char *timers = malloc(TIMERS * size);
    while (timers && armed < TIMERS) {
        struct event *timer = (void *)(timers + armed * size);
        if (evtimer_assign(timer, loop, NULL, NULL) || event_add(timer, &(struct timeval){ 1, 0 }))
            break;
        armed++;
    }
    for (size_t i = armed; i--;)
        event_del((void *)(timers + i * size));
    return armed == TIMERS;
}

struct kymo_error *kymo_loop_create(struct event_base **out)
{
    struct event_config *config = event_config_new();
    if (!config)
        return kymo_error_no_memory();
    /* By the default, coarse clock, a duration or a window could end a few milliseconds early. */
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER);
    *out = event_base_new_with_config(config);
    event_config_free(config);
    if (!*out)
        return kymo_error_from_errno(errno, "cannot create the event loop");
    return reserve_timers(*out) ? NULL : kymo_error_no_memory();
}
