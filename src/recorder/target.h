/* What is being recorded. The catalog tells which processes belong to it. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

#include "base/array.h"

enum kymo_target_kind {
    KYMO_TARGET_COMMAND, /* a command that kymo starts, and its descendants */
    KYMO_TARGET_PROCESS, /* a running process and its descendants */
    KYMO_TARGET_CGROUP,  /* a cgroup and those below it */
    KYMO_TARGET_MACHINE,
};

struct kymo_target {
    enum kymo_target_kind kind;
    pid_t pid;          /* of a process; of a command, once sources are started */
    const char *cgroup; /* the absolute path of the cgroup's folder */
    char *const *argv;  /* of a command */
    uid_t user;         /* whom a command runs as */
    /* NAME=VALUE settings for a command. Sources append them, borrowed, when they are created. */
    KYMO_ARRAY(char *) environment;
};

/*
 * The kernel's id for the cgroup that has the target's path now, or 0 if there is none. A service's
 * is removed and made again at each restart.
 */
static inline uint64_t kymo_target_cgroup_id(const struct kymo_target *target)
{
    struct stat folder;
    return target->kind == KYMO_TARGET_CGROUP && !stat(target->cgroup, &folder) ? folder.st_ino : 0;
}
