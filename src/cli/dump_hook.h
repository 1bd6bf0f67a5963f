/* Runs the user's program for each dump, with the dump's path as its one argument. */
#pragma once

#include "cli/launch.h"
#include "recorder/dump_folder.h"

#define KYMO_HOOKS_MAX 8

struct kymo_dump_hook {
    const char *program; /* or NULL for none */
    const struct kymo_user *user;
    struct kymo_launch running[KYMO_HOOKS_MAX];
    int holds[KYMO_HOOKS_MAX]; /* for each that runs, on its dump */
};

/* Parses the option into a const char *, after checking that the program can be found. */
struct kymo_error *kymo_option_program(const char *text, void *place);

/* Starts the program on the folder's newest dump, and does not wait. A failure is printed. */
void kymo_dump_hook_run(struct kymo_dump_hook *hook, const struct kymo_dump_folder *folder,
                        const char *path);

/* Collects the runs that have ended. */
void kymo_dump_hook_reap(struct kymo_dump_hook *hook);

/* Waits for every run. A signal to stop ends the wait, and the runs get SIGTERM. */
void kymo_dump_hook_finish(struct kymo_dump_hook *hook, int signal_fd);
