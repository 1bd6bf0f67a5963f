#include "sources/ftrace/stall.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/cgroup.h"
#include "base/clock.h"

bool kymo_stall_parse(const char *text, uint64_t *stalled_ns)
{
    const char *total = strncmp(text, "some ", 5) ? NULL : strstr(text, "total=");
    if (total)
        *stalled_ns = strtoull(total + strlen("total="), NULL, 10) * KYMO_MICROSECOND;
    return total;
}

static bool read_total(int fd, uint64_t *stalled_ns)
{
    char text[256] = "";
    return pread(fd, text, sizeof(text) - 1, 0) > 0 && kymo_stall_parse(text, stalled_ns);
}

static bool add(struct kymo_stall *stall, const char *path, const char *folder, pid_t tid)
{
    if (stall->count == KYMO_STALL_MAX_PLACES)
        return false;
    struct kymo_stall_place place = { .tid = tid, .start_ns = kymo_clock_now() };
    KYMO_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || !read_total(fd, &place.stalled_ns) ||
        (folder && !(place.folder = strdup(folder))))
        return false;
    place.fd = kymo_take_fd(&fd);
    stall->places[stall->count++] = place;
    return true;
}

bool kymo_stall_add_machine(struct kymo_stall *stall)
{
    return add(stall, "/proc/pressure/memory", NULL, 0);
}

bool kymo_stall_add_cgroup(struct kymo_stall *stall, const char *folder, pid_t tid)
{
    for (size_t i = 0; i < stall->count; i++) {
        if (stall->places[i].folder && !strcmp(stall->places[i].folder, folder))
            return true;
    }
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/memory.pressure", folder);
    return add(stall, path, folder, tid);
}

bool kymo_stall_add_cgroup_of(struct kymo_stall *stall, pid_t tid)
{
    char name[PATH_MAX];
    KYMO_AUTO_FREE char *folder =
        kymo_cgroup_of(tid, name, sizeof(name)) ? kymo_cgroup_folder(name) : NULL;
    return folder && kymo_stall_add_cgroup(stall, folder, tid);
}

const struct kymo_stall_place *kymo_stall_worst(const struct kymo_stall *stall, double *percent)
{
    const struct kymo_stall_place *worst = NULL;
    *percent = 0;
    for (const struct kymo_stall_place *place = stall->places; place < stall->places + stall->count;
         place++) {
        uint64_t stalled_ns;
        if (!read_total(place->fd, &stalled_ns))
            continue;
        double share = 100.0 * (double)kymo_clock_before(stalled_ns, place->stalled_ns) /
                       (double)(kymo_clock_now() - place->start_ns);
        if (share > *percent) {
            *percent = KYMO_MIN(share, 100.0);
            worst = place;
        }
    }
    return worst;
}

void kymo_stall_clear(struct kymo_stall *stall)
{
    for (size_t i = 0; i < stall->count; i++) {
        close(stall->places[i].fd);
        free(stall->places[i].folder);
    }
    stall->count = 0;
}
