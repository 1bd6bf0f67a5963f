#include "sources/spans/finder.h"

#include <event2/event.h>
#include <fcntl.h>

#include "base/proc.h"
#include "recorder/foreign.h"
#include "sources/spans/sockets.h"

enum {
    /* A hello follows its connection at once, so few are ever awaited. */
    CALLERS_PER_USER = 64,
    /* Each holds mapped pages until the loop has turned to reduce what it wrote. */
    CALLS_PER_TURN = 16,
    /* A process is looked at again after 1, 2, 4... scans, as it may yet exec or load libkymo. */
    BACKOFF_MAX = 7,
};

enum listener {
    LISTENER_RECORDING,
    LISTENER_MACHINE,
    LISTENER_GROUP,
    LISTENERS,
};

static const struct timeval hello_timeout = { .tv_sec = 10 };

/* A connection whose hello has not come yet. */
struct caller {
    LIST_ENTRY(caller) link;
    struct kymo_finder *finder;
    struct event *event;
    int fd;
    struct ucred peer;
};

/* A memfd that a launcher waits for a machine-wide recorder to give up. */
struct claim {
    struct kymo_producer *producer;
    uint32_t until_scan;
};

/* What is remembered of a process. Never all zero. */
union look {
    uint64_t number;
    struct {
        uint32_t due_scan;
        uint8_t backoff, last_listed;
    };
};

struct kymo_finder {
    struct kymo_recorder *recorder;
    const struct kymo_terms *terms;
    struct kymo_finder_client client;
    struct event *listeners[LISTENERS], *door;
    int command_door; /* the other end, until the command has inherited it */
    LIST_HEAD(, caller) callers;
    KYMO_ARRAY(struct claim) claims;
    struct kymo_map looks; /* by pid */
    struct kymo_pids pids;
    uint32_t scans, due_scan; /* the second is the earliest of any look */
    pid_t newest_pid;         /* at the last listing */
};

static void explain(struct kymo_finder *finder, const struct kymo_process *process,
                    enum kymo_attach result)
{
    static const char *const reasons[] = {
        [KYMO_ATTACH_OTHER_VERSION] =
            "its libkymo speaks another version; rebuild it with this one",
        [KYMO_ATTACH_TAKEN] = "it feeds another recorder",
        [KYMO_ATTACH_OVER_LIMIT] = "its user has too many instrumented programs",
    };
    if (result != KYMO_ATTACH_NOT_OURS)
        kymo_recorder_note(finder->recorder, "spans of %s (pid %d) are missing: %s",
                           kymo_process_name(process), process->pid,
                           result == KYMO_ATTACH_FAILED ? strerror(errno) : reasons[result]);
}

static void note_late(struct kymo_finder *finder, const struct kymo_process *process)
{
    const char *name = kymo_process_name(process);
    kymo_recorder_note(finder->recorder,
                       "the first spans of %s (pid %d) may be missing: it started with "
                       "neither " KYMO_ENVIRONMENT_NAME " nor descriptor %d leading here",
                       *name ? name : "a program", process->pid, KYMO_DOOR_FD);
}

/* The program may be gone by now. Its hello shows that it ran while this recorder did. */
static void take_early_trigger(struct kymo_finder *finder, const struct kymo_producer *producer)
{
    if (!kymo_early_trigger_take(producer->control))
        return;
    char reason[KYMO_EARLY_REASON_SIZE];
    memcpy(reason, producer->control->early_reason, sizeof(reason));
    kymo_producer_fire(producer, finder->recorder, 0, kymo_clock_now(), reason, sizeof(reason));
}

static void adopt(struct kymo_finder *finder, struct kymo_producer *producer, bool said_hello)
{
    /* What the first scan finds has missed nothing since the recording began. */
    if (!said_hello && !producer->is_ours_from_birth && finder->scans > 1)
        note_late(finder, producer->process);
    if (said_hello)
        take_early_trigger(finder, producer);
    finder->client.adopt(finder->client.context, producer);
}

/* Consumes the producer. */
static enum kymo_attach attach(struct kymo_finder *finder, struct kymo_producer *producer,
                               bool said_hello)
{
    enum kymo_attach result = finder->client.admits(finder->client.context, producer->user)
                                  ? kymo_producer_attach(producer, finder->terms)
                                  : KYMO_ATTACH_OVER_LIMIT;
    if (result == KYMO_ATTACH_DONE) {
        adopt(finder, producer, said_hello);
        return result;
    }
    if (result != KYMO_ATTACH_TAKEN || !finder->terms->is_launcher ||
        !kymo_lock_take(producer->fd, KYMO_LOCK_CLAIM) ||
        !KYMO_ARRAY_PUSH(&finder->claims, (struct claim){ producer, finder->scans + 4 }))
        kymo_producer_destroy(producer);
    return result;
}

