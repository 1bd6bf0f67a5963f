/*
 * What `record` and `watch` share: a target, a recorder with its sources, and the rules for when
 * recording ends.
 *
 * Call in order: init, open, start, run, then stop the recorder, finish the sink, end, deinit.
 */
#pragma once

#include "cli/launch.h"
#include "cli/source_set.h"
#include "recorder/preamble.h"

/* -d, --compress and --label. */
extern const struct kymo_option kymo_session_options[];

/* The most that buffers may ask for: half of the machine's memory. */
uint64_t kymo_memory_most(void);

/* Parses --memory into a uint64_t. */
struct kymo_error *kymo_option_memory(const char *text, void *place);

/* Parses -d into a uint64_t of nanoseconds, which is not 0. */
struct kymo_error *kymo_option_time_limit(const char *text, void *place);

struct kymo_session {
    struct kymo_target target;
    struct kymo_user user;
    struct event_base *loop;
    struct kymo_recorder *recorder;
    struct kymo_preamble preamble;
    enum kymo_compression compression;
    uint64_t duration_ns; /* from -d, or 0; it may be set before the start */
    struct kymo_launch launch;
    int signal_fd;                   /* from kymo_launch_prepare() */
    void (*on_child)(void *context); /* optional: any child has ended */
    void *context;

    /* Private. */
    struct kymo_source_set sources;
    int process_fd;
    struct event *on_signal, *on_process, *on_deadline, *on_linger;
    bool running, told_to_stop, timed_out;
    unsigned lingered; /* polls since the command ended */
};

/* `rules` is a flight recorder's, which needs no target, or NULL. Deinit even after a failure. */
struct kymo_error *kymo_session_init(struct kymo_session *session, char **operands,
                                     struct kymo_rules *rules);
void kymo_session_deinit(struct kymo_session *session);

/* Starts the sources. A command is forked and waits. */
struct kymo_error *kymo_session_open(struct kymo_session *session);

/* Begins to feed the sink and lets the command run. `*status` is as for kymo_launch_release(). */
struct kymo_error *kymo_session_start(struct kymo_session *session, struct kymo_sink *sink,
                                      int *status);

/* Returns when the target has ended, the duration is up, a signal said so, or the loop is broken.
 */
void kymo_session_run(struct kymo_session *session);

/*
 * Destroys the recorder, prints `err` if it is set, and waits for the command, which is told to
 * end if the duration is up. Sets the exit status for kymo.
 */
void kymo_session_end(struct kymo_session *session, struct kymo_error *err, int *status);

/* Prints a line of counts for each source, and the sources' notes. */
void kymo_session_summarize(const struct kymo_session *session,
                            const struct kymo_counts counts[KYMO_SOURCES_MAX]);
