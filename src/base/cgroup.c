#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>

#include "base/file.h"
#include "base/proc.h"
#include "base/units.h"

/* What follows `outer` in `inner`, or NULL. */
static const char *below(const char *outer, const char *inner)
{
    size_t length = strcmp(outer, "/") == 0 ? 0 : strlen(outer);
    if (strncmp(outer, inner, length) != 0 || (inner[length] && inner[length] != '/'))
        return NULL;
    const char *rest = inner + length;
    /* A cgroup outside the reader's cgroup namespace is reached through "..". */
    if (strncmp(rest, "/..", 3) == 0 && (!rest[3] || rest[3] == '/'))
        return NULL;
    return strcmp(rest, "/") == 0 ? "" : rest;
}

bool kymo_cgroup_contains(const char *outer, const char *inner)
{
    return below(outer, inner);
}

/* Undoes the octal escapes of mountinfo. */
static char *unescape(char *text)
{
    char *out = text;
    for (const char *at = text; *at; at++) {
        if (*at == '\\' && strspn(at + 1, "01234567") >= 3) {
            *out++ = (char)((at[1] - '0') << 6 | (at[2] - '0') << 3 | (at[3] - '0'));
            at += 3;
        } else {
            *out++ = *at;
        }
    }
    *out = '\0';
    return text;
}

/* Turns a folder into a name, or a name into a folder, through the last mount that fits. */
static char *translate(const char *path, bool to_name)
{
    KYMO_AUTO_BUFFER struct kymo_buffer mounts = { 0 };
    kymo_error_destroy(kymo_file_read(AT_FDCWD, "/proc/self/mountinfo", 64 * KYMO_MIB, &mounts));
    kymo_buffer_append(&mounts, "", 1);

    char *result = NULL, *lines = mounts.failed ? NULL : (char *)mounts.data;
    for (char *line; (line = strsep(&lines, "\n"));) {
        if (!strstr(line, " - cgroup2 "))
            continue;
        for (int i = 0; i < 3; i++)
            strsep(&line, " ");
        char *root = strsep(&line, " "), *point = strsep(&line, " ");
        if (!point)
            continue;
        const char *rest = below(unescape(to_name ? point : root), path);
        const char *base = unescape(to_name ? root : point);
        if (!rest)
            continue;
        free(result);
        if (asprintf(&result, "%s%s", *rest && strcmp(base, "/") == 0 ? "" : base, rest) < 0)
            return NULL;
    }
    return result;
}

struct kymo_error *kymo_cgroup_name(const char *folder, char **name)
{
    KYMO_AUTO_FREE char *real = realpath(folder, NULL);
    if (!real)
        return kymo_error_from_errno(errno, "cannot find the cgroup %s", folder);
    *name = translate(real, true);
    if (*name)
        return NULL;
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "%s is not a cgroup of version 2; give a folder under the mount "
                             "that `findmnt -t cgroup2` shows",
                             folder);
}

char *kymo_cgroup_folder(const char *name)
{
    return translate(name, false);
}

bool kymo_cgroup_of(pid_t pid, char *name, size_t capacity)
{
    char text[4 * PATH_MAX] = "\n";
    kymo_proc_read(pid, 0, "cgroup", text + 1, sizeof(text) - 1);
    const char *line = strstr(text, "\n0::");
    if (!line)
        return false;
    line += strlen("\n0::");
    snprintf(name, capacity, "%.*s", (int)strcspn(line, "\n"), line);
    return true;
}