static pid_t inner_pid_of(pid_t pid)
{
    struct kymo_task_status status;
    return kymo_task_status_read(pid, &status) && status.inner_tid ? status.inner_tid : pid;
}

/* A process whose memfds are being taken. */
struct visit {
    struct kymo_finder *finder;
    struct kymo_process *process;
    uid_t user;
    bool said_hello, look_again;
};

static void take_memfd(void *context, int fd)
{
    struct visit *visit = context;
    struct kymo_finder *finder = visit->finder;
    pid_t pid = visit->process->pid;
    struct kymo_producer *producer = NULL;
    enum kymo_attach result = kymo_producer_open(fd, finder->terms, &producer);
    if (result == KYMO_ATTACH_DONE) {
        /* Recorders map others' memory, and so does a child until its first event. */
        bool is_owner = visit->said_hello || (kymo_lock_is_held(producer->fd, KYMO_LOCK_PRODUCER) &&
                                              producer->inner_pid == inner_pid_of(pid));
        if (!is_owner || finder->client.knows(finder->client.context, producer->inode)) {
            kymo_producer_destroy(producer);
            return;
        }
        kymo_catalog_note_own_pid(kymo_recorder_catalog(finder->recorder), pid, producer->inner_pid,
                                  kymo_clock_now());
        producer->pid = pid;
        producer->user = visit->user;
        producer->process = kymo_process_ref(visit->process);
        size_t claims = finder->claims.count;
        result = attach(finder, producer, visit->said_hello);
        if (finder->claims.count > claims)
            return;
    }
    if (result != KYMO_ATTACH_DONE)
        explain(finder, visit->process, result);
    visit->look_again = visit->look_again || result == KYMO_ATTACH_TAKEN;
}

/* Returns whether to look again at the next scan. */
static bool inspect(struct kymo_finder *finder, pid_t pid)
{
    struct kymo_process *process =
        kymo_catalog_process(kymo_recorder_catalog(finder->recorder), pid, kymo_clock_now());
    if (!process || !process->in_target || pid == getpid())
        return false;
    struct visit visit = { finder, process, .user = process->user };
    kymo_proc_each_memfd(pid, &finder->client, take_memfd, &visit);
    return visit.look_again;
}

/* Anyone may call, and the target's process group may hold strangers too. */
static void look_at_caller(struct kymo_finder *finder, const struct ucred *peer)
{
    if (!peer->pid)
        return;
    const struct kymo_process *process =
        kymo_catalog_process(kymo_recorder_catalog(finder->recorder), peer->pid, kymo_clock_now());
    bool has_left = process && process->user == KYMO_USER_UNKNOWN &&
                    peer->uid == kymo_recorder_target(finder->recorder)->user;
    if (has_left || (process && process->in_target))
        note_late(finder, process);
    inspect(finder, peer->pid);
}

static void take_hello(struct kymo_finder *finder, const struct kymo_hello *hello, int fd,
                       const struct ucred *peer)
{
    const struct kymo_terms *terms = finder->terms;
    bool belongs = terms->is_machine_wide || hello->token == terms->settings.token;
    /* The pid is 0 for a process outside our pid namespace. */
    if (fd < 0 || !belongs || !peer->pid || !kymo_pages_file_size(fd))
        return;

    struct kymo_catalog *catalog = kymo_recorder_catalog(finder->recorder);
    uint64_t now_ns = kymo_clock_now();
    kymo_catalog_vouch(catalog, peer->pid, now_ns);
    struct visit visit = { finder, kymo_catalog_process(catalog, peer->pid, now_ns), peer->uid,
                           .said_hello = true };
    if (visit.process)
        take_memfd(&visit, fd);
}

/* False if the hello has yet to come. At the door, `peer` is NULL: each message has its own. */
static bool hear(struct kymo_finder *finder, int connection, const struct ucred *peer)
{
    uid_t user = peer ? peer->uid : kymo_recorder_target(finder->recorder)->user;
    struct kymo_hello hello = { 0 };
    struct kymo_foreign_parcel parcel;
    if (kymo_foreign_receive(connection, user, &hello, sizeof(hello), &parcel) < 0)
        return errno != EAGAIN;
    if (!peer && parcel.fd < 0)
        kymo_socket_ring(finder->terms->settings.recorder);
    take_hello(finder, &hello, parcel.fd, peer ?: &parcel.sender);
    kymo_foreign_close(&parcel.fd, user);
    return true;
}

