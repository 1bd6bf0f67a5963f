#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sdk/sdk.h"

enum {
    READ_WRITE = PROT_READ | PROT_WRITE
};

/* The end of the private page before the shared memory. A child finds it zeroed. */
struct fork_guard {
    atomic_bool starting, checking;
    uint32_t epoch;
};

/* Until it is set up, a process looks like a new child, so that even the earliest event counts. */
static const struct kymo_gate_ unborn = { .recording = 1 }, shut = { .epoch = 1 };

const struct kymo_gate_ *kymo_gate_ = &unborn;
struct kymo_sdk kymo_sdk;

static uint8_t *memory; /* the system page that holds the control area */
static uint32_t epoch;
static int memfd = -1;
static struct stat memfd_status;

static struct fork_guard *fork_guard(void)
{
    return (struct fork_guard *)(void *)memory - 1;
}

static void set_gate(const struct kymo_gate_ *gate)
{
    /* Pairs with the load in kymo_sdk_key(), which then sees kymo_sdk filled in. */
    __atomic_store_n(&kymo_gate_, gate, __ATOMIC_SEQ_CST);
}

/* The host may have closed the descriptor and opened something else with its number. */
static bool has_memfd(void)
{
    struct stat status;
    return memfd >= 0 && fstat(memfd, &status) == 0 && status.st_dev == memfd_status.st_dev &&
           status.st_ino == memfd_status.st_ino;
}

static void close_memfd(void)
{
    if (has_memfd())
        close(memfd);
    memfd = -1;
}

/* Dumping the holes would fill them. False if there is no mapping. */
static bool keep_from_dumps(void *whole)
{
    if (whole != MAP_FAILED)
        madvise(whole, KYMO_SHM_SIZE, MADV_DONTDUMP);
    return whole != MAP_FAILED;
}

static void *map_over(void *at, size_t size, int fd)
{
    int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    return mmap(at, size, READ_WRITE, MAP_FIXED | flags, fd, 0);
}

/* These put a file, or with -1 private zeros, in place of the first view, and of both. */
static bool replace_page(int fd)
{
    return map_over(memory, (size_t)getpagesize(), fd) != MAP_FAILED;
}

static bool replace_memory(int fd)
{
    uint8_t *whole = kymo_sdk.whole;
    return replace_page(fd) && (!whole || keep_from_dumps(map_over(whole, KYMO_SHM_SIZE, fd)));
}

/* Lets go of the shared memory, but leaves something there for a write that is under way. */
static void shut_down(void)
{
    set_gate(&shut);
    if (memory)
        replace_memory(-1);
    close_memfd();
}

/* False unless a recorder that this process trusts is at the other end. */
static bool say_hello(int peer, uint64_t token, int fd)
{
    struct ucred owner;
    socklen_t size = sizeof(owner);
    if (getsockopt(peer, SOL_SOCKET, SO_PEERCRED, &owner, &size) ||
        (owner.uid != 0 && owner.uid != geteuid()))
        return false;

    struct kymo_hello hello = { KYMO_PROTOCOL_VERSION, token };
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(sizeof(fd))] = { 0 };
    struct msghdr message = { .msg_iov = &(struct iovec){ &hello, sizeof(hello) },
                              .msg_iovlen = 1,
                              .msg_control = rights,
                              .msg_controllen = sizeof(rights) };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(fd));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &fd, sizeof(fd));
    /* The door of a recorder that is gone fails in the first way once, then in the second. */
    return sendmsg(peer, &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0 ||
           (errno != ECONNREFUSED && errno != ENOTCONN);
}

/* False if no recorder that this process trusts is listening there. */
static bool announce(enum kymo_socket which, uint32_t number, uint64_t token, int fd)
{
    int peer = kymo_socket_connect(which, number);
    if (peer < 0)
        return errno == EAGAIN; /* it is there but behind, and will look in /proc */
    bool is_heard = say_hello(peer, token, fd);
    close(peer);
    return is_heard;
}

/* Joins the recording that `control` names, or else tells the recorders that may want it. */
static void join(struct kymo_control *control, int fd)
{
    uint32_t recording = control->launched;
    uint32_t recorder = control->settings.recorder;
    uint64_t token = control->settings.token;
    if (recording && (announce(KYMO_SOCKET_RECORDING, recorder, token, fd) ||
                      (kymo_door_recorder() == recorder && say_hello(KYMO_DOOR_FD, token, fd))))
        return;
    /* A recorder may have attached meanwhile, so take back only our own value. */
    atomic_compare_exchange_strong(&control->recording, &recording, 0);
    /* All that may be left of a launcher is its process group. This hands nothing over. */
    int peer =
        getauxval(AT_SECURE) ? -1 : kymo_socket_connect(KYMO_SOCKET_GROUP, (uint32_t)getpgrp());
    if (peer >= 0)
        close(peer);
    if (!announce(KYMO_SOCKET_MACHINE, 0, 0, fd) && geteuid() != 0)
        announce(KYMO_SOCKET_MACHINE, geteuid(), 0, fd);
}

