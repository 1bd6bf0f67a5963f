/* The one table of tracepoints that kymo knows by name: for presets, and for Perfetto to draw. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct kymo_known_event {
    const char *name;   /* GROUP/NAME */
    const char *preset; /* without the @; or NULL */
    /* Its field in Perfetto's FtraceEvent; 0 if Perfetto does nothing special with it. */
    uint32_t number;
    /* The kernel's names for that message's fields 1, 2, 3 and on; "-" skips a number. */
    const char *fields;
    bool is_recent; /* Perfetto v47 drops this message, so a generic one goes with it */
};

/* Ends with an entry that has no name. A preset's entries are side by side. */
extern const struct kymo_known_event kymo_known_events[];

const struct kymo_known_event *kymo_known_event_find(const char *group, const char *name);

/* What programs write to trace_marker. It has a format, but is enabled by an option. */
#define KYMO_MARKER_EVENT "ftrace/print"
