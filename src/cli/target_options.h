/* The options that choose a target and the user to act for. */
#pragma once

#include "base/user.h"
#include "cli/options.h"
#include "recorder/target.h"

/* -p, --cgroup, -a and --user. */
extern const struct kymo_option kymo_target_options[];

/* The invoking user under sudo, unless --user names another. */
struct kymo_error *kymo_user_resolve(struct kymo_user *user);

/* With no target given, `machine_by_default` chooses between the machine and an error. */
struct kymo_error *kymo_target_resolve(char **operands, bool machine_by_default,
                                       struct kymo_target *target, struct kymo_user *user);
