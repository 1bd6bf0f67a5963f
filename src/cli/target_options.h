/* The options that choose a target and the user to act for. */
#pragma once

#include "cli/options.h"
#include "recorder/target.h"

/* -p, --cgroup, -a and --user. */
extern const struct kymo_option kymo_target_options[];

/* Whom a command runs as and traces belong to: under sudo the invoking user, unless --user. */
struct kymo_user {
    uid_t uid;
    gid_t gid;
    bool differs;      /* from the user that kymo runs as */
    char *name, *home; /* when it differs and has an account; they live as long as the program */
};

/* With no target given, `machine_by_default` chooses between the machine and an error. */
struct kymo_error *kymo_target_resolve(char **operands, bool machine_by_default,
                                       struct kymo_target *target, struct kymo_user *user);

/* Makes an open file the user's, with this mode, as far as its file system has owners. */
void kymo_user_give(const struct kymo_user *user, int fd, mode_t mode);
