/* Opens the shared memory of a running program. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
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
static int open_mapping(pid_t pid, const char *line, ino_t inode)
{
    char *dash, name[40];
    unsigned long start = strtoul(line, &dash, 16);
    snprintf(name, sizeof(name), "%lx-%lx", start, strtoul(dash + 1, NULL, 16));
    KYMO_AUTO_CLOSE int dir = kymo_proc_open(pid, 0, "map_files");
    return dir < 0 ? -1 : open_if_memfd(dir, name, inode);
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
    FILE *maps = file < 0 ? NULL : fdopen(file, "r");
    if (!maps)
        return;
    kymo_take_fd(&file);
    KYMO_AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
        ino_t inode = strstr(line, memfd_path) ? inode_of(line) : 0;
        if (!inode || client->knows(client->context, inode))
            continue;
        KYMO_AUTO_CLOSE int fd = open_mapping(pid, line, inode);
        if (fd < 0)
            fd = open_descriptor(pid, inode);
        if (fd >= 0)
            visit(context, fd);
    }
    fclose(maps);
}