static void hang_up(struct caller *caller)
{
    LIST_REMOVE(caller, link);
    if (caller->event)
        event_free(caller->event);
    kymo_foreign_hang_up(&caller->fd);
    free(caller);
}

static void on_hello(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct caller *caller = context;
    hear(caller->finder, caller->fd, &caller->peer);
    hang_up(caller);
}

static void await_hello(struct kymo_finder *finder, int *fd, const struct ucred *peer)
{
    size_t waiting = 0;
    struct caller *caller;
    LIST_FOREACH(caller, &finder->callers, link)
        waiting += caller->peer.uid == peer->uid;
    caller = waiting < CALLERS_PER_USER ? malloc(sizeof(*caller)) : NULL;
    if (!caller)
        return;
    *caller = (struct caller){ .finder = finder, .fd = kymo_take_fd(fd), .peer = *peer };
    LIST_INSERT_HEAD(&finder->callers, caller, link);
    caller->event =
        event_new(kymo_recorder_loop(finder->recorder), caller->fd, EV_READ, on_hello, caller);
    if (!caller->event || event_add(caller->event, &hello_timeout))
        hang_up(caller);
}

static void answer(struct kymo_finder *finder, struct event *listener, int limit)
{
    for (; listener && limit; limit--) {
        KYMO_AUTO(kymo_foreign_hang_up) int fd = kymo_foreign_accept(event_get_fd(listener));
        /* Out of descriptors, it would stay readable for ever. The next scan turns it back on. */
        if (fd < 0 && errno != EAGAIN)
            event_del(listener);
        if (fd < 0)
            return;
        struct ucred peer;
        socklen_t size = sizeof(peer);
        if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size))
            continue;
        if (listener == finder->listeners[LISTENER_GROUP])
            look_at_caller(finder, &peer);
        else if (!hear(finder, fd, &peer))
            await_hello(finder, &fd, &peer);
    }
}

static void on_call(evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_finder *finder = context;
    for (size_t i = 0; i < LISTENERS; i++)
        if (finder->listeners[i] && event_get_fd(finder->listeners[i]) == fd)
            answer(finder, finder->listeners[i], CALLS_PER_TURN);
}

static void answer_door(struct kymo_finder *finder, int limit)
{
    while (finder->door && limit && hear(finder, event_get_fd(finder->door), NULL))
        limit--;
}

static void on_door(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *finder)
{
    answer_door(finder, CALLS_PER_TURN);
}

void kymo_finder_listen(struct kymo_finder *finder)
{
    answer_door(finder, SOMAXCONN);
    for (size_t i = 0; i < KYMO_COUNT(finder->listeners); i++)
        answer(finder, finder->listeners[i], SOMAXCONN + 1);
    for (struct caller *caller = LIST_FIRST(&finder->callers), *next; caller; caller = next) {
        next = LIST_NEXT(caller, link);
        if (hear(finder, caller->fd, &caller->peer))
            hang_up(caller);
    }
}

static void press_claims(struct kymo_finder *finder)
{
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(claim, &finder->claims) {
        struct kymo_producer *producer = claim->producer;
        if (kymo_producer_attach(producer, finder->terms) == KYMO_ATTACH_DONE) {
            adopt(finder, producer, false);
        } else if (finder->scans < claim->until_scan) {
            finder->claims.items[kept++] = *claim;
        } else {
            explain(finder, producer->process, KYMO_ATTACH_TAKEN);
            kymo_producer_destroy(producer);
        }
    }
    finder->claims.count = kept;
}

static bool is_gone(struct kymo_map_entry *entry, void *context)
{
    const struct kymo_finder *finder = context;
    return (union look){ entry->number }.last_listed != (uint8_t)finder->scans;
}

