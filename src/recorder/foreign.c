#include "recorder/foreign.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/map.h"
#include "base/shortage.h"
#include "recorder/thread.h"

enum {
    RIGHTS_MAX = 253, /* the kernel's SCM_MAX_FD */
    PATIENCE_NS = 200 * 1000,
};

/* The lock is a leaf. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kymo_map closing; /* how many descriptors, by user */

static uint64_t count_closing(uid_t user, int change)
{
    pthread_mutex_lock(&lock);
    uint64_t count = kymo_map_get_number(&closing, user);
    /* There is none to take back if there was no memory to count it. */
    count += count || change > 0 ? (uint64_t)change : 0;
    if (count)
        kymo_map_put_number(&closing, user, count);
    else
        kymo_map_remove(&closing, user);
    pthread_mutex_unlock(&lock);
    return count;
}

/* Signals the calling thread again and again, which ends the waits of sockets and terminals. */
struct impatience {
    bool has_timer;
    timer_t timer;
    sigset_t mask;
};

static void on_signal(KYMO_UNUSED int number)
{
}

static void impatience_init(struct impatience *impatience)
{
    sigaction(SIGRTMAX - 1, &(struct sigaction){ .sa_handler = on_signal }, NULL);
    sigset_t ours;
    sigemptyset(&ours);
    sigaddset(&ours, SIGRTMAX - 1);
    pthread_sigmask(SIG_UNBLOCK, &ours, &impatience->mask);
    struct sigevent event = { .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMAX - 1 };
    event._sigev_un._tid = gettid();
    impatience->has_timer = timer_create(CLOCK_MONOTONIC, &event, &impatience->timer) == 0;
    /* Later signals are rare, as a wait that the first did not end may last. */
    const struct itimerspec times = { { .tv_nsec = 100 * KYMO_MILLISECOND },
                                      { .tv_nsec = PATIENCE_NS } };
    if (impatience->has_timer)
        timer_settime(impatience->timer, 0, &times, NULL);
}

static void impatience_deinit(struct impatience *impatience)
{
    if (impatience->has_timer)
        timer_delete(impatience->timer);
    pthread_sigmask(SIG_SETMASK, &impatience->mask, NULL);
}

struct closure {
    int fd;
    uid_t user;
};

static void *run_closure(void *argument)
{
    KYMO_AUTO_FREE struct closure *closure = argument;
    KYMO_AUTO(impatience_deinit) struct impatience impatience;
    impatience_init(&impatience);
    close(closure->fd);
    count_closing(closure->user, -1);
    return NULL;
}

/* Each has its own thread, so none waits for another. Without one it stays open: the lesser harm.
 */
static void close_aside(int fd, uid_t user)
{
    count_closing(user, 1);
    struct closure *closure = malloc(sizeof(*closure));
    if (!closure)
        return;
    *closure = (struct closure){ fd, user };
    pthread_t thread;
    struct kymo_error *err = kymo_thread_start("kymo-close", run_closure, closure, &thread);
    if (err)
        free(closure);
    else
        pthread_detach(thread);
    kymo_error_destroy(err);
}

void kymo_foreign_close(int *fd, uid_t user)
{
    int saved = errno;
    /* Only files in memory have seals. */
    if (*fd >= 0 && fcntl(*fd, F_GET_SEALS) < 0)
        close_aside(kymo_take_fd(fd), user);
    kymo_close_fd(fd);
    errno = saved;
}

static void close_socket(int socket)
{
    shutdown(socket, SHUT_RDWR); /* so that nothing more arrives */
    char path[48];
    snprintf(path, sizeof(path), "/proc/self/fdinfo/%d", socket);
    KYMO_AUTO_BUFFER struct kymo_buffer about = { 0 };
    kymo_error_destroy(kymo_file_read(AT_FDCWD, path, 4096, &about));
    if (strstr(kymo_buffer_text(&about), "scm_fds: 0\n"))
        close(socket);
    else
        close_aside(socket, KYMO_FOREIGN_ANYONE);
}

void kymo_foreign_hang_up(int *socket)
{
    if (*socket < 0)
        return;
    int saved = errno;
    shutdown(*socket, SHUT_RD);
    for (int waiting; (waiting = kymo_foreign_accept(*socket)) >= 0;)
        close_socket(waiting);
    close_socket(kymo_take_fd(socket));
    errno = saved;
}

int kymo_foreign_accept(int listener)
{
    int fd = kymo_shortage_check_fd(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
    /* Otherwise a read would discard an urgent byte, and close what came with it. */
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_OOBINLINE, &(int){ 1 }, sizeof(int));
    return fd;
}

static void take_rights(const struct cmsghdr *part, uid_t user, struct kymo_foreign_parcel *parcel)
{
    for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
        if (parcel && parcel->fd < 0)
            parcel->fd = fd;
        else
            kymo_foreign_close(&fd, user);
    }
}

ssize_t kymo_foreign_receive(int socket, uid_t user, void *bytes, size_t size,
                             struct kymo_foreign_parcel *parcel)
{
    if (parcel)
        *parcel = (struct kymo_foreign_parcel){ .fd = -1 };
    /* A descriptor that was never installed is not flushed, which is the wait no signal ends. */
    if (count_closing(user, 0) >= KYMO_FOREIGN_CLOSING_MAX) {
        KYMO_AUTO(impatience_deinit) struct impatience impatience;
        impatience_init(&impatience);
        return recv(socket, bytes, size, 0);
    }

    _Alignas(struct cmsghdr) char
        parts[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(RIGHTS_MAX * sizeof(int))];
    struct msghdr message = { .msg_iov = &(struct iovec){ bytes, size },
                              .msg_iovlen = 1,
                              .msg_control = parts,
                              .msg_controllen = sizeof(parts) };
    ssize_t received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    if (received < 0)
        return received;
    /* `parts` holds all that can be sent, so it is the table of descriptors that was full. */
    if (message.msg_flags & MSG_CTRUNC)
        kymo_shortage_note(EMFILE);
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
        if (part->cmsg_type == SCM_RIGHTS)
            take_rights(part, user, parcel);
        else if (part->cmsg_type == SCM_CREDENTIALS && parcel)
            memcpy(&parcel->sender, CMSG_DATA(part), sizeof(parcel->sender));
    }
    return received;
}
