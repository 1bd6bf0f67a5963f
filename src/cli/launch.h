/*
 * Starts a command in two steps, so that sources can attach between fork and exec. The command
 * gets the terminal, streams, signal state and limits that kymo itself was given.
 *
 * Threads: call kymo_launch_prepare() before starting any.
 */
#pragma once

#include <signal.h>

#include "cli/target_options.h"

struct kymo_launch {
    pid_t pid; /* 0 before the fork and once reaped */
    int gate;  /* while the child waits */
    const char *program;
    int wait_status; /* once reaped */
    bool timed_out;
};

/* To the hard limit. Call it once: launched commands get back the limit that it finds. */
void kymo_launch_raise_descriptor_limit(void);

/*
 * Raises the limit on descriptors, and blocks the signals that kymo handles: `*signal_fd`
 * reports them (interrupt, quit, terminate, hang-up, child, and the two user signals).
 */
struct kymo_error *kymo_launch_prepare(int *signal_fd);

enum kymo_signal {
    KYMO_SIGNAL_NONE,
    KYMO_SIGNAL_CHILD,
    KYMO_SIGNAL_PAUSE,
    KYMO_SIGNAL_RESUME,
    KYMO_SIGNAL_STOP,
};

/* Takes the next signal, without waiting. One that asks to stop is passed on to the command. */
enum kymo_signal kymo_launch_next_signal(const struct kymo_launch *launch, int signal_fd);

/* Gives a descriptor that becomes readable when any process `pid` has ended. */
struct kymo_error *kymo_launch_follow(pid_t pid, int *fd);

/* Forks a child, as `user`, that waits to exec `argv`. `environment` holds NAME=VALUE settings. */
struct kymo_error *kymo_launch_fork(struct kymo_launch *launch, char *const *argv,
                                    char *const *environment, size_t environment_count,
                                    const struct kymo_user *user);

/* Lets the child exec. If it cannot, `*status` becomes 127 (not found) or 126, as in a shell. */
struct kymo_error *kymo_launch_release(struct kymo_launch *launch, int *status);

/* Starts a program that runs beside the command, and so gets none of the standard input. */
struct kymo_error *kymo_launch_aside(struct kymo_launch *launch, char *const *argv,
                                     const struct kymo_user *user);

/* Ends a child that was never released. Harmless otherwise. */
void kymo_launch_cancel(struct kymo_launch *launch);

/* Whether the command has ended. With `block`, waits until it has. */
bool kymo_launch_reap(struct kymo_launch *launch, bool block);

/* Sends SIGTERM to a command that is still running when its time is up. */
void kymo_launch_time_out(struct kymo_launch *launch);

/* A reaped command's status as a shell gives it: 128 + N after signal N, but 0 after that one. */
int kymo_launch_status(const struct kymo_launch *launch);

/*
 * Call last, with kymo's exit status. If a Ctrl-C ended the command, kymo dies of it too: a shell
 * takes a plain exit to mean that the signal was dealt with, and goes on with its loop or script.
 */
void kymo_launch_share_interrupt(int status);

/* Puts kymo last in the OOM killer's order, where allowed. Commands do not inherit it. */
void kymo_launch_shield_from_oom(void);
