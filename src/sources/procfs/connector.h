/*
 * Listens to the kernel's process connector, the one feed that tells how any process ended.
 *
 * It has a thread of its own, which reads a program's arguments the moment that it starts: the
 * loop may be too busy to catch a short process, and the drain thread must not wait for another
 * process's memory. Threads: call everything on the loop thread.
 */
#pragma once

#include "base/array.h"
#include "recorder/source.h"
#include "sources/procfs/task_socket.h"

struct kymo_task_events {
    struct kymo_task_event *items;
    size_t count, capacity;
    uint64_t lost; /* at least this many */
};

struct kymo_connector;

/* The source, which is borrowed, is drained for a crash and when much has gathered. */
struct kymo_error *kymo_connector_create(struct kymo_source *source, struct kymo_connector **out);
void kymo_connector_destroy(struct kymo_connector *connector);

/* Says that another feed reports threads. */
void kymo_connector_skip_threads(struct kymo_connector *connector);

/* Names a process of the target that is older than the connector. */
void kymo_connector_follow(struct kymo_connector *connector, pid_t pid, bool nested);

/*
 * The kernel tells a process's parent of its end before it tells the connector. If the target's
 * process is ending, this waits a moment for the report.
 */
void kymo_connector_await_exit(struct kymo_connector *connector);

/*
 * Frees what `events` holds and fills it with what has happened up to `until_ns`, oldest first.
 * An event comes a second time if details of it were caught.
 */
void kymo_connector_take(struct kymo_connector *connector, uint64_t until_ns,
                         struct kymo_task_events *events);

void kymo_task_events_deinit(struct kymo_task_events *events);

/* Whether this is the status of a process that was killed by a signal that dumps core. */
bool kymo_is_crash(int wait_status);
