/*
 * The BPF programs and their maps, loaded into the kernel.
 *
 * Loading is slow, and two programs on a tracepoint cost nearly twice as much as one. So `sched`
 * and `waits` of one recorder share a probe. Nothing is pinned: the kernel removes it all when
 * the recorder's descriptors close.
 *
 * Threads: the loop thread. The maps' descriptors may be used on any.
 */
#pragma once

#include "base/buffer.h"
#include "recorder/source.h"
#include "sources/bpf/layout.h"

enum kymo_probe_user {
    KYMO_PROBE_SCHED = 1,
    KYMO_PROBE_WAITS = 2,
};

struct kymo_probe;

/*
 * Gives `user` a probe. If one has to be loaded, it is also made fit for `expected`, which is 0
 * or a user that will ask later.
 */
struct kymo_error *kymo_probe_create(struct kymo_recorder *recorder, enum kymo_probe_user user,
                                     unsigned expected, struct kymo_probe **out);

/* Detaches as well. The last user frees the probe. */
void kymo_probe_destroy(struct kymo_probe *probe, enum kymo_probe_user user);

/* A program is attached for as long as some user needs it. */
struct kymo_error *kymo_probe_attach(struct kymo_probe *probe, enum kymo_probe_user user);
void kymo_probe_detach(struct kymo_probe *probe, enum kymo_probe_user user);

const struct kymo_bpf_settings *kymo_probe_settings(const struct kymo_probe *probe);

/* The programs run on the CPUs below this number, which leaves room for the machine to double. */
unsigned kymo_probe_cpus(const struct kymo_probe *probe);

/* Tells the user if the machine has outgrown that. */
void kymo_probe_note_new_cpus(const struct kymo_probe *probe);

/* The descriptor of a map, or of a section of variables, borrowed. */
int kymo_probe_map(const struct kymo_probe *probe, const char *name);

/* Runs an attached iterator over every task, and replaces the contents of `out` with its output. */
struct kymo_error *kymo_probe_iterate(struct kymo_probe *probe, const char *program,
                                      struct kymo_buffer *out);

/* How often the kernel has skipped a program because it was already running on that CPU. */
uint64_t kymo_probe_skips(const struct kymo_probe *probe, const char *program);