void kymo_finder_scan(struct kymo_finder *finder)
{
    for (size_t i = 0; i < KYMO_COUNT(finder->listeners); i++)
        if (finder->listeners[i])
            event_add(finder->listeners[i], NULL);
    kymo_close_fd(&finder->command_door);
    finder->scans++;
    press_claims(finder);
    pid_t newest_pid = kymo_proc_newest_pid();
    bool is_same = newest_pid && newest_pid == finder->newest_pid;
    if (is_same ? finder->scans < finder->due_scan : !kymo_proc_list(0, &finder->pids))
        return;
    finder->newest_pid = newest_pid;
    finder->due_scan = UINT32_MAX;

    /* What ran before a command started is not of its family. */
    bool are_strangers = finder->scans == 1 && finder->terms->is_launcher;
    pid_t command = kymo_recorder_target(finder->recorder)->pid;
    KYMO_ARRAY_FOREACH(pid, &finder->pids) {
        union look look = { kymo_map_get_number(&finder->looks, (uint64_t)*pid) };
        if (are_strangers) {
            look.due_scan = *pid == command ? 1 : UINT32_MAX;
        } else if (look.due_scan <= finder->scans) {
            look.backoff = inspect(finder, *pid) ? 0 : look.backoff;
            look.due_scan = finder->scans + (1U << look.backoff);
            look.backoff += look.backoff < BACKOFF_MAX;
        }
        look.last_listed = (uint8_t)finder->scans;
        finder->due_scan = KYMO_MIN(finder->due_scan, look.due_scan);
        kymo_map_put_number(&finder->looks, (uint64_t)*pid, look.number);
    }
    kymo_map_remove_if(&finder->looks, is_gone, finder);
}

/* Consumes the descriptor, which may be -1. */
static struct event *listen_on(struct kymo_finder *finder, int socket, event_callback_fn on_ready)
{
    KYMO_AUTO_CLOSE int fd = socket;
    struct event *event = fd < 0 ? NULL
                                 : event_new(kymo_recorder_loop(finder->recorder), fd,
                                             EV_READ | EV_PERSIST, on_ready, finder);
    if (event)
        kymo_take_fd(&fd);
    return event;
}

struct kymo_error *kymo_finder_create(struct kymo_recorder *recorder,
                                      const struct kymo_terms *terms,
                                      struct kymo_finder_client client, struct kymo_finder **out)
{
    struct kymo_finder *finder = malloc(sizeof(*finder));
    if (!finder)
        return kymo_error_no_memory();
    *finder = (struct kymo_finder){
        .recorder = recorder, .terms = terms, .client = client, .command_door = -1
    };
    finder->listeners[LISTENER_RECORDING] = listen_on(
        finder, kymo_socket_bind(KYMO_SOCKET_RECORDING, terms->settings.recorder), on_call);
    if (!finder->listeners[LISTENER_RECORDING]) {
        struct kymo_error *err = kymo_error_from_errno(errno, "cannot listen for programs");
        free(finder);
        return err;
    }
    /* If another recorder has these names, scans still find what it leaves. */
    if (terms->is_machine_wide)
        finder->listeners[LISTENER_MACHINE] =
            listen_on(finder, kymo_socket_bind(KYMO_SOCKET_MACHINE, geteuid()), on_call);
    const struct kymo_target *target = kymo_recorder_target(recorder);
    pid_t group =
        terms->is_launcher || target->kind == KYMO_TARGET_PROCESS ? getpgid(target->pid) : 0;
    if (group > 0)
        finder->listeners[LISTENER_GROUP] =
            listen_on(finder, kymo_socket_bind(KYMO_SOCKET_GROUP, (uint32_t)group), on_call);
    if (terms->is_launcher)
        finder->door = listen_on(
            finder,
            kymo_door_open(terms->settings.recorder, terms->invitation, &finder->command_door),
            on_door);
    if (finder->door)
        event_add(finder->door, NULL);
    *out = finder;
    return NULL;
}

static void stop_listening(struct event *event)
{
    if (!event)
        return;
    int fd = event_get_fd(event);
    event_free(event);
    kymo_foreign_hang_up(&fd);
}

void kymo_finder_destroy(struct kymo_finder *finder)
{
    if (!finder)
        return;
    for (size_t i = 0; i < KYMO_COUNT(finder->listeners); i++)
        stop_listening(finder->listeners[i]);
    stop_listening(finder->door);
    kymo_close_fd(&finder->command_door);
    for (struct caller *caller = LIST_FIRST(&finder->callers), *next; caller; caller = next) {
        next = LIST_NEXT(caller, link);
        hang_up(caller);
    }
    KYMO_ARRAY_FOREACH(claim, &finder->claims)
        kymo_producer_destroy(claim->producer);
    free(finder->claims.items);
    kymo_map_deinit(&finder->looks);
    free(finder->pids.items);
    free(finder);
}
