/* Opens the shared memory of a running program. */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/macros.h"
#include "base/proc.h"
#include "sources/spans/finder.h"

static const char memfd_path[] = "/memfd:" KYMO_MEMFD_NAME " (deleted)";

/* The name is checked first, as even a stat of another file could hang on its file system. */
static int open_if_memfd(int dir, const char *name, ino_t inode)
{
    char target[sizeof(memfd_path)];
    if (readlinkat(dir, name, target, sizeof(target)) != sizeof(target) - 1 ||
        memcmp(target, memfd_path, sizeof(target) - 1) != 0)
        return -1;
    KYMO_AUTO_CLOSE int fd = openat(dir, name, O_PATH | O_CLOEXEC);
    struct stat status;
    return fd >= 0 && fstat(fd, &status) == 0 && status.st_ino == inode ? kymo_take_fd(&fd) : -1;
}

static int open_descriptor(pid_t pid, ino_t inode)
{
    KYMO_AUTO_CLOSE int dir = kymo_proc_open(pid, 0, "fd");
    DIR *list = dir < 0 ? NULL : fdopendir(dir);
    if (!list)
        return -1;
    kymo_take_fd(&dir);
    int fd = -1;
    for (const struct dirent *entry; fd < 0 && (entry = readdir(list));)
        fd = open_if_memfd(dirfd(list), entry->d_name, inode);
    closedir(list);
    return fd;
}

/* Only root may do this, but it works after the program has closed its descriptor. */
static int open_mapping(pid_t pid, uint64_t start, uint64_t end, ino_t inode)
{
    char name[40];
    snprintf(name, sizeof(name), "%" PRIx64 "-%" PRIx64, start, end);
    KYMO_AUTO_CLOSE int dir = kymo_proc_open(pid, 0, "map_files");
    return dir < 0 ? -1 : open_if_memfd(dir, name, inode);
}

struct search {
    pid_t pid;
    const struct kymo_finder_client *client;
    void (*visit)(void *context, int fd);
    void *context;
};

static void offer(const struct search *search, uint64_t start, uint64_t end, ino_t inode)
{
    if (!inode || search->client->knows(search->client->context, inode))
        return;
    KYMO_AUTO_CLOSE int fd = open_mapping(search->pid, start, end, inode);
    if (fd < 0)
        fd = open_descriptor(search->pid, inode);
    if (fd >= 0)
        search->visit(search->context, fd);
}

/* The kernel's struct procmap_query, from Linux 6.11. */
struct map_query {
    uint64_t size, flags, address;
    uint64_t start, end, map_flags, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
};

#define MAP_QUERY _IOWR('f', 17, struct map_query)

enum {
    QUERY_WRITABLE = 0x02,
    QUERY_SHARED = 0x08,
    QUERY_OR_NEXT = 0x10,
    QUERY_OF_FILE = 0x20,
};

/* Few mappings are shared, and printing all the others is slow. False if the kernel cannot. */
static bool query_maps(const struct search *search, int maps)
{
    for (uint64_t address = 0;;) {
        char name[PATH_MAX];
        struct map_query query = {
            sizeof(query),
            QUERY_WRITABLE | QUERY_SHARED | QUERY_OR_NEXT | QUERY_OF_FILE,
            address,
            .name_size = sizeof(name),
            .name = (uintptr_t)name,
        };
        if (ioctl(maps, MAP_QUERY, &query) < 0)
            return errno == ENOENT || errno == ESRCH;
        if (query.name_size == sizeof(memfd_path) && !memcmp(name, memfd_path, sizeof(memfd_path)))
            offer(search, query.start, query.end, query.inode);
        address = query.end;
    }
}

static ino_t inode_of(const char *line)
{
    for (int field = 0; field < 4 && line; field++)
        line = strchr(line + 1, ' ');
    return line ? strtoul(line, NULL, 10) : 0;
}

void kymo_proc_each_memfd(pid_t pid, const struct kymo_finder_client *client,
                          void (*visit)(void *context, int fd), void *context)
{
    KYMO_AUTO_CLOSE int file = kymo_proc_open(pid, 0, "maps");
    const struct search search = { pid, client, visit, context };
    FILE *maps = file < 0 || query_maps(&search, file) ? NULL : fdopen(file, "r");
    if (!maps)
        return;
    kymo_take_fd(&file);
    KYMO_AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        if (!strstr(line, memfd_path))
            continue;
        char *dash;
        uint64_t start = strtoull(line, &dash, 16);
        offer(&search, start, strtoull(dash + 1, NULL, 16), inode_of(line));
    }
    fclose(maps);
}
