/* Turns what the user wrote after -e into tracepoints that this kernel has. */
#pragma once

#include <stdio.h>

#include "base/array.h"
#include "base/buffer.h"
#include "base/error.h"

/* Each GROUP/NAME of a kernel, sorted. */
struct kymo_event_names {
    char **items;
    size_t count, capacity;
    struct kymo_buffer text;
};

/* `names` must start zeroed, and deinit also follows a failure. */
struct kymo_error *kymo_event_names_load(struct kymo_event_names *names);
void kymo_event_names_deinit(struct kymo_event_names *names);

/* The same from `names->text`, which has a GROUP:NAME on each line. */
struct kymo_error *kymo_event_names_index(struct kymo_event_names *names);

struct kymo_selected {
    const char *name; /* borrowed from the names */
    char *filter;     /* or NULL */
};

struct kymo_event_set {
    struct kymo_selected *items;
    size_t count, capacity;
};

void kymo_event_set_deinit(struct kymo_event_set *selection);

/*
 * Adds what `patterns` matches: a list, separated by commas, of GROUP/NAME, GROUP:NAME, GROUP or
 * NAME (all with globs) and @PRESET. An event that is added again passes if either filter does.
 */
struct kymo_error *kymo_event_set_add(struct kymo_event_set *selection,
                                      const struct kymo_event_names *names, const char *patterns,
                                      const char *filter);

struct kymo_selected *kymo_event_set_find(const struct kymo_event_set *selection, const char *name);

/* Lists this kernel's presets and tracepoints; or those that `patterns` matches, with fields. */
struct kymo_error *kymo_events_print(const char *patterns, FILE *out);
