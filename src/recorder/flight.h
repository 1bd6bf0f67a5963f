/*
 * The flight recorder's policy: keep the newest blocks, and save them when a trigger fires.
 *
 * A trigger opens a window. The history goes to a stream at once, so that nothing which happens
 * next can evict it, and new blocks follow until the window closes. A trigger inside the window
 * is marked there, and one of a new kind extends it and joins its name. One dump is written at a
 * time; the next window keeps its history meanwhile.
 *
 * Ownership: everything in the options is borrowed. Threads: the loop thread only.
 */
#pragma once

#include "recorder/dump_folder.h"

struct kymo_dump {
    uint64_t number; /* from 1 */
    const char *path;
    const char *cause; /* the first trigger, for people */
    uint64_t bytes;
    const struct kymo_error *failure; /* if set, the dump was lost */
};

struct kymo_flight_options {
    struct kymo_recorder *recorder;
    const struct kymo_preamble *preamble;
    struct kymo_dump_folder *folder;
    enum kymo_compression compression;
    uint64_t keep_ns, after_ns, cooldown_ns, memory;
    void (*dumped)(void *context, const struct kymo_dump *dump);
    void *context;
};

struct kymo_rule_counts {
    uint64_t marked, suppressed;
};

struct kymo_flight_status {
    uint64_t history_ns[KYMO_SOURCES_MAX], history_bytes[KYMO_SOURCES_MAX];
    uint64_t dumps, failed_dumps;
    const struct kymo_rule_counts *rules; /* in the order of the recorder's rules */
};

struct kymo_flight;

struct kymo_error *kymo_flight_create(const struct kymo_flight_options *options,
                                      struct kymo_flight **out);
void kymo_flight_destroy(struct kymo_flight *flight);

struct kymo_sink *kymo_flight_sink(struct kymo_flight *flight);

/* The number of the dump whose window is open, or 0. */
uint64_t kymo_flight_open_dump(const struct kymo_flight *flight);

/* Stops the recorder, and finishes every dump that is due. */
void kymo_flight_stop(struct kymo_flight *flight);

struct kymo_flight_status kymo_flight_status(const struct kymo_flight *flight);
