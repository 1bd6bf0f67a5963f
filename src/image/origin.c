#include "image/origin.h"

#include <linux/openat2.h>
#include <stdio.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "base/proc.h"
#include "base/shortage.h"
#include "base/units.h"

#define NO_GROUP ((gid_t)65534)
#define MAX_GROUPS 1024

/* Compared as bytes, so it has no padding. */
struct view {
    uint64_t root_mount, root_inode; /* both 0 for the recorder's root */
    uid_t user;
    gid_t group;
    size_t group_count;
    gid_t groups[MAX_GROUPS];
};

struct kymo_origin {
    LIST_ENTRY(kymo_origin) link;
    struct kymo_origins *origins;
    size_t references;
    int root; /* -1 for the recorder's */
    struct view view;
};

struct kymo_error *kymo_origins_init(struct kymo_origins *origins, const char *root,
                                     size_t descriptor_limit)
{
    *origins = (struct kymo_origins){ .descriptor_limit = descriptor_limit };
    pthread_mutex_init(&origins->lock, NULL);
    origins->root = open(root, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return origins->root < 0 ? kymo_error_from_errno(errno, "cannot open folder %s", root) : NULL;
}

void kymo_origins_deinit(struct kymo_origins *origins)
{
    kymo_close_fd(&origins->root);
}

/* Takes `*root` if the view is new. */
static struct kymo_origin *intern(struct kymo_origins *origins, const struct view *view, int *root)
{
    struct kymo_origin *origin;
    pthread_mutex_lock(&origins->lock);
    LIST_FOREACH(origin, &origins->all, link)
        if (memcmp(&origin->view, view, sizeof(*view)) == 0)
            break;
    if (origin) {
        origin->references++;
    } else if ((*root < 0 || origins->descriptors < origins->descriptor_limit) &&
               (origin = malloc(sizeof(*origin)))) {
        origins->descriptors += *root >= 0;
        *origin = (struct kymo_origin){
            .origins = origins, .references = 1, .root = kymo_take_fd(root), .view = *view
        };
        LIST_INSERT_HEAD(&origins->all, origin, link);
    }
    pthread_mutex_unlock(&origins->lock);
    return origin;
}

/* Reads the numbers on one line of /proc/PID/status, and returns how many it kept. */
static size_t read_numbers(const char *status, const char *label, unsigned *numbers, size_t room)
{
    const char *at = strstr(status, label);
    size_t count = 0;
    for (at = at ? at + strlen(label) : "\n"; count < room; count++) {
        at += strspn(at, " \t");
        if (*at < '0' || *at > '9')
            break;
        char *end;
        numbers[count] = (unsigned)strtoul(at, &end, 10);
        at = end;
    }
    return count;
}

static bool read_rights(int process, struct view *view, pid_t *inner_pid)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    kymo_error_destroy(kymo_file_read(process, "status", KYMO_MIB, &text));
    const char *status = kymo_buffer_text(&text);

    /* The fourth id on a line is the one for files; pid namespaces nest 32 deep. */
    unsigned users[4], groups[4], pids[33];
    if (read_numbers(status, "\nUid:", users, 4) < 4 ||
        read_numbers(status, "\nGid:", groups, 4) < 4)
        return false;
    view->user = users[3];
    view->group = groups[3];
    view->group_count = read_numbers(status, "\nGroups:", view->groups, MAX_GROUPS);
    size_t depth = read_numbers(status, "\nNStgid:", pids, KYMO_COUNT(pids));
    if (depth)
        *inner_pid = (pid_t)pids[depth - 1];
    return true;
}

