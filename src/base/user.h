/* Whom a command runs as and traces belong to. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

struct kymo_user {
    uid_t uid;
    gid_t gid;
    bool differs;      /* from the user that kymo runs as */
    char *name, *home; /* when it differs and has an account; they live as long as the program */
};

/* Makes an open file the user's, with this mode. False if its file system has no owners. */
bool kymo_user_give(const struct kymo_user *user, int fd, mode_t mode);

/*
 * Refuses a file or FIFO that exists and belongs to someone else, who could have left it there to
 * read what is written, or to hold the writer up. `fd` may be O_PATH.
 */
struct kymo_error *kymo_user_check_output(const struct kymo_user *user, int fd, const char *name);