/* Takes up what a launcher left in the environment, or failing that at its door. */
static void read_invitation(struct kymo_control *control)
{
    /* Both come from whoever started a setuid program. */
    if (getauxval(AT_SECURE))
        return;
    char text[KYMO_INVITATION_SIZE] = "";
    char *at = getenv(KYMO_ENVIRONMENT_NAME);
    if (!at && kymo_door_recorder() &&
        recv(KYMO_DOOR_FD, text, sizeof(text) - 1, MSG_PEEK | MSG_DONTWAIT) > 0)
        at = text;
    uint64_t numbers[4];
    for (size_t i = 0; i < 4; i++) {
        numbers[i] = at ? strtoull(at, &at, 16) : 0;
        if (!at || *at++ != ':')
            return;
    }
    control->launched = control->settings.recorder = (uint32_t)numbers[1];
    control->settings.token = numbers[2];
    control->settings.tick_source = (uint32_t)numbers[3];
    /* A recorder of another version still gets a hello, so that it can tell its user. */
    if (numbers[0] == KYMO_PROTOCOL_VERSION)
        atomic_init(&control->recording, control->launched);
    memcpy(control->settings.categories, at, strnlen(at, KYMO_CATEGORIES_SIZE - 1));
}

/* A child goes on with its parent's recording, and with the sites that its code remembers. */
static bool inherit(struct kymo_control *control, int fd)
{
    /* Pairs with the recorder's release, which follows its settings. */
    control->launched = atomic_load_explicit(&kymo_sdk.control->recording, memory_order_acquire);
    atomic_init(&control->recording, control->launched);
    control->settings = kymo_sdk.control->settings;

    if (!kymo_sdk.whole)
        return true;
    uint32_t words = atomic_load_explicit(&kymo_sdk.control->sites_used, memory_order_relaxed);
    words = words < KYMO_SITE_WORDS ? words : KYMO_SITE_WORDS;
    atomic_init(&control->sites_used, words);
    size_t size = words * sizeof(uint64_t);
    return pwrite(fd, kymo_sdk_sites(), size, KYMO_SITES_OFFSET) == (ssize_t)size;
}

static int create_memfd(void)
{
    int fd = kymo_pages_create_file(KYMO_MEMFD_NAME, KYMO_SHM_SIZE);
    /* A host that has closed a standard stream must not find this in its place. */
    if (fd >= 0 && fd <= STDERR_FILENO) {
        int low = fd;
        fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(low);
    }
    return fd;
}

