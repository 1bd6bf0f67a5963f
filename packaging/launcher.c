/*
 * bin/kymo of the tarball. It is static, and starts the real program on the dynamic loader and the
 * libraries in ../lib/kymo, wherever the tree has been put. The environment stays as it is, so
 * recorded commands use the machine's own libraries.
 */
#include <err.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_KYMO_FAILED 125

static char *join(const char *folder, const char *name)
{
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0)
        err(EXIT_KYMO_FAILED, "cannot start");
    return path;
}

int main(int argc, char **argv)
{
    char *self = realpath("/proc/self/exe", NULL);
    if (!self)
        err(EXIT_KYMO_FAILED, "cannot find its own files; see that /proc is mounted");
    char *folder = join(dirname(dirname(self)), "lib/kymo");
    /* The loader takes these as separators and variables, and would search other folders. */
    if (strpbrk(folder, ":;$"))
        errx(EXIT_KYMO_FAILED, "cannot run from %s; move it to a path without : ; or $", folder);

    /* A process is named after the file that it executes, so the loader's copy is called kymo. */
    const char *start[] = { join(folder, "kymo"), "--library-path", folder,
                            join(folder, "kymo.bin") };
    char **words = calloc(1, sizeof(start) + ((size_t)argc + 1) * sizeof(char *));
    if (!words)
        err(EXIT_KYMO_FAILED, "cannot start");
    memcpy(mempcpy(words, start, sizeof(start)), argv + 1, (size_t)argc * sizeof(char *));
    execv(words[0], words);
    err(EXIT_KYMO_FAILED, "cannot run %s", words[0]);
}
