/* The way into tracefs, and kymo's own instances in it. Only a graph changes global state. */
#pragma once

#include "base/array.h"
#include "sources/ftrace/graph.h"
#include "sources/ftrace/page.h"

/* The root of tracefs. If it is not mounted, this makes a mount that no one else can see. */
struct kymo_error *kymo_tracefs_open(int *root);

/* Fails in a pid namespace: ftrace gives the ids of the first one, and they cannot be translated.
 */
struct kymo_error *kymo_tracefs_check_pids(void);

/* The format of "GROUP/NAME"; KYMO_ERROR_NOT_FOUND if the kernel lacks it. */
struct kymo_error *kymo_tracefs_format(int root, const char *event, struct kymo_format **out);

/*
 * An instance is named kymo-HEX, with 16 random digits. The kernel refuses to remove one while a
 * file of it is open, and its owner always holds one. So whatever can be removed belongs to a dead
 * kymo, in whichever pid namespace that ran.
 */
struct kymo_instance {
    int root, folder;
    struct kymo_page_layout layout;
    KYMO_ARRAY(unsigned) cpus; /* every possible one */

    /* Private. */
    int hold;
    struct kymo_graph *graph;
    char path[40];
};

struct kymo_instance_config {
    size_t cpu_bytes;
    unsigned wake_percent; /* how full a CPU's buffer is when its pipe becomes readable */
    bool keeps_time;       /* stamp records with CLOCK_BOOTTIME; this waits for RCU */
    /* If set, the main instance is borrowed to record this, and none is made. */
    const struct kymo_graph_options *graph;
};

/* Also removes the instances of dead recorders. The new one is off, with no events enabled. */
struct kymo_error *kymo_instance_create(const struct kymo_instance_config *config,
                                        struct kymo_instance **out);

/* Close every file of it first. */
void kymo_instance_destroy(struct kymo_instance *instance);

/* Enables "GROUP/NAME", under `filter` if that is not NULL. */
struct kymo_error *kymo_instance_enable(struct kymo_instance *instance, const char *event,
                                        const char *filter);

struct kymo_error *kymo_instance_switch(struct kymo_instance *instance, bool on);

/* Opens a file of one CPU, such as "trace_pipe_raw", without blocking. -1 and errno on failure. */
int kymo_instance_open_cpu(const struct kymo_instance *instance, unsigned cpu, const char *name,
                           int flags);

/* Each CPU's share of `budget`: no more than `most`, and enough for a few milliseconds. */
size_t kymo_instance_cpu_bytes(size_t budget, size_t most, size_t cpus);
