/* Whom a command runs as and traces belong to. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct kymo_user {
    uid_t uid;
    gid_t gid;
    bool differs;      /* from the user that kymo runs as */
    char *name, *home; /* when it differs and has an account; they live as long as the program */
};

/* Makes an open file the user's, with this mode. False if its file system has no owners. */
bool kymo_user_give(const struct kymo_user *user, int fd, mode_t mode);
