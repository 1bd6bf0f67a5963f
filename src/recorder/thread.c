#include "recorder/thread.h"

#include <event2/event.h>
#include <signal.h>
#include <sys/eventfd.h>

struct kymo_error *kymo_thread_start(const char *name, void *(*run)(void *), void *argument,
                                     pthread_t *out)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int errnum = pthread_create(out, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (errnum == EAGAIN)
        return kymo_error_format(
            KYMO_ERROR_NO_MEMORY,
            "cannot start the thread %s: out of memory or tasks; see ulimit -v and -u", name);
    if (errnum)
        return kymo_error_from_errno(errnum, "cannot start the thread %s", name);
    pthread_setname_np(*out, name);
    return NULL;
}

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