struct kymo_origin *kymo_origin_of_process(struct kymo_origins *origins, pid_t pid,
                                           pid_t *inner_pid)
{
    KYMO_AUTO_CLOSE int process = kymo_proc_open(pid, 0, ".");
    KYMO_AUTO_CLOSE int root =
        process < 0 ? -1 : kymo_shortage_check_fd(openat(process, "root", O_PATH | O_CLOEXEC));

    struct view view = { 0 };
    struct statx theirs, ours;
    int flags = AT_EMPTY_PATH | AT_STATX_DONT_SYNC;
    if (root < 0 || statx(root, "", flags, STATX_INO | STATX_MNT_ID, &theirs) < 0 ||
        statx(origins->root, "", flags, STATX_INO | STATX_MNT_ID, &ours) < 0 ||
        !read_rights(process, &view, inner_pid))
        return NULL;

    if (theirs.stx_mnt_id == ours.stx_mnt_id && theirs.stx_ino == ours.stx_ino) {
        kymo_close_fd(&root);
    } else {
        view.root_mount = theirs.stx_mnt_id;
        view.root_inode = theirs.stx_ino;
    }
    return intern(origins, &view, &root);
}

struct kymo_origin *kymo_origin_of_user(struct kymo_origins *origins, uid_t user)
{
    struct view view = { .user = user, .group = user == geteuid() ? getegid() : NO_GROUP };
    return intern(origins, &view, &(int){ -1 });
}

struct kymo_origin *kymo_origin_ref(struct kymo_origin *origin)
{
    if (origin) {
        pthread_mutex_lock(&origin->origins->lock);
        origin->references++;
        pthread_mutex_unlock(&origin->origins->lock);
    }
    return origin;
}

void kymo_origin_unref(struct kymo_origin *origin)
{
    if (!origin)
        return;
    struct kymo_origins *origins = origin->origins;
    pthread_mutex_lock(&origins->lock);
    if (--origin->references == 0) {
        LIST_REMOVE(origin, link);
        origins->descriptors -= origin->root >= 0;
        kymo_close_fd(&origin->root);
        free(origin);
    }
    pthread_mutex_unlock(&origins->lock);
}

uid_t kymo_origin_user(const struct kymo_origin *origin)
{
    return origin->view.user;
}

/* Consumes an O_PATH descriptor, whose opening had no effect on the file. */
static int reopen_regular(int handle, uint64_t inode)
{
    KYMO_AUTO_CLOSE int owned = kymo_shortage_check_fd(handle);
    struct stat info;
    if (owned < 0 || fstat(owned, &info) < 0 || !S_ISREG(info.st_mode) ||
        (inode && info.st_ino != inode))
        return -1;

    char path[32];
    (void)snprintf(path, sizeof(path), "/proc/self/fd/%d", owned);
    /* O_NONBLOCK: do not wait for someone's lease to be broken. */
    return kymo_shortage_check_fd(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

int kymo_open_regular(const char *path, uint64_t inode)
{
    return reopen_regular(open(path, O_PATH | O_CLOEXEC), inode);
}

static int open_in_root(const struct kymo_origin *origin, const char *path)
{
    int root = origin->root >= 0 ? origin->root : origin->origins->root;
    struct open_how how = { .flags = O_PATH | O_CLOEXEC,
                            .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS };
    long handle;
    int tries = 8; /* a rename anywhere on the machine fails a walk through ".." */
    do
        handle = syscall(SYS_openat2, root, path, &how, sizeof(how));
    while (handle < 0 && errno == EAGAIN && --tries);
    return reopen_regular((int)handle, 0);
}

int kymo_origin_open(const struct kymo_origin *origin, const char *path)
{
    if (!origin)
        return -1;
    const struct view *view = &origin->view;
    if (geteuid() != 0 || view->user == 0)
        return open_in_root(origin, path);

    /* These calls change this thread alone, which libc's setgroups() would not. */
    gid_t own_groups[MAX_GROUPS];
    int own_count = getgroups(MAX_GROUPS, own_groups);
    if (own_count < 0 || syscall(SYS_setgroups, view->group_count, view->groups) < 0)
        return -1;
    gid_t own_group = (gid_t)setfsgid(view->group);
    uid_t own_user = (uid_t)setfsuid(view->user);

    bool changed = (uid_t)setfsuid((uid_t)-1) == view->user;
    int fd = changed ? open_in_root(origin, path) : -1;

    setfsuid(own_user);
    setfsgid(own_group);
    syscall(SYS_setgroups, own_count, own_groups);
    return fd;
}