static bool reserve_memory(void)
{
    size_t guard = (size_t)getpagesize();
    uint8_t *start = mmap(NULL, 2 * guard, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return false;
    /* Emulators may lack this; the fork handler then still covers fork() itself. */
    madvise(start, guard, MADV_WIPEONFORK);
    memory = start + guard;
    return true;
}

static bool share(int fd)
{
    struct kymo_control control = { .version = KYMO_PROTOCOL_VERSION, .pid = getpid() };
    bool is_child = kymo_sdk.control;
    if (!is_child)
        read_invitation(&control);
    if (!(is_child ? inherit(&control, fd) : reserve_memory()) ||
        !kymo_lock_take(fd, KYMO_LOCK_PRODUCER) ||
        pwrite(fd, &control, sizeof(control), 0) != sizeof(control) || !replace_memory(fd))
        return false;
    kymo_sdk.control = (struct kymo_control *)(void *)memory;
    return true;
}

/* Gives this process memory of its own, at the address of its parent's if it has one. */
static void start(void)
{
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    kymo_writers_reset();
    int fd = create_memfd();
    if (fd >= 0 && share(fd)) {
        /* Until the parent's descriptor is closed, its lock keeps a recorder waiting for us. */
        join(kymo_sdk.control, fd);
        close_memfd();
        memfd = fstat(fd, &memfd_status) == 0 ? fd : -1;
        /* Pairs with the acquire in kymo_sdk_key(). */
        __atomic_store_n(&fork_guard()->epoch, ++epoch, __ATOMIC_RELEASE);
        set_gate((const struct kymo_gate_ *)&fork_guard()->epoch);
    } else {
        if (fd >= 0)
            close(fd);
        shut_down();
    }
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

static void start_once(void)
{
    static atomic_bool loading;
    if (!atomic_exchange(memory ? &fork_guard()->starting : &loading, true)) {
        if (!memory)
            kymo_writers_load();
        start();
    }
}

uint64_t kymo_sdk_key(void)
{
    for (bool tried = false;; tried = true) {
        /* These pair with set_gate(), start(), and the recorder's release after its settings. */
        const struct kymo_gate_ *gate = __atomic_load_n(&kymo_gate_, __ATOMIC_SEQ_CST);
        if (__atomic_load_n(&gate->epoch, __ATOMIC_ACQUIRE)) {
            uint32_t recording = __atomic_load_n(&gate->recording, __ATOMIC_ACQUIRE);
            return recording ? kymo_key_(gate, recording) : 0;
        }
        if (tried)
            return 0;
        start_once();
    }
}

/*
 * With an old size of 0, mremap() makes another view of a file. It needs no descriptor, which the
 * host may have closed, and escapes MCL_FUTURE. The view would be locked only if the first one is.
 */
static void *map_whole(void)
{
    /* This does no harm to a shared page, and fails on a locked one. A sandbox may forbid
     * munlock(). */
    if (madvise(memory, (size_t)getpagesize(), MADV_DONTNEED))
        munlock(memory, (size_t)getpagesize());
    void *whole = mremap(memory, 0, KYMO_SHM_SIZE, MREMAP_MAYMOVE);
    /* Valgrind and qemu-user refuse that. */
    if (whole == MAP_FAILED && has_memfd())
        whole = mmap(NULL, KYMO_SHM_SIZE, READ_WRITE, MAP_SHARED, memfd, 0);
    return whole;
}

bool kymo_sdk_map(void)
{
    /* Trying once for each drain keeps system calls out of the events that are dropped. */
    static _Atomic uint64_t refused = UINT64_MAX;
    if (kymo_sdk.whole)
        return true;
    uint64_t drains = kymo_sdk.control->drains;
    if (refused == drains)
        return false;

    /* Threads that race each make a view, so that none waits. */
    int saved_errno = errno;
    uint8_t *whole = map_whole(), *none = NULL;
    if (!keep_from_dumps(whole))
        refused = drains;
    else if (!atomic_compare_exchange_strong(&kymo_sdk.whole, &none, whole))
        munmap(whole, KYMO_SHM_SIZE);
    errno = saved_errno;
    return kymo_sdk.whole;
}

void kymo_sdk_wake(void)
{
    /* Pairs with the recorder's exchange, which then sees what was written before. */
    if (atomic_exchange_explicit(&kymo_sdk.control->urgent, 1, memory_order_release))
        return;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    kymo_socket_ring(kymo_sdk.control->settings.recorder);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

/* Holds the recorder's lock meanwhile, so that the next one waits its turn. */
static void clear_up_after_recorder(uint32_t pages)
{
    if (!kymo_lock_take(memfd, KYMO_LOCK_RECORDER))
        return;
    atomic_store(&kymo_sdk.control->recording, 0);
    for (uint32_t page = 0; page < pages; page++) {
        struct kymo_pages all = kymo_sdk_pages();
        kymo_page_reclaim(&all, page);
        if (kymo_moved(kymo_page_begin_discard(&all, page)))
            kymo_page_end_discard(&all, page);
    }
    /* As a recorder does, so that writers search from the first page again. */
    atomic_fetch_add(&kymo_sdk.control->drains, 1);
    kymo_lock_release(memfd, KYMO_LOCK_RECORDER);
}

void kymo_sdk_check_recorder(uint32_t pages)
{
    if (atomic_exchange(&fork_guard()->checking, true))
        return;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    /* A recorder that has not come round to our hello holds no lock yet, but has a bell. */
    if (has_memfd() && !kymo_lock_is_held(memfd, KYMO_LOCK_RECORDER) &&
        !kymo_socket_ring(kymo_sdk.control->settings.recorder))
        clear_up_after_recorder(pages);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    atomic_store(&fork_guard()->checking, false);
}

static void after_fork(void)
{
    kymo_writers_forget_others();
    if (kymo_gate_ == &shut)
        return;
    /* An earlier handler's event may have done this already. */
    if (fork_guard()->epoch && kymo_sdk.control->pid == getpid())
        return;
    *fork_guard() = (struct fork_guard){ 0 };
    start_once();
}

__attribute__((constructor(101))) static void load(void)
{
    kymo_sdk_key();
    pthread_atfork(NULL, NULL, after_fork);
}

#ifndef KYMO_SHARED
/* The linker defines this as the start of the program or library that holds this copy. */
extern const Elf64_Ehdr own_header __asm__("__ehdr_start") __attribute__((visibility("hidden")));

/* A copy in a plugin goes with it. The program's own records until the very end. */
__attribute__((destructor(101))) static void unload(void)
{
    if ((uintptr_t)&own_header + own_header.e_phoff == getauxval(AT_PHDR))
        return;
    set_gate(&shut);
    /* This also runs at exit(), while other threads go on. Their view stays as it is. */
    if (kymo_writers_unload() && kymo_sdk.whole)
        munmap(kymo_sdk.whole, KYMO_SHM_SIZE);
    if (memory)
        replace_page(-1);
    close_memfd();
}
#endif
