/* Cgroups of version 2: their folders, and their names as /proc/PID/cgroup spells them. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

/* The name of the cgroup whose folder has this absolute path. The caller frees it. */
struct kymo_error *kymo_cgroup_name(const char *folder, char **name);

/* The folder of a named cgroup, to be freed; NULL if it is not mounted here. */
char *kymo_cgroup_folder(const char *name);

/* The name of a process's cgroup; false if the process is gone. */
bool kymo_cgroup_of(pid_t pid, char *name, size_t capacity);

/* Whether `inner` is `outer` or below it. Both are names, or both are folders. */
bool kymo_cgroup_contains(const char *outer, const char *inner);
