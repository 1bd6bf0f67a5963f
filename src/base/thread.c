#include "base/thread.h"

#include <signal.h>

struct kymo_error *kymo_thread_start(const char *name, void *(*run)(void *), void *argument,
                                     pthread_t *out)
{
    sigset_t all, previous;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* for base/guard.h: if it were blocked, it would kill */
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
