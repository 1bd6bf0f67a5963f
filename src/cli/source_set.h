/* Makes and starts the sources that the options ask for. */
#pragma once

#include "cli/wiring.h"
#include "recorder/recorder.h"

/* --sources. */
extern const struct kymo_option kymo_source_set_options[];

struct kymo_source_set {
    const struct kymo_wiring *wirings[KYMO_SOURCES_MAX];
    struct kymo_source *sources[KYMO_SOURCES_MAX];
    size_t count;
    struct kymo_buffer left_out; /* the default sources that cannot run, and why */
};

/* A source that was asked for and cannot run is an error; a default one is left out. */
struct kymo_error *kymo_source_set_create(struct kymo_source_set *set,
                                          struct kymo_recorder *recorder);

/* Also says, in one line, what was left out. */
struct kymo_error *kymo_source_set_start(struct kymo_source_set *set,
                                         struct kymo_recorder *recorder);

void kymo_source_set_deinit(struct kymo_source_set *set);
